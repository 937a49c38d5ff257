use std::process::Stdio;

use sqlx::{SqlitePool, sqlite::SqliteConnectOptions};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Curl, Tour, stop_cleanly};
use crate::{
    example::Example,
    support::{Edit, eventually, keyed},
};

fn command(directory: &TempDir) -> tokio::process::Command {
    let mut command = Example::command("checkout");
    command.current_dir(directory).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

/// Starts a server, and gives its tour's eight lines. The server is killed when the tour is dropped.
async fn start(directory: &TempDir) -> (Tour, Vec<Curl>) {
    let mut server = command(directory).spawn().unwrap();
    let lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let (mut tour, mut curls) = (Tour { lines, _server: server }, Vec::new());
    for _ in 0..8 {
        curls.push(Curl(tour.next_line().await.0.trim_end_matches(" &").to_owned()));
    }
    (tour, curls)
}

/// How many items are held, how many charges are paid, and how many parcels have a receipt.
async fn effects(directory: &TempDir) -> (i64, i64, i64) {
    let counts = "SELECT (SELECT count(*) FROM holds WHERE NOT is_released), \
        (SELECT count(*) FROM charges WHERE status = 'paid'), (SELECT count(*) FROM mails), \
        (SELECT count(*) FROM parcels)";
    let (held, paid, mails, parcels): (i64, i64, i64, i64) =
        sqlx::query_as(counts).fetch_one(&services(directory).await).await.unwrap();
    assert!(mails <= parcels && parcels <= paid, "{paid} paid, {parcels} parcels, {mails} mails");
    (held, paid, mails)
}

async fn statuses(directory: &TempDir) -> Vec<String> {
    let select = sqlx::query_scalar("SELECT status FROM charges ORDER BY id");
    select.fetch_all(&services(directory).await).await.unwrap()
}

async fn services(directory: &TempDir) -> SqlitePool {
    let file = SqliteConnectOptions::new().filename(directory.path().join("checkout-services.db"));
    SqlitePool::connect_with(file).await.unwrap()
}

#[tokio::test]
async fn a_declined_card_and_a_refused_address_are_undone_and_a_retry_finds_a_slow_charge() {
    let directory = TempDir::new().unwrap();
    let (_tour, lines) = start(&directory).await;
    assert_eq!(lines[0].send().await.gist(), "402 ran");
    assert_eq!(lines[0].send().await.gist(), "402 replay");
    assert_eq!(effects(&directory).await, (0, 0, 0));
    assert_eq!(lines[1].send().await.gist(), "422 ran");
    assert_eq!(lines[1].send().await.gist(), "422 replay");
    assert_eq!(statuses(&directory).await, ["declined", "reversed"]);
    assert_eq!(effects(&directory).await, (0, 0, 0));
    assert_eq!(lines[2].send().await.gist(), "201 ran");
    assert_eq!(effects(&directory).await, (1, 1, 1));

    assert_eq!(lines[3].send().await.gist(), "500 ran");
    // On a loaded machine, the finisher may be there first.
    let retry = async || Some(lines[4].send().await).filter(|it| it.code() != Some("IN_FLIGHT"));
    let order = eventually("the retry's answer", retry).await;
    assert_eq!((order.status, &order.json()["charge"]), (201, &"ch_4".into()));
    assert_eq!(effects(&directory).await, (2, 2, 2));
}

#[tokio::test]
async fn a_checkout_that_is_killed_after_its_charge_finishes_without_its_client() {
    let directory = TempDir::new().unwrap();
    let (mut tour, mut lines) = start(&directory).await;
    let slow = lines.remove(6);
    let client = tokio::spawn(async move { slow.send().await });
    eventually("the charge", async || (effects(&directory).await.1 == 1).then_some(())).await;
    client.abort();
    tour._server.kill().await.unwrap();
    assert_eq!(effects(&directory).await, (1, 1, 0));

    let (_tour, lines) = start(&directory).await;
    eventually("the receipt", async || (effects(&directory).await.2 == 1).then_some(())).await;
    let orders = lines[7].send().await.json();
    assert_eq!(orders, serde_json::json!([{"id": 1, "item": "tea", "charge": "ch_1"}]));
    assert_eq!(effects(&directory).await, (1, 1, 1));
}

#[tokio::test]
async fn a_card_is_confirmed_or_refused_after_a_restart_and_only_by_the_bank() {
    for (word, gist, after) in [("yes", "201 replay", (1, 1, 1)), ("no", "402 replay", (0, 0, 0))] {
        let directory = TempDir::new().unwrap();
        let (mut tour, lines) = start(&directory).await;
        let interim = lines[5].send().await;
        assert_eq!((interim.status, interim.header("idempotency-state")), (202, Some("waiting")));
        tour._server.kill().await.unwrap();

        let (mut tour, lines) = start(&directory).await;
        let Curl(confirm) = tour.next_line().await;
        assert!(confirm.contains(interim.json()["confirm_at"].as_str().unwrap()), "{confirm}");
        let server = confirm.split('/').next().unwrap();
        for signature in ["", "-H 'Bank-Signature: 00' "] {
            let event = r#"{"charge": 1, "status": "paid"}"#;
            let unsigned = Curl(format!("{server}/webhooks/bank {signature}-d '{event}'"));
            assert_eq!(unsigned.send().await.status, 401);
        }
        assert_eq!((lines[5].send().await.status, effects(&directory).await), (202, (1, 0, 0)));

        assert_eq!(Curl(confirm.replace("yes", word)).send().await.status, 200);
        eventually("the end", async || (effects(&directory).await == after).then_some(())).await;
        let retry = async || Some(lines[5].send().await).filter(|it| it.is_replay());
        assert_eq!(eventually("the stored answer", retry).await.gist(), gist);
        assert_eq!(Curl(confirm).send().await.status, 409, "the charge is no longer pending");
        assert_eq!(effects(&directory).await, after);
    }
}

#[tokio::test]
async fn each_customer_has_their_own_keys_and_orders_and_sold_out_is_final() {
    let directory = TempDir::new().unwrap();
    let server = Example::run(&mut command(&directory)).await;
    let buy = |token: &str| {
        let request = keyed("k").at("/v1/checkout").with("authorization", token);
        server
            .client()
            .send(request.carrying(r#"{"item": "teapot", "card": "visa", "address": "home"}"#))
    };
    assert_eq!(buy("Bearer eve").await.status, 401);
    assert_eq!(buy("Bearer alice").await.gist(), "201 ran");
    assert_eq!(buy("Bearer bob").await.gist(), "422 ran");
    assert_eq!(buy("Bearer bob").await.gist(), "422 replay");
    let list = keyed("k").by("GET").at("/v1/orders").with("authorization", "Bearer bob");
    assert_eq!(server.client().send(list).await.body, "[]");
    assert_eq!(effects(&directory).await, (1, 1, 1));
    stop_cleanly(server).await;
}
