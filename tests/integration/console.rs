//! The console, and the guard that it shares with the operator routes. `e2e` tries it in a browser.

#[path = "../../examples/console/shop.rs"]
mod shop;

use axum::{Extension, Router, extract::Request};
use http::StatusCode;
use serde_json::json;
use tower_idempotency::{
    Attempt, MemoryStore, Record, Resolution,
    admin::{self, Actor},
    console,
    job::Job,
    operator::{Filter, Operator, State},
};

use self::shop::Shop;
use crate::support::*;

const CHARGE: &str = "scope=acme&key=charge-1";

fn console_for(operator: Operator, actor: Option<Actor>) -> Router {
    Router::new().nest_service("/c", console::router(operator, move |_| actor.clone()))
}

fn on_call(operator: Operator) -> Router {
    console_for(operator, Some(Actor::new("dana")))
}

async fn set_up() -> (Shop, Router) {
    let shop = Shop::after_an_outage().await.unwrap();
    (shop.clone(), on_call(shop.operator()))
}

fn get(query: &str) -> Request {
    post(&format!("/c?{query}"), "").by("GET")
}

fn text(answer: &Answer) -> &str {
    std::str::from_utf8(&answer.body).unwrap()
}

#[track_caller]
fn assert_page(answer: &Answer, status: u16, words: &str) {
    let page = text(answer).split_once("<body>").map_or("", |(_, body)| body);
    assert!(answer.status == status && page.contains(words), "{}: {page}", answer.status);
}

/// The value of each attribute that follows `start`.
fn attributes(answer: &Answer, start: &str) -> Vec<String> {
    let values = text(answer).split(start).skip(1).map(|rest| rest.split('"').next().unwrap());
    values.map(|value| value.replace("&quot;", "\"").replace("&amp;", "&")).collect()
}

/// An action's form as the console shows it now.
struct Form {
    query: String,
    subject: String,
}

impl Form {
    async fn open(console: &Router, place: &str, action: &str) -> Self {
        let query = format!("{place}&action={action}");
        let page = send(console, get(&query)).await;
        assert_page(&page, 200, "name=\"subject\"");
        Self { query, subject: attributes(&page, "name=\"subject\" value=\"").remove(0) }
    }

    fn with(&self, fields: &str) -> Request {
        let subject = serde_urlencoded::to_string([("subject", &self.subject)]).unwrap();
        post(&format!("/c?{}", self.query), format!("{subject}&{fields}"))
    }

    fn confirmed(&self) -> Request {
        self.with("reason=ticket+204&stage=confirmed")
    }
}

async fn record(shop: &Shop, key: &str) -> Record {
    shop.operator().record("acme", key).await.unwrap().unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_overview_counts_each_pile_and_puts_the_oldest_trouble_first() {
    let (_shop, console) = set_up().await;
    let page = send(&console, get("").at("/c/")).await;
    assert_page(&page, 200, "9 things need you");
    for tile in [
        "3 Unknown",
        "1 Stuck undo",
        "3 Abandoned",
        "1 Late signal",
        "1 Unreadable",
        "1 Running",
        "1 Waiting",
    ] {
        assert_page(&page, 200, &tile.replacen(' ', "</strong> <span>", 1));
    }
    assert_page(
        &page,
        200,
        "pile=abandoned&amp;route=POST+%2Fv1%2Forders&amp;step=ship&amp;cause=",
    );

    let layer = layer(MemoryStore::new());
    let (app, console) = (
        App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY),
        on_call(layer.engine().operator()),
    );
    assert_page(&send(&console, get("")).await, 200, "Nothing needs you");
    for path in ["/z/17/pay", "/a", "/z/18/pay", "/m"] {
        app.send(keyed(path).at(path)).await;
        std::thread::sleep(millis(2));
    }
    let page = send(&console, get("")).await;
    let routes: Vec<_> =
        text(&page).split("<code>POST ").skip(1).map(|it| it.split('<').next().unwrap()).collect();
    assert_eq!(routes, ["/z/{id}/pay", "/a", "/m"]);
}

#[tokio::test]
async fn the_overview_reads_no_settled_record_and_only_so_many_others() {
    let memory = MemoryStore::new();
    let counting = on_call(layer(memory.clone()).engine().operator());
    // This one cannot count, as a store of an application's own may not.
    let store = Faulty::new(memory);
    let layer = layer(store.clone());
    let console = on_call(layer.engine().operator());
    let calls_of_overview = async || {
        store.calls();
        (send(&console, get("")).await, store.calls().len())
    };
    let (_, when_empty) = calls_of_overview().await;
    let (settling, failing) =
        (App::new(&layer), App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY));
    for number in 0..1100 {
        settling.send(keyed(&format!("settled-{number}"))).await;
    }
    assert_eq!(calls_of_overview().await.1, when_empty);
    for number in 0..1100 {
        failing.send(keyed(&format!("unknown-{number}"))).await;
    }
    let (page, _) = calls_of_overview().await;
    assert_page(&send(&counting, get("")).await, 200, "1100 things need you");
    assert_page(&page, 200, "At least 1001 things need you");
    assert_page(&page, 200, "Only 1000 records of each state were read");

    let form = Form::open(&console, "pile=unknown", "not_happened").await;
    assert_eq!(send(&console, form.confirmed()).await.status, 303);
    assert_page(&calls_of_overview().await.0, 200, "100 things need you");
    store.always(Fault::Refuse);
    assert_page(&calls_of_overview().await.0, 503, "The store is not answering");
}

#[tokio::test(start_paused = true)]
async fn no_page_shows_a_response_a_value_or_a_request() {
    let (_shop, console) = set_up().await;
    let (mut links, mut next) = (vec!["?".to_owned()], 0);
    while let Some(link) = links.get(next) {
        let page = send(&console, get(&link[1..])).await;
        assert!(page.status == 200 && !text(&page).contains("private"), "{link}: {page:?}");
        let policy = page.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none';") && !policy.contains("unsafe"));
        for link in attributes(&page, "href=\"") {
            if link.starts_with('?') && !links.contains(&link) {
                links.push(link);
            }
        }
        next += 1;
    }
    for action in ["try_again", "happened", "not_happened", "cancel", "redact", "dismiss", "free"] {
        assert!(links.iter().any(|link| link.contains(&format!("action={action}"))), "{action}");
    }
}

#[tokio::test]
async fn keys_scopes_paths_and_notes_stay_text() {
    let (layer, markup) = (layer(MemoryStore::new()), "\"><blink>");
    let work = async move |attempt: Attempt| {
        attempt.set_resource_id(markup);
        attempt.save_note(markup).await.unwrap();
        Err::<(), _>("failed")
    };
    layer.engine().run(Job::json(markup, markup, "1").name(markup), work).await.unwrap_err();
    let console = console_for(layer.engine().operator(), Some(Actor::new(markup)));
    let place =
        serde_urlencoded::to_string([("scope", markup), ("key", markup), ("label", markup)])
            .unwrap();
    let form = Form::open(&console, &place, "happened").await;
    let typed = form.with("reason=%22><blink>&content=%22</textarea><blink>%22");
    for request in [get(""), get("pile=unknown"), get(&place), get(&form.query), typed] {
        let page = send(&console, request).await;
        assert_page(&page, 200, "&quot;&gt;&lt;blink&gt;");
        assert!(!text(&page).contains("<blink"));
    }
}

/// The headers of a browser's request from another origin, where the host is `shop.example`.
const CROSS_SITE: [(&str, &str); 5] = [
    ("sec-fetch-site", "cross-site"),
    ("sec-fetch-site", "same-site"),
    ("origin", "http://other.example"),
    ("origin", "http://shop.example:8080"),
    ("origin", "null"),
];

#[tokio::test(start_paused = true)]
async fn strangers_read_only_operators_and_other_sites_change_nothing() {
    let (shop, console) = set_up().await;
    let form = Form::open(&console, CHARGE, "not_happened").await;
    let stranger = console_for(shop.operator(), None);
    for request in [get(""), get(CHARGE), form.confirmed()] {
        assert_page(&send(&stranger, request).await, 403, "not signed in");
    }
    let reader = console_for(shop.operator(), Some(Actor::read_only("sam")));
    for place in [CHARGE, "pile=unknown"] {
        let page = send(&reader, get(place)).await;
        assert!(page.status == 200 && !text(&page).contains("action=happened"));
    }
    for request in [get(&form.query), form.confirmed()] {
        assert_page(&send(&reader, request).await, 403, "not change them");
    }
    let request = || form.confirmed().with("host", "shop.example");
    for (name, value) in CROSS_SITE {
        assert_page(&send(&console, request().with(name, value)).await, 403, "another site");
    }
    assert_eq!(record(&shop, "charge-1").await.state(), State::Unconfirmed);

    assert_eq!(send(&console, request().with("origin", "http://Shop.example")).await.status, 303);
    assert_eq!(record(&shop, "charge-1").await.state(), State::Failed);
}

#[tokio::test(start_paused = true)]
async fn the_operator_routes_have_the_same_guard() {
    let (shop, _) = set_up().await;
    let routes = admin::router(shop.operator());
    let reader = routes.clone().layer(Extension(Actor::read_only("sam")));
    let version = record(&shop, "charge-1").await.version().to_string();
    let body = json!({"version": version, "effect": "not_applied"}).to_string();
    let resolve = || post(&format!("/resolve?{CHARGE}"), body.clone()).with("host", "shop.example");
    let erase = || resolve().at("/records?scope=acme").by("DELETE");
    let refusal = |answer: Answer| (answer.status, answer.json()["error"]["code"].take());
    for change in [&resolve as &dyn Fn() -> Request, &erase] {
        assert_eq!(refusal(send(&reader, change()).await), (403, json!("READ_ONLY")));
        for (name, value) in CROSS_SITE {
            assert_eq!(
                refusal(send(&routes, change().with(name, value)).await),
                (403, json!("CROSS_SITE"))
            );
        }
    }
    let shown = send(&reader, get("").at(&format!("/record?{CHARGE}"))).await;
    assert_eq!(shown.json()["version"], version);
    assert_eq!(send(&routes, resolve().with("sec-fetch-site", "same-origin")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_dangerous_action_needs_a_reason_a_valid_answer_and_a_second_yes() {
    let (shop, console) = set_up().await;
    let form = Form::open(&console, "scope=+acme&key=order-2+", "happened").await;
    for (fields, status, words) in [
        ("reason=+&content=1&stage=confirmed", 400, "Give a reason"),
        ("reason=ticket&content=ch_1&stage=confirmed", 400, "The value is not JSON"),
        ("reason=ticket&content=%22ch_1%22", 200, "are you sure?"),
    ] {
        assert_page(&send(&console, form.with(fields)).await, status, words);
        assert_eq!(record(&shop, "order-2").await.state(), State::Unconfirmed);
    }
    let logs = Logs::capture();
    let confirmed = form.with("reason=ticket+204&content=%22ch_1%22&stage=confirmed");
    assert_eq!(send(&console, confirmed).await.status, 303);
    assert_eq!(logs.lines_with(&["operator:dana", "ticket 204", "charge", "written"]).len(), 1);
    shop.wait_until("acme", "order-2", |it| it.state() == State::Committed).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn what_has_changed_or_come_since_the_operator_looked_is_left_alone() {
    let (shop, console) = set_up().await;
    let one = Form::open(&console, CHARGE, "not_happened").await;
    let all = Form::open(&console, "pile=unknown&route=POST+/v1/charges", "not_happened").await;
    let for_two_tenants = send(&console, get(&all.query.replace("not_happened", "happened"))).await;
    assert!(!text(&for_two_tenants).contains("name=\"subject\""));
    let restart = Form::open(&console, "scope=acme&key=order-3", "try_again").await;
    let seen = record(&shop, "charge-1").await.version();
    shop.operator().resolve("acme", "charge-1", seen, Resolution::NotApplied).await.unwrap();
    shop.set_outage(true);
    for (path, key) in
        [("/v1/charges", "charge-1"), ("/v1/charges", "new"), ("/v1/orders", "order-3")]
    {
        assert_eq!(shop.send("acme", path, key, "a private card").await.unwrap().status(), 502);
    }
    let old_link = get(&format!("{}&version={seen}", one.query));
    for request in [old_link, one.confirmed(), restart.confirmed()] {
        let page = send(&console, request).await;
        assert_page(&page, 409, "This has changed since you looked");
        assert_page(&page, 409, "Timeline");
    }
    let page = send(&console, all.confirmed()).await;
    assert_page(&page, 409, "Recorded for 1 operation: it did not happen.");
    assert_page(&page, 409, "key=charge-1");
    for key in ["charge-1", "new"] {
        assert_eq!(record(&shop, key).await.state(), State::Unconfirmed);
    }
}

#[tokio::test(start_paused = true)]
async fn signals_are_dismissed_and_unreadable_keys_freed() {
    let (shop, console) = set_up().await;
    // For a lease, an unreadable record may be another replica's claim.
    tokio::time::sleep(secs(60)).await;
    for (place, action) in [("pile=late_signal", "dismiss"), ("scope=globex&key=invoice-1", "free")]
    {
        let form = Form::open(&console, place, action).await;
        assert_eq!(send(&console, form.confirmed()).await.status, 303);
    }
    assert!(shop.operator().late_signals(1).await.unwrap().is_empty());
    assert!(shop.operator().records(Filter::new()).await.unwrap().unreadable().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_has_ended_keeps_its_steps_until_it_is_redacted() {
    let (shop, console) = set_up().await;
    for (key, names) in
        [("order-1", ["reserve", "charge", "ship"]), ("payment-3", ["charge", "confirm", "refund"])]
    {
        let record = record(&shop, key).await;
        let steps = record.past_steps();
        assert_eq!(steps.iter().map(|step| step.name()).collect::<Vec<_>>(), names);
        assert!(steps[0].started_at() >= record.recorded_at());
        assert!(
            steps[0].finished_at().is_some() && steps[0].finished_at() < steps[2].finished_at()
        );
        let page = send(&console, get(&format!("scope=acme&key={key}"))).await;
        assert_page(&page, 200, &record.derived_key("charge"));
    }
    let form = Form::open(&console, "scope=acme", "redact").await;
    assert_eq!(send(&console, form.confirmed()).await.status, 303);
    let redacted = record(&shop, "order-1").await;
    assert!(redacted.is_redacted() && redacted.past_steps().is_empty());
}

#[tokio::test]
async fn the_steps_that_are_kept_have_no_values() {
    use tower_idempotency::{Store, store::RecordId};
    let layer = layer(MemoryStore::new()).resumable();
    let app = App::with(&layer, async |_, request: Request| {
        let steps = request.extensions().get::<Attempt>().unwrap().steps();
        steps.once("charge", async |_| Ok::<_, ()>("private".to_owned())).await.unwrap();
    });
    app.send(keyed("k")).await;
    let entry =
        layer.store().read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap().unwrap();
    let stored = String::from_utf8_lossy(entry.bytes());
    assert!(stored.contains("\u{6}charge") && !stored.contains("private"));
}

#[cfg(feature = "sealing")]
#[tokio::test]
async fn a_steps_reference_is_shown_with_keyed_fingerprints() {
    let keys = "ab".repeat(32).parse().unwrap();
    let layer = layer(MemoryStore::new()).resumable().keyed_fingerprints(keys);
    let app = App::with(&layer, async |_, request: Request| {
        let steps = request.extensions().get::<Attempt>().unwrap().steps();
        let sent = steps.once("charge", async |key| Err::<(), _>(key.to_owned())).await;
        (StatusCode::BAD_GATEWAY, sent.unwrap_err())
    });
    let sent = app.send(keyed("k")).await;
    let page = send(&on_call(layer.engine().operator()), get("scope=acme&key=k")).await;
    assert_page(
        &page,
        200,
        &format!("Search the provider for <code class=\"copy\">{}<", text(&sent)),
    );
}
