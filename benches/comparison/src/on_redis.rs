//! Redis against the peer.

use std::time::Duration;

use idempotent::valkey::ValkeyStore;
use tower_idempotency::{RedisStore, store::RedisOptions};

use crate::{
    bodies::payment_json,
    load::{Kind, application, drive, fresh_keys, our_layer, peer_layer},
    rounds::{Times, interleaved, report},
    servers::redis::{RedisServer, redis_connection},
};

const ROUNDS: usize = 15;

pub(crate) async fn compare() {
    let server = RedisServer::start(&["--appendonly", "no"]);
    let options = RedisOptions::new(redis::Client::open(server.url()).unwrap());
    let ours = our_layer(RedisStore::connect_with(options.accept_loss_on_restart()).await.unwrap());
    let mut connection = redis_connection(&server.url()).await;
    let peer = ValkeyStore::with_connection_manager(connection.clone()).try_build().await.unwrap();
    let apps = [
        application().layer(peer_layer(peer)),
        application().layer(ours.clone()),
        application().layer(ours.retention(Duration::from_hours(24))),
    ];
    let (body, [mut first, mut retry]) = (payment_json(200), <[[Times; 3]; 2]>::default());
    for side in interleaved(ROUNDS, apps.len()) {
        redis::cmd("FLUSHALL").exec_async(&mut connection).await.unwrap();
        let (app, keys) = (apps[side].clone().with_state(()), fresh_keys(16_000));
        first[side].push(drive(&app, Kind::FirstRun, keys.clone(), &body, 64).await);
        retry[side].push(drive(&app, Kind::Retry, keys, &body, 64).await);
    }
    for (work, times) in
        [("Redis, first run, throughput", first), ("Redis, retry, throughput", retry)]
    {
        report(work, ("peer", &times[0]), ("ours", &times[1]));
        report(work, ("peer", &times[0]), ("ours with a retention", &times[2]));
    }
}
