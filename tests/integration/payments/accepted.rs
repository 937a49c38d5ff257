//! 202, and what a waiting operation is answered in each dialect.

use std::convert::Infallible;

use axum::{
    body::Body,
    response::sse::{Event, Sse},
};
use futures_util::{StreamExt, stream};
use http::Request;
use tower_idempotency::{Code, Dialect};

use super::*;

fn accepting<S: Store>(store: S) -> IdempotencyLayer<S> {
    resumable(store).respond_async("/v1/keys")
}

fn preferring(key: &str) -> Request<Body> {
    keyed(key).with("prefer", "respond-async")
}

/// The status, and the state if the answer is unfinished.
fn told(answer: &Answer) -> String {
    match answer.header("idempotency-state") {
        Some(state) => format!("{} {state}", answer.status),
        None => answer.gist(),
    }
}

async fn slow(steps: Steps, world: World) -> Outcome<StatusCode> {
    world.step(&steps, "charge").await?;
    sleep(secs(5)).await;
    world.step(&steps, "ship").await.map(|()| StatusCode::CREATED)
}

on_every_store! {
    async fn an_accepted_payment_ends_without_its_client(store) {
        let shop = Shop::new(accepting(store), payment).with_finisher();
        let accepted = send(&shop.router, preferring("k")).await;
        assert_eq!(told(&accepted), "202 in_flight");
        let names = ["location", "retry-after", "preference-applied", "idempotency-key"];
        assert_eq!(names.map(|name| accepted.header(name).unwrap()), ["/v1/keys/k", "1", "respond-async", "k"]);
        shop.until(State::Waiting).await;
        shop.signal(false).await;
        shop.until(State::Committed).await;
        assert_eq!(told(&send(&shop.router, preferring("k")).await), "402 replay");
        assert_eq!(shop.world.effects(), "reserve charge refund release");
    }
}

#[tokio::test(start_paused = true)]
async fn the_preference_is_read_as_people_send_it() {
    let shop = Shop::new(accepting(MemoryStore::new()), slow);
    for (n, (lines, status, after)) in [
        (&["RESPOND-ASYNC"][..], 202, 0),
        (&["return=minimal , respond-async;x=1"], 202, 0),
        (&["handling=lenient", "return=minimal; respond-async"], 202, 0),
        (&["respond-async, wait=2, wait=9"], 202, 2),
        (&[r#"Wait = "3"; respond-async"#], 202, 3),
        (&["respond-async, wait=-1, wait=NaN, wait"], 202, 0),
        (&["respond-async, wait=99999999999999999999999"], 201, 5),
        (&[r#"x="\", respond-async, y""#], 201, 5),
        (&["no-respond-async, wait=1, é"], 201, 5),
        (&[], 201, 5),
    ]
    .into_iter()
    .enumerate()
    {
        let request = lines.iter().fold(keyed(&n.to_string()), |it, line| it.and("prefer", line));
        let began = tokio::time::Instant::now();
        let answer = send(&shop.router, request).await;
        assert_eq!((answer.status, began.elapsed().as_secs()), (status, after), "{lines:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_202_costs_no_write() {
    let shop = Shop::new(accepting(Faulty::new(MemoryStore::new())), slow);
    let mut writes = Vec::new();
    // The first request shows that the route takes steps.
    for request in [keyed("first"), keyed("plain"), preferring("k")] {
        send(&shop.router, request).await;
        shop.layer.drain().await;
        writes.push(shop.layer.store().calls().len());
    }
    assert_eq!(writes[1], writes[2]);
}

#[tokio::test(start_paused = true)]
async fn no_202_is_sent_before_the_store_has_the_acceptance() {
    let store = Arc::new(Faulty::new(MemoryStore::new()));
    let failing = store.clone();
    let shop = Shop::new(accepting(store), move |steps, world| {
        failing.always(Fault::Refuse);
        slow(steps, world)
    });
    let answer = send(&shop.router, preferring("k")).await;
    assert_eq!((told(&answer), shop.world.effects()), ("500 INTERRUPTED".into(), String::new()));
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_accepted_for_as_long_as_the_operation_is_under_way() {
    let layer = accepting(MemoryStore::new()).failure_limit(1, secs(60));
    let shop = Shop::new(layer, slow);
    let ask = async |request| told(&send(&shop.router, request).await);
    shop.world.set(|it| it.down = vec!["ship"]);
    assert_eq!([ask(preferring("k")).await, ask(preferring("k")).await], ["202 in_flight"; 2]);
    assert_eq!(ask(keyed("k")).await, "429 IN_FLIGHT");
    assert_eq!(ask(preferring("k").carrying("{}")).await, "409 KEY_REUSED");
    assert_eq!(
        ask(preferring("k").with("authorization", "Bearer b")).await,
        "500 CREDENTIALS_CHANGED"
    );
    sleep(secs(6)).await;
    assert_eq!(ask(preferring("k")).await, "202 interrupted");
    shop.world.set(|it| it.down.clear());
    sleep(secs(60)).await;
    assert_eq!(ask(preferring("k")).await, "202 in_flight");
    sleep(secs(6)).await;
    assert_eq!(
        (ask(preferring("k")).await, shop.world.effects()),
        ("201 replay".into(), "charge ship".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_accepted_unless_it_has_an_interim_response() {
    let shop = Shop::new(accepting(MemoryStore::new()), async |steps: Steps, _| {
        let key = steps.attempt().key();
        let wait = steps.wait::<bool>("confirm", key, HALF_AN_HOUR);
        if key == "interim" { wait.meanwhile("Open your app.") } else { wait }.await;
    });
    for _ in 0..2 {
        assert_eq!(told(&send(&shop.router, preferring("k")).await), "202 waiting");
        assert_eq!(told(&send(&shop.router, preferring("interim")).await), "200 waiting");
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_promised_is_answered_as_without_the_setting() {
    let keep = tower_idempotency::KeepRequests::new().max_size(60_000);
    let layer = resumable(MemoryStore::new()).keep_requests(keep).always_respond_async("/v1/keys/");
    let shop = Shop::new(layer.clone(), async |steps: Steps, world| {
        let check = async || Outcome::Ok(steps.attempt().key() != "refused");
        let is_allowed = steps.read("check", check).await?;
        sleep(secs(1)).await;
        if is_allowed { slow(steps, world).await } else { Err(StatusCode::UNPROCESSABLE_ENTITY) }
    });
    let accepted = send(&shop.router, keyed("a/b ü?")).await;
    assert_eq!(accepted.headers["location"], "/v1/keys/a%2Fb%20%C3%BC%3F");
    assert_eq!((accepted.status, accepted.header("preference-applied")), (202, None));
    let status =
        send(&layer.key_status(), keyed("").by("GET").at(accepted.header("location").unwrap()));
    assert_eq!(status.await.json()["state"], "in_flight");

    assert_eq!(told(&send(&shop.router, keyed("refused")).await), "422 ran");
    let too_large = keyed("large").carrying(format!("{:?}", "a".repeat(70_000)));
    assert_eq!(told(&send(&shop.router, too_large).await), "201 ran");
    let grpc = send(&shop.router, grpc_call("grpc")).await;
    assert!(grpc.status != 202 && grpc.header("idempotency-state").is_none(), "{grpc:?}");
    let without_steps = App::with(&layer, async |_, _| sleep(secs(1)).await);
    assert_eq!(told(&without_steps.send(keyed("plain").at("/notes")).await), "200 ran");
}

#[tokio::test(start_paused = true)]
async fn the_finisher_gets_no_202() {
    let layer = resumable(MemoryStore::new()).always_respond_async("/v1/keys");
    let shop = Shop::new(layer.clone(), slow);
    let statuses = Arc::new(Mutex::new(Vec::new()));
    let seen = statuses.clone();
    let note = axum::middleware::map_response(move |response: Response| {
        seen.lock().unwrap().push(response.status().as_u16());
        async { response }
    });
    tokio::spawn(layer.finisher(shop.router.clone().layer(note), INTERVAL));
    shop.world.set(|it| it.unheard = vec!["charge"]);
    assert_eq!(shop.pay().await.status, 202);
    sleep(secs(20)).await;
    assert_eq!(
        (statuses.lock().unwrap().clone(), shop.world.effects()),
        (vec![201], "charge ship".into())
    );
}

#[tokio::test(start_paused = true)]
async fn an_accepted_stream_runs_to_its_end_and_is_stored() {
    for (limit, retry) in [(1000, "200 replay"), (10, "500 RESPONSE_NOT_STORED")] {
        let layer = accepting(MemoryStore::new()).max_response_size(limit);
        let shop = Shop::new(layer, async |steps: Steps, world: World| {
            world.step(&steps, "charge").await?;
            Outcome::Ok(Sse::new(stream::iter(["a", "b", "c"]).then(async |data| {
                sleep(secs(1)).await;
                Ok::<_, Infallible>(Event::default().data(data))
            })))
        });
        assert_eq!(send(&shop.router, preferring("k")).await.status, 202);
        sleep(secs(4)).await;
        let answer = shop.pay().await;
        assert_eq!(
            (answer.gist().as_str(), answer.body.ends_with(b"c\n\n")),
            (retry, limit == 1000)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_location_names_the_path_where_keys_belong_to_one() {
    let layer = accepting(MemoryStore::new()).dialect(Dialect::AgenticCommerce);
    let app = App::with(&layer, async |_, request| {
        let steps = request.extensions().get::<tower_idempotency::Attempt>().unwrap().steps();
        slow(steps, World::default()).await
    });
    let accepted = app.send(preferring("k").at("/a&b/%C3%BC")).await;
    let location = accepted.header("location").unwrap();
    assert_eq!(location, "/v1/keys/k?path=/a%26b/%C3%BC");
    let status = send(&layer.key_status(), keyed("").by("GET").at(location)).await;
    assert_eq!(status.json()["state"], "in_flight");
}

#[tokio::test(start_paused = true)]
async fn a_layer_further_out_must_accept_too_or_gets_the_result() {
    let plain = resumable(MemoryStore::new());
    let shop = Shop::new(plain.clone().respond_async("/v1/keys"), slow);
    let ask = async |outer: IdempotencyLayer<MemoryStore>, key| {
        told(&send(&shop.router.clone().layer(outer), preferring(key)).await)
    };
    assert_eq!(ask(plain, "a").await, "500 MISCONFIGURED");
    assert_eq!(ask(shop.layer.clone(), "b").await, "202 in_flight");
    assert_eq!(ask(layer(MemoryStore::new()), "c").await, "201 ran");
}

#[test]
#[should_panic = "call `resumable()` and `keep_requests(..)` before"]
fn a_202_needs_kept_requests() {
    let _ = layer(MemoryStore::new()).resumable().respond_async("/v1/keys");
}

#[test]
#[should_panic = "is not a path or a URL that a key can follow"]
fn a_202_needs_a_path_and_not_a_pattern() {
    let _ = resumable(MemoryStore::new()).respond_async("/v1/keys/{key}");
}

#[tokio::test(start_paused = true)]
async fn waiting_is_answered_as_in_flight_is_in_each_dialect() {
    let layer = || resumable(MemoryStore::new());
    for (layer, status, code) in [
        (layer(), 429, "IDEMPOTENCY_WAITING"),
        (layer().dialect(Dialect::Ietf), 409, "IDEMPOTENCY_WAITING"),
        (layer().dialect(Dialect::Stripe), 409, "idempotency_key_in_use"),
        (layer().dialect(Dialect::AgenticCommerce), 409, "idempotency_in_flight"),
        (
            layer().status(Code::InFlight, StatusCode::SERVICE_UNAVAILABLE),
            503,
            "IDEMPOTENCY_WAITING",
        ),
    ] {
        let answer = Shop::new(layer, payment).pay().await;
        assert_eq!(answer.gist(), format!("{status} WAITING"));
        let body = answer.json();
        assert_eq!(body.get("error").unwrap_or(&body)["code"], code);
        assert!(answer.header("retry-after").is_some());
    }
}
