//! A pretend shop, whose providers fail in each of the ways that the console shows. A request's body is the
//! card that pays for it, and a card's name says what goes wrong.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    BoxError, Extension, Router,
    body::Body,
    extract::State,
    http::{Request, StatusCode},
    response::Response,
    routing::post,
};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_idempotency::{
    Attempt, IdempotencyLayer, KeepRequests, MemoryStore, Record, Scope, Steps, Store,
    operator::{self, Operator},
    store::{RecordId, Version, Write},
};

type Answer<T = (StatusCode, &'static str)> = Result<T, StatusCode>;

const RECEIPT: Answer = Ok((StatusCode::CREATED, "a private receipt"));
const DAY: Duration = Duration::from_hours(24);

#[derive(Clone)]
struct Account(String);

/// Whether the providers are down.
#[derive(Clone, Default)]
struct Outage(Arc<AtomicBool>);

impl Outage {
    fn is_on(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

async fn call_provider(fails: bool) -> Answer<String> {
    sleep(Duration::from_millis(fastrand::u64(15..60))).await;
    if fails { Err(StatusCode::BAD_GATEWAY) } else { Ok("a private value".into()) }
}

async fn charge(State(outage): State<Outage>, attempt: Attempt) -> Answer {
    attempt.set_resource_id(format!("pi_{}", &attempt.derived_key("charge")[..8]));
    call_provider(outage.is_on()).await.and(RECEIPT)
}

async fn order(State(outage): State<Outage>, steps: Steps, card: String) -> Answer {
    steps.repeatable("reserve", async |_| call_provider(false).await).await?;
    let is_lost = outage.is_on() && card.contains("unheard");
    steps.once("charge", async |_| call_provider(is_lost).await).await?;
    steps.repeatable("ship", async |_| call_provider(outage.is_on()).await).await?;
    RECEIPT
}

async fn payment(steps: Steps, card: String) -> Answer {
    steps.repeatable("charge", async |_| call_provider(false).await).await?;
    steps.on_undo("charge", async move |steps| {
        steps.repeatable("refund", async |_| call_provider(card.contains("closed")).await).await
    });
    let topic = format!("3ds-{}", steps.attempt().key());
    match steps.wait::<bool>("confirm", &topic, DAY).await {
        Some(true) => RECEIPT,
        _ => steps.undo(StatusCode::PAYMENT_REQUIRED).await,
    }
}

async fn export() -> Answer {
    sleep(DAY / 2).await;
    RECEIPT
}

#[derive(Clone)]
pub(crate) struct Shop {
    layer: IdempotencyLayer<MemoryStore>,
    routes: Router,
    outage: Outage,
}

impl Shop {
    /// A shop without records, whose finisher gives up after one try.
    pub(crate) fn open() -> Self {
        let keep = KeepRequests::new().max_tries(1).caller(
            |request| request.extensions.get().map(|account: &Account| account.0.clone()),
            |name, request| _ = request.extensions.insert(Account(name)),
        );
        let scope = Scope::extension(|account: &Account| account.0.clone());
        let layer = IdempotencyLayer::new(MemoryStore::new(), scope).run_timeout(DAY);
        let (layer, outage) = (layer.resumable().keep_requests(keep), Outage::default());
        let routes = Router::new()
            .route("/v1/charges", post(charge))
            .route("/v1/orders", post(order))
            .route("/v1/payments", post(payment))
            .route("/v1/exports", post(export))
            .layer(layer.clone())
            .with_state(outage.clone());
        tokio::spawn(layer.finisher(routes.clone(), Duration::from_millis(100)));
        Self { layer, routes, outage }
    }

    pub(crate) async fn after_an_outage() -> Result<Self, BoxError> {
        let shop = Self::open();
        let (engine, exporter) = (shop.layer.engine(), shop.clone());
        tokio::spawn(async move { exporter.send("acme", "/v1/exports", "export-1", "").await });
        shop.send("acme", "/v1/orders", "order-1", "a private card").await?;

        shop.set_outage(true);
        shop.send("acme", "/v1/charges", "charge-1", "a private card").await?;
        shop.send("globex", "/v1/charges", "charge-2", "a private card").await?;
        shop.send("acme", "/v1/orders", "order-2", "a private card, unheard").await?;
        for key in ["order-3", "order-4", "order-5"] {
            shop.send("acme", "/v1/orders", key, "a private card").await?;
            shop.wait_until("acme", key, Record::is_abandoned).await?;
        }
        shop.set_outage(false);

        shop.send("acme", "/v1/payments", "payment-1", "a private card").await?;
        shop.send("acme", "/v1/payments", "payment-2", "a private card, closed").await?;
        shop.send("acme", "/v1/payments", "payment-3", "a private card").await?;
        engine.cancel("acme", "payment-2").await?;
        engine.cancel("acme", "payment-3").await?;
        shop.wait_until("acme", "payment-2", Record::is_abandoned).await?;
        shop.wait_until("acme", "payment-3", |it| it.state() == operator::State::Cancelled).await?;
        engine.signal("acme", "confirm", "3ds-payment-3", &true).await?;

        let garbage = Write::unsettled("not a record".into(), Version::from_bits(1));
        _ = shop.layer.store().insert(&RecordId::new("", "globex", "invoice-1")?, &garbage).await?;
        Ok(shop)
    }

    pub(crate) fn operator(&self) -> Operator {
        self.layer.engine().operator()
    }

    pub(crate) fn set_outage(&self, is_on: bool) {
        self.outage.0.store(is_on, Ordering::Relaxed);
    }

    pub(crate) async fn send(
        &self,
        account: &str,
        path: &str,
        key: &str,
        card: &'static str,
    ) -> Result<Response, BoxError> {
        let request = Request::post(path).header("idempotency-key", key).body(Body::from(card))?;
        let routes = self.routes.clone().layer(Extension(Account(account.into())));
        Ok(routes.oneshot(request).await?)
    }

    pub(crate) async fn wait_until(
        &self,
        account: &str,
        key: &str,
        is_there: fn(&Record) -> bool,
    ) -> Result<(), BoxError> {
        for _ in 0..3000 {
            if self.operator().record(account, key).await?.as_ref().is_some_and(is_there) {
                return Ok(());
            }
            sleep(Duration::from_millis(20)).await;
        }
        Err(format!("{key} never reached the state that was waited for").into())
    }
}
