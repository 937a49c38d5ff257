//! Where a scope does not say who has sent a request, its credentials do.

use axum::{Extension, Router, extract::Request, response::IntoResponse};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use tower_idempotency::{
    Attempt, Effect, IdempotencyLayer, KeepRequests, KeySource, MemoryStore, Reply, Scope, Store,
    store::RecordId,
};

use crate::support::*;

const REFUSED: &str = "500 CREDENTIALS_CHANGED";

/// The request with the key `k`, and these header lines with ` | ` between them.
fn sent(lines: &str) -> Request {
    let lines = lines.split(" | ").filter_map(|line| line.split_once(':'));
    lines.fold(keyed("k"), |request, (name, value)| request.and(name, value))
}

fn ann() -> Request {
    sent("Authorization:Bearer ann")
}

fn bob() -> Request {
    sent("Authorization:Bearer bob")
}

fn basic(pair: &str) -> String {
    format!("Authorization:Basic {}", BASE64_STANDARD.encode(pair))
}

async fn status_of_key<S: Store>(layer: &IdempotencyLayer<S>, request: Request) -> Answer {
    send(&layer.key_status(), request.by("GET").at("/keys/k").without("idempotency-key")).await
}

on_every_store! {
    async fn a_record_answers_only_the_credentials_that_made_it(store) {
        for scope in [Scope::single_tenant(), Scope::header(TENANT)] {
            let layer = IdempotencyLayer::new(store.clone(), scope);
            let app = App::new(&layer);
            assert_eq!(app.gist(ann()).await, "201 ran");
            let refusal = app.send(bob()).await;
            assert_eq!(refusal.gist(), REFUSED);
            // Nothing tells a right guess at the content from a wrong one.
            for stranger in [sent(""), bob().carrying("{}"), bob().at("/v1/notes")] {
                assert_eq!(app.send(stranger).await.body, refusal.body);
            }
            for stranger in [bob(), sent("")] {
                assert_eq!(status_of_key(&layer, stranger).await.body, refusal.body);
            }
            assert_eq!(status_of_key(&layer, ann()).await.json()["state"], "committed");
            assert_eq!((app.gist(ann()).await.as_str(), app.runs()), ("201 replay", 1));
        }
    }
}

#[tokio::test]
async fn the_refusal_advises_no_new_key_and_the_log_names_the_remedy() {
    let (logs, app) = (Logs::capture(), App::new(&layer(MemoryStore::new())));
    app.send(ann()).await;
    let refusal = app.send(bob()).await;
    assert!(refusal.message().contains("a new key could repeat"), "{refusal:?}");
    assert_eq!(logs.lines_with(&["WARN", "bind_caller"]).len(), 1);
    assert_eq!(logs.lines_with(&["Bearer"]), [""; 0]);
}

#[tokio::test]
async fn credentials_are_compared_by_what_they_say() {
    let (password, other_password) = (basic("ann:secret"), basic("ann:guess"));
    let unpadded = password.trim_end_matches('=').replace("Basic", "BASIC");
    #[rustfmt::skip]
    let table = [
        ("Authorization:Bearer a",                  "authorization: bearer \t a ",                true),
        ("Authorization:Bearer a",                  "Authorization:Bearer a | Authorization:Bearer a", true),
        ("Authorization:Bearer a | Cookie:_ga=1",   "Authorization:Bearer a | Cookie:_ga=2",      true),
        ("X-Api-Key:a | X-Session-Id:1",            "x-api-key: a | X-Session-Id:2",              true),
        ("Cookie:sid=a; theme=dark",                "Cookie:theme=dark | Cookie:sid=a;",          true),
        ("Cookie:sid=a | X-CSRF-Token:1",           "Cookie:sid=a | X-CSRF-Token:2",              true),
        ("Cookie:sid=a",                            "Cookie:sid=a | Authorization:",              true),
        ("Stripe-Signature:t=1",                    "Stripe-Signature:t=2",                       true),
        ("Proxy-Authorization:Basic YTpi",          "",                                           true),
        (&password,                                 &unpadded,                                    true),
        (&password,                                 &other_password,                              false),
        ("",                                        "Authorization:Bearer a",                     false),
        ("Authorization:Bearer a",                  "Authorization:Bearer A",                     false),
        ("Authorization:raw-key",                   "Authorization:RAW-KEY",                      false),
        ("Authorization:Bearer \u{e9}",             "Authorization:Bearer \u{e8}",                false),
        ("X-Api-Key:a",                             "X-Api-Key:b",                                false),
        ("apikey:app | X-Auth-Token:a",             "apikey:app | X-Auth-Token:b",                false),
        ("PRIVATE-TOKEN:a",                         "PRIVATE-TOKEN:b",                            false),
        ("X-Token:a",                               "X-Token:b",                                  false),
        ("Cookie:sid=a",                            "Cookie:sid=b",                               false),
        ("Authorization:Bearer null | Cookie:sid=a", "Authorization:Bearer null | Cookie:sid=b",  false),
        ("Authorization:Bearer  | Cookie:sid=a",    "Authorization:Bearer  | Cookie:sid=b",       false),
    ];
    for (first, second, is_same) in table {
        let app = App::new(&layer(MemoryStore::new()));
        assert_eq!(app.gist(sent(first)).await, "201 ran");
        let expected = if is_same { "201 replay" } else { REFUSED };
        assert_eq!(app.gist(sent(second)).await, expected, "{first} and {second}");
    }
}

#[tokio::test]
async fn a_key_in_the_query_is_a_credential_and_the_idempotency_key_is_none() {
    let layer = layer(MemoryStore::new()).key_source(KeySource::header("x-access-token"));
    App::new(&layer).send(sent("x-access-token:k").at("/v1/charges?api_key=a%2Db")).await;
    for (query, status) in [("api_key=a-b", 200), ("api_key=c", 500), ("", 500)] {
        let request = sent("").by("GET").at(&format!("/keys/k?{query}"));
        assert_eq!(send(&layer.key_status(), request).await.status, status, "{query}");
    }
}

/// The digests are a stored format. That of the password takes Argon2 to compute.
#[tokio::test]
async fn a_record_holds_the_digest_that_the_formats_specify() {
    for (credentials, digest) in [
        ("Authorization:Bearer ann".into(), "c65f658a9e5d7778a1525a2ea806e6c3"),
        (basic("ann:secret"), "8774d17b64da57c9b5638f1c85643bbb"),
    ] {
        let layer = layer(MemoryStore::new());
        App::new(&layer).send(sent(&credentials)).await;
        let stored = layer.store().read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap();
        assert!(hex::encode(stored.unwrap().bytes()).contains(digest), "{credentials}");
    }
}

#[tokio::test]
async fn a_bound_caller_or_an_authenticated_scope_may_change_its_token() {
    let plain = layer(MemoryStore::new());
    let by_user = plain.clone().bind_caller(Scope::header("x-user"));
    let authenticated = Scope::from_fn(|_| Some("ann".into()));
    for layer in [by_user, IdempotencyLayer::new(MemoryStore::new(), authenticated)] {
        let app = App::new(&layer);
        for (token, gist) in [("Bearer old", "201 ran"), ("Bearer new", "201 replay")] {
            assert_eq!(app.gist(sent("x-user:ann").with("authorization", token)).await, gist);
        }
    }
    // A replica that does not know callers yet cannot tell whose record that is.
    assert_eq!(App::new(&plain).gist(bob()).await, REFUSED);
}

#[tokio::test]
async fn a_record_without_a_binding_replays_and_is_bound_when_it_next_runs() {
    let store = MemoryStore::new();
    let unbound = IdempotencyLayer::new(store.clone(), Scope::from_fn(|_| Some("acme".into())));
    App::new(&unbound).send(keyed("done")).await;
    App::with(&unbound, async |_, _| (Extension(Effect::None), "")).send(sent("")).await;
    let app = App::new(&layer(store));
    assert_eq!(app.gist(ann().with("idempotency-key", "done")).await, "201 replay");
    assert_eq!([app.gist(ann()).await, app.gist(bob()).await], ["201 ran", REFUSED]);
}

#[tokio::test]
async fn an_import_is_bound_to_credentials_if_it_has_them() {
    for (imported, for_bob) in [(ann(), REFUSED), (sent(""), "201 replay")] {
        let layer = layer(MemoryStore::new());
        let reply = Reply::json(StatusCode::CREATED, &()).unwrap();
        assert!(layer.import(imported.map(|_| None), reply).await.unwrap());
        let app = App::new(&layer);
        assert_eq!([app.gist(ann()).await, app.gist(bob()).await], ["201 replay", for_bob]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stranger_cannot_resume_an_operation_and_the_finisher_can() {
    let layer = layer(MemoryStore::new()).resumable().keep_requests(KeepRequests::new());
    let app = App::with(&layer, async |run, request| {
        let steps = request.extensions().get::<Attempt>().unwrap().steps();
        steps.once("charge", async |_| Ok::<_, ()>(())).await.unwrap();
        if run == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::CREATED }
    });
    let nested: Router = app.router.clone().layer(layer.clone());
    send(&nested, ann()).await;
    assert_eq!((app.gist(bob()).await.as_str(), app.runs()), (REFUSED, 1));
    tokio::spawn(layer.finisher(nested, secs(1)));
    tokio::time::sleep(secs(10)).await;
    assert_eq!([app.gist(sent("")).await, app.gist(ann()).await], [REFUSED, "201 replay"]);
}

#[tokio::test]
async fn a_layer_further_out_that_would_answer_anyone_is_refused() {
    let app = App::new(&layer(MemoryStore::new()));
    let outer = IdempotencyLayer::new(MemoryStore::new(), Scope::from_fn(|_| Some("acme".into())));
    assert_eq!(send(&app.router.layer(outer), ann()).await.gist(), "500 MISCONFIGURED");
}

#[tokio::test]
async fn a_strangers_refused_request_does_not_make_the_key_theirs() {
    let app = App::with(&layer(MemoryStore::new()), async |run, request| {
        let is_known = request.headers().contains_key("authorization");
        axum::body::to_bytes(request.into_body(), 100).await.unwrap();
        if is_known { created(run) } else { StatusCode::UNAUTHORIZED.into_response() }
    });
    assert_eq!([app.gist(sent("")).await, app.gist(ann()).await], ["401 ran", "201 ran"]);
    assert_eq!([app.gist(sent("")).await, app.gist(ann()).await], [REFUSED, "201 replay"]);
}
