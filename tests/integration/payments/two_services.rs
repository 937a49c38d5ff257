//! A shop whose step charges at a bank, both on this crate, over a link that loses and delays requests.

use std::collections::HashMap;

use axum::{BoxError, body::Body, routing::post as route};
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, Request};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::client::{LookUp, LookUpError, RetryLayer};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_DELAY: Duration = Duration::from_mins(10);

/// The order of each charge. A charge's id is its place here.
type Ledger = Arc<Mutex<Vec<String>>>;

fn bank(ledger: Ledger) -> Router {
    let layer = layer(MemoryStore::new());
    let charge = move |order: String| async move {
        // Some charges are still running when their caller gives up and asks.
        sleep(if order.ends_with('7') { TIMEOUT * 2 } else { millis(100) }).await;
        let mut ledger = ledger.lock().unwrap();
        ledger.push(order);
        (StatusCode::CREATED, (ledger.len() - 1).to_string())
    };
    Router::new()
        .route("/v1/charges", route(charge).layer(layer.clone()))
        .route_service("/v1/keys/{key}", layer.key_status().cancelling())
}

#[derive(Clone)]
struct Link {
    bank: Router,
    random: Arc<Mutex<fastrand::Rng>>,
    /// How often each thing has befallen a request.
    events: Arc<Mutex<HashMap<String, usize>>>,
}

impl Link {
    async fn carry(self, request: Request<Body>) -> Result<Response, BoxError> {
        let (fate, delay) = {
            let mut random = self.random.lock().unwrap();
            (random.u8(..10), secs(random.u64(TIMEOUT.as_secs()..LONGEST_DELAY.as_secs())))
        };
        let method = request.method().clone();
        let (bank, events) = (self.bank, self.events);
        let deliver = async move |how: &str| {
            let Ok(response) = bank.oneshot(request).await;
            let event = format!("{how} {method} {}", response.status().as_u16());
            *events.lock().unwrap().entry(event).or_default() += 1;
            response
        };
        match fate {
            0 => drop(deliver),
            1 => drop(tokio::spawn(async move { deliver("unheard").await })),
            2 | 3 => drop(tokio::spawn(async move {
                sleep(delay).await;
                deliver("late").await
            })),
            _ => return Ok(tokio::time::timeout(TIMEOUT, deliver("prompt")).await?),
        }
        sleep(TIMEOUT).await;
        Err("timed out".into())
    }

    async fn charge(&self, key: &str, order: String) -> Result<Response<Bytes>, BoxError> {
        let request = post("/v1/charges", order).with("idempotency-key", key);
        let (head, body) = self.clone().carry(request).await?.into_parts();
        Ok(Response::from_parts(head, axum::body::to_bytes(body, 1000).await?))
    }
}

fn charge_id(response: Response<Bytes>) -> Result<usize, BoxError> {
    match response.status() {
        StatusCode::CREATED => Ok(str::from_utf8(response.body())?.parse()?),
        status => Err(status.to_string().into()),
    }
}

/// Makes `orders` orders, and gives how many charges are too many, with the link's events.
///
/// Unless the look-up `voids`, it only reads the key's state, and takes no record for no charge.
async fn run(orders: usize, voids: bool) -> (usize, HashMap<String, usize>) {
    let ledger = Ledger::default();
    let random = Arc::new(Mutex::new(fastrand::Rng::with_seed(26)));
    let link = Link { bank: bank(ledger.clone()), random, events: Arc::default() };
    let carrier = link.clone();
    let client = service_fn(move |request: Request<Body>| {
        carrier.clone().carry(if voids { request } else { request.by("GET") })
    });
    let look_up = LookUp::new(client, "/v1/keys").header(TENANT, HeaderValue::from_static("acme"));

    let bank = link.clone();
    let checkout = move |steps: Steps, order: String| async move {
        let find = async |key: &str| match look_up.find_or_void(key).await {
            Err(LookUpError::Undecided { status: StatusCode::NOT_FOUND, .. }) if !voids => Ok(None),
            found => found?.map(charge_id).transpose(),
        };
        let charge = steps.once("charge", async |key| charge_id(bank.charge(key, order).await?));
        charge.or_void(find).await.map(|id| id.to_string()).map_err(|_| StatusCode::BAD_GATEWAY)
    };
    let layer = resumable(MemoryStore::new()).always_respond_async("/v1/keys");
    let shop = Router::new().route("/orders", route(checkout).layer(layer.clone()));
    let finisher = tokio::spawn(layer.finisher(shop.clone(), secs(2)));

    let customer = RetryLayer::new().follow(HALF_AN_HOUR).layer(shop);
    let answers = join_all((0..orders).map(|order| {
        let request = Request::post("/orders").header(TENANT, "acme").body(order.to_string());
        let response = customer.clone().oneshot(request.unwrap());
        tokio::spawn(async { Answer::read(response.await.unwrap()).await.unwrap() })
    }));
    let answers = answers.await;
    finisher.abort();
    sleep(LONGEST_DELAY + TIMEOUT * 3).await;

    let ledger = ledger.lock().unwrap();
    for (order, answer) in answers.into_iter().map(Result::unwrap).enumerate() {
        assert_eq!(answer.status, 200, "{answer:?}");
        assert_eq!(ledger[answer.json().as_u64().unwrap() as usize], order.to_string());
    }
    (ledger.len() - orders, link.events.lock().unwrap().clone())
}

async fn assert_exact(orders: usize) {
    let (doubled, events) = run(orders, true).await;
    println!("{orders} orders, {doubled} doubled: {events:?}");
    assert_eq!(doubled, 0);
    for event in ["late POST 409", "unheard POST 201", "prompt DELETE 412", "prompt DELETE 200"] {
        assert!(events.contains_key(event), "the link never caused {event:?}: {events:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_charge_is_doubled_or_lost() {
    assert_exact(100).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "a long run"]
async fn no_charge_of_a_thousand_is_doubled_or_lost() {
    assert_exact(1000).await;
}

#[tokio::test(start_paused = true)]
async fn the_same_link_doubles_charges_if_the_look_up_only_reads() {
    assert!(run(30, false).await.0 > 0);
}
