//! The console in a real browser: `cargo test --all-features --test e2e console -- --ignored`.
//!
//! If `SCREENSHOTS` names a directory, a picture of every page is saved there.

mod browser;
#[path = "../../../examples/console/shop.rs"]
mod shop;

use std::path::Path;

use axum::{Router, response::Html, routing::get};
use tower_idempotency::{Resolution, admin::Actor, console, operator::State};

use self::{
    browser::{Browser, ENTER, TAB},
    shop::Shop,
};
use crate::support::{Answer, serve};

struct Desk {
    shop: Shop,
    browser: Browser,
    url: String,
}

impl Desk {
    async fn open() -> Self {
        let shop = Shop::after_an_outage().await.unwrap();
        let url = mount(&shop, Some(Actor::new("dana"))).await;
        let browser = Browser::start().await;
        browser.open(&url).await;
        Self { shop, browser, url }
    }

    async fn find(&self, scope: &str, key: &str) {
        self.browser.fill("scope", scope).await;
        self.browser.fill("key", key).await;
        self.browser.click("Find").await;
    }

    async fn confirm(&self) {
        self.browser.fill("reason", "ticket 204").await;
        self.browser.click("Continue").await;
        self.browser.click("Yes, ").await;
    }

    async fn state(&self, key: &str) -> State {
        self.shop.operator().record("acme", key).await.unwrap().unwrap().state()
    }

    async fn retry(&self, path: &str, key: &str) -> Answer {
        let response = self.shop.send("acme", path, key, "a private card").await.unwrap();
        Answer::read(response).await.unwrap()
    }
}

async fn mount(shop: &Shop, actor: Option<Actor>) -> String {
    let console = console::router(shop.operator(), move |_| actor.clone());
    format!("http://{}/any/prefix", serve(Router::new().nest("/any/prefix", console)).await)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_unknown_charge_is_found_and_settled() {
    let desk = Desk::open().await;
    let browser = &desk.browser;
    browser.click("POST /v1/charges").await;
    browser.click("charge-1").await;
    browser.sees("Waiting for you to say whether it happened.").await;
    browser.fill("label", "charge").await;
    browser.click("Show").await;
    let record = desk.shop.operator().record("acme", "charge-1").await.unwrap().unwrap();
    browser.sees(&record.derived_key("charge")).await;

    browser.click("It happened").await;
    browser.fill("status", "201").await;
    browser.fill("content", "{\n\"id\": \"ch_7\"}").await;
    browser.fill("reason", "ticket 204").await;
    browser.click("Continue").await;
    browser.click("Go back").await;
    browser.click("Continue").await;
    assert_eq!(desk.state("charge-1").await, State::Unconfirmed);
    browser.click("Yes, it happened").await;
    browser.sees("operator:dana").await;
    let retry = desk.retry("/v1/charges", "charge-1").await;
    assert_eq!(retry.gist(), "201 replay");
    assert_eq!(retry.body, "{\n\"id\": \"ch_7\"}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn abandoned_orders_are_restarted_together() {
    let Desk { shop, browser, .. } = Desk::open().await;
    browser.click("at ship").await;
    browser.click("Try again").await;
    browser.fill("reason", "the warehouse is back").await;
    browser.click("Try again").await;
    browser.sees("Recovery will try 3 operations again.").await;
    for key in ["order-3", "order-4", "order-5"] {
        shop.wait_until("acme", key, |it| it.state() == State::Committed).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_waiting_payment_is_found_by_keyboard_and_cancelled() {
    let desk = Desk::open().await;
    let keys = format!("{TAB}{TAB}{TAB}acme{TAB}payment-1{ENTER}");
    desk.browser.leave_by(desk.browser.press(&keys)).await;
    desk.browser.sees("Waiting for the signal “confirm” about 3ds-payment-1.").await;
    desk.browser.click("Cancel").await;
    desk.confirm().await;
    desk.shop.wait_until("acme", "payment-1", |it| it.state() == State::Cancelled).await.unwrap();
    desk.find("acme", "payment-1").await;
    desk.browser.sees("refund").await;
    assert_eq!(desk.retry("/v1/payments", "payment-1").await.gist(), "409 CANCELLED");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_stale_record_is_shown_again_and_not_overwritten() {
    let desk = Desk::open().await;
    desk.find("acme", "charge-1").await;
    desk.browser.click("It happened").await;
    let operator = desk.shop.operator().acting_as("lee");
    let version = operator.record("acme", "charge-1").await.unwrap().unwrap().version();
    operator.resolve("acme", "charge-1", version, Resolution::NotApplied).await.unwrap();
    desk.confirm().await;
    desk.browser.sees("This has changed since you looked").await;
    desk.browser.sees("operator:lee").await;
    assert_eq!(desk.state("charge-1").await, State::Failed);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_key_full_of_markup_stays_text_and_can_be_settled() {
    let (desk, key) = (Desk::open().await, "'\"><img/src=x><script>x</script>&amp;#?+%20");
    desk.shop.set_outage(true);
    assert_eq!(desk.retry("/v1/charges", key).await.gist(), "502 ran");
    desk.shop.set_outage(false);
    desk.browser.click("POST /v1/charges").await;
    for link in ["<img", "It did not happen"] {
        desk.browser.sees(key).await;
        assert!(desk.browser.all("//img | //script").await.is_empty());
        desk.browser.click(link).await;
    }
    desk.confirm().await;
    assert_eq!(desk.retry("/v1/charges", key).await.gist(), "201 ran");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_copy_of_its_form_on_another_site_changes_nothing() {
    let desk = Desk::open().await;
    desk.find("acme", "charge-1").await;
    desk.browser.click("It did not happen").await;
    desk.browser.fill("reason", "none").await;
    desk.browser.click("Continue").await;
    let form = desk.browser.get("//main//form", "property/outerHTML").await;
    let copy = form.as_str().unwrap().replace("action=\"?", &format!("action=\"{}?", desk.url));
    let other_site = serve(Router::new().route("/", get(Html(copy)))).await;
    desk.browser.open(&format!("http://{other_site}")).await;
    desk.browser.click("Yes, ").await;
    desk.browser.sees("A page of another site sent this request.").await;
    assert_eq!(desk.state("charge-1").await, State::Unconfirmed);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn every_page_is_styled_and_fits_the_screen() {
    let Desk { shop, browser, url } = Desk::open().await;
    let look = async |name: &str| {
        for (width, scheme, background) in [(1100, "light", "246"), (360, "dark", "16")] {
            browser.emulate(width, scheme).await;
            if let Some(directory) = std::env::var_os("SCREENSHOTS") {
                browser
                    .save_screenshot(&Path::new(&directory).join(format!("{name}-{scheme}.png")))
                    .await;
            }
            assert_eq!(browser.extent().await["width"].as_f64(), Some(width.into()), "{name}");
            let colour = browser.get("//body", "css/background-color").await;
            assert!(
                colour.as_str().unwrap().contains(&format!("({background},")),
                "{name}: {colour}"
            );
        }
    };
    for (name, query) in [
        ("overview", ""),
        ("pile", "pile=unknown"),
        ("trouble", "pile=abandoned"),
        ("signals", "pile=late_signal"),
        ("empty-list", "pile=retrying"),
        ("scope", "scope=acme"),
        ("unknown", "scope=acme&key=charge-1&label=charge"),
        ("unknown-step", "scope=acme&key=order-2"),
        ("finished", "scope=acme&key=order-1"),
        ("waiting", "scope=acme&key=payment-1"),
        ("stuck-undo", "scope=acme&key=payment-2"),
        ("unreadable", "scope=globex&key=invoice-1"),
        ("no-record", "scope=acme&key=none"),
        ("stale", "scope=acme&key=order-1&action=cancel"),
        ("form", "scope=acme&key=charge-1&action=happened"),
        ("form-for-many", "pile=abandoned&action=cancel"),
    ] {
        browser.open(&format!("{url}?{query}")).await;
        look(name).await;
    }
    browser.fill("reason", "out of stock").await;
    browser.click("Continue").await;
    look("second-question").await;
    shop.send("acme", "/v1/orders", "order-3", "a private card").await.unwrap();
    browser.click("Yes, ").await;
    look("left-alone").await;
    browser.open(&mount(&Shop::open(), Some(Actor::read_only("sam"))).await).await;
    look("all-clear").await;
    browser.open(&mount(&shop, None).await).await;
    look("refused").await;
}
