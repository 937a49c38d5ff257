//! Operations that a release left half done.
//!
//! An *order* has the steps `reserve`, `charge` (with a look-up), `order` (a transaction) and `receipt`.
//! A *booking* lacks the transaction, and a *transfer* the look-up too. A key such as `order killed after
//! charge` says where its attempt stopped. A killed one is still in flight, with its lease lapsed.

use std::sync::{Arc, Mutex};

use http::StatusCode;
use sqlx::{PgConnection, SqliteConnection};
use tower_idempotency::{Attempt, KeepRequests, Reply, Resolution, Steps, operator::State};

use super::*;

const STEPS: [&str; 4] = ["reserve", "charge", "order", "receipt"];

fn steps_of(key: &str) -> impl Iterator<Item = &'static str> {
    STEPS.into_iter().filter(move |&step| step != "order" || key.starts_with("order"))
}

/// Whether the effect of `step` stands, so that it must not run again.
fn is_done(key: &str, step: &str) -> bool {
    let place = |step| STEPS.iter().position(|&it| it == step);
    let stopped_in = key.rsplit(' ').next().unwrap();
    place(step) < place(stopped_in) || (step == "charge" && key.ends_with("after charge"))
}

fn request(key: &str) -> Request {
    let noun = ["order", "transfer"].into_iter().find(|noun| key.starts_with(noun));
    let uri = format!("/v1/{}s?gift=1", noun.unwrap_or("booking"));
    keyed(key).at(&uri).with("x-user", "ann").with("x-channel", "web")
}

/// Today's application, on a store with some of the golden operations.
struct Shop {
    layer: Layer,
    app: App,
    keys: Vec<String>,
    provider: Provider,
}

/// A step's value is `old` and its name if the release ran it, and otherwise `new` and its name.
#[derive(Clone)]
struct Provider {
    layout: Layout,
    /// The keys under which the release has charged.
    charges: Vec<String>,
    /// The operation's key and the step, for each step that has run since.
    calls: Arc<Mutex<Vec<(String, &'static str)>>>,
}

impl Provider {
    fn call(&self, steps: &Steps, step: &'static str) -> Result<String, StatusCode> {
        self.calls.lock().unwrap().push((steps.attempt().key().to_owned(), step));
        Ok(format!("new {step}"))
    }

    fn find(&self, key: &str) -> Result<Option<String>, StatusCode> {
        Ok(self.charges.iter().any(|it| it == key).then(|| "old charge".to_owned()))
    }

    /// Answers with each step's value, and with what it saw of the request.
    async fn handle(self, request: Request) -> Result<String, StatusCode> {
        let (head, body) = request.into_parts();
        let steps = &head.extensions.get::<Attempt>().unwrap().steps();
        let call = |step| self.call(steps, step);
        let mut values = vec![steps.repeatable("reserve", async |_| call("reserve")).await?];
        let charge = steps.once("charge", async |_| call("charge"));
        values.push(match head.uri.path() {
            "/v1/transfers" => charge.await?,
            _ => charge.or_find(secs(0), async |key| self.find(key)).await?,
        });
        if head.uri.path() == "/v1/orders" {
            values.push(if self.layout == Layout::Postgres {
                steps.transaction("order", async |_: &mut PgConnection| call("order")).await?
            } else {
                steps.transaction("order", async |_: &mut SqliteConnection| call("order")).await?
            });
        }
        values.push(steps.repeatable("receipt", async |_| call("receipt")).await?);

        let header = |name| head.headers[name].to_str().unwrap();
        let user = head.extensions.get::<String>().map_or_else(|| header("x-user"), String::as_str);
        let (query, body) = (head.uri.query().unwrap(), axum::body::to_bytes(body, 99).await);
        let body = String::from_utf8(body.unwrap().into()).unwrap();
        Ok(format!("{}; {user} {} {query} {body}", values.join(", "), header("x-channel")))
    }
}

const AS_SENT: &str = r#"ann web gift=1 {"amount":100,"currency":"eur"}"#;

impl Shop {
    async fn open(layout: Layout, prefixes: &[&str], configure: fn(Layer) -> Layer) -> Self {
        let entries = golden(prefixes);
        let keep = KeepRequests::new().header("x-channel").caller(
            |head| Some(head.headers.get("x-user")?.to_str().ok()?.to_owned()),
            |user: String, head| _ = head.extensions.insert(user),
        );
        let layer = configure(upgraded(layout, prefixes).await.resumable().keep_requests(keep));
        let charged = entries.iter().filter(|(key, _)| is_done(key, "charge"));
        let charges = charged.map(|(_, entry)| entry.charge_key.clone().unwrap()).collect();
        let provider = Provider { layout, charges, calls: Arc::default() };
        let handler = provider.clone();
        let app = App::with(&layer, move |_, request| handler.clone().handle(request));
        Self { layer, app, keys: entries.into_keys().collect(), provider }
    }

    /// The operations that stopped on each side of each step, by a kill and by an error.
    async fn with_every_interruption(layout: Layout) -> Self {
        let (prefixes, count): (&[_], _) = match layout {
            Layout::Redis => (&["booking"], 12),
            _ => (&["booking", "order"], 28),
        };
        let shop = Self::open(layout, prefixes, |layer| layer).await;
        assert_eq!(shop.keys.len(), count);
        shop
    }

    fn calls(&self, key: &str) -> Vec<&'static str> {
        let calls = self.provider.calls.lock().unwrap();
        calls.iter().filter(|call| call.0 == key).map(|call| call.1).collect()
    }

    /// Sends each request again, and checks that exactly the steps that were left have run.
    async fn assert_finished(&self, gist: &str) {
        for key in &self.keys {
            let answer = self.app.send(request(key)).await;
            assert_eq!(answer.gist(), gist, "{key}: {answer:?}");
            let value = |step| format!("{} {step}", if is_done(key, step) { "old" } else { "new" });
            let values: Vec<_> = steps_of(key).map(value).collect();
            assert_eq!(answer.body, format!("{}; {AS_SENT}", values.join(", ")), "{key}");
            let left: Vec<_> = steps_of(key).filter(|step| !is_done(key, step)).collect();
            assert_eq!(self.calls(key), left, "{key}");
        }
    }

    async fn run_finisher(&self) {
        tokio::spawn(self.layer.finisher(self.app.router.clone(), millis(10)));
        for key in &self.keys {
            let state = async || record(&self.layer, key).await.state();
            eventually(key, async || (state().await == State::Committed).then_some(())).await;
        }
    }
}

on_every_layout! {
    async fn a_retry_goes_on_from_each_step(layout) {
        let shop = Shop::with_every_interruption(layout).await;
        for key in &shop.keys {
            assert_eq!(shop.app.gist(request(key).carrying("{}")).await, "409 KEY_REUSED", "{key}");
        }
        shop.assert_finished("200 ran").await;
        shop.assert_finished("200 replay").await;
    }

    async fn the_finisher_goes_on_from_each_step(layout) {
        let shop = Shop::with_every_interruption(layout).await;
        shop.run_finisher().await;
        shop.assert_finished("200 replay").await;
    }

    async fn the_finisher_goes_on_with_a_sealed_operation(layout) {
        let shop = Shop::open(layout, &["sealed booking"], with_keys).await;
        assert_eq!(shop.keys.len(), 1);
        shop.run_finisher().await;
        shop.assert_finished("200 replay").await;
    }

    async fn a_step_without_a_look_up_runs_again_only_if_it_was_never_sent(layout) {
        let shop = Shop::open(layout, &["transfer"], |layer| layer).await;
        let answer = shop.app.send(request("transfer not sent")).await;
        assert_eq!(answer.body, format!("old reserve, new charge, new receipt; {AS_SENT}"));

        for key in ["transfer failed", "transfer killed", "transfer without its value"] {
            assert_eq!(shop.app.gist(request(key)).await, "500 RECONCILE_REQUIRED", "{key}");
            let version = record(&shop.layer, key).await.version();
            let found = Resolution::Applied(Reply::value(&"found charge").unwrap());
            let operator = shop.layer.engine().operator();
            operator.resolve_step("acme", key, version, "charge", found).await.unwrap();
            let answer = shop.app.send(request(key)).await;
            assert_eq!(answer.body, format!("old reserve, found charge, new receipt; {AS_SENT}"));
            assert_eq!(shop.calls(key), ["receipt"]);
        }
    }

    async fn a_journal_that_the_first_release_wrote_over_is_not_resumed(layout) {
        // It knew nothing of steps, and kept the journal while it settled the record or ran a
        // plain handler, which answered 502.
        let shop = Shop::open(layout, &["settled by", "rerun by"], |layer| layer).await;
        let answer = shop.app.send(request("settled by the first release")).await;
        assert_eq!((answer.is_replay(), &answer.body[..]), (true, &b"by the operator"[..]));
        let rerun = "rerun by the first release";
        assert_eq!(shop.app.gist(request(rerun)).await, "500 RECONCILE_REQUIRED");
        assert_eq!((record(&shop.layer, rerun).await.state(), shop.app.runs()), (State::Unconfirmed, 0));
    }
}
