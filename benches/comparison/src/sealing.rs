//! What sealing and keyed fingerprints cost on PostgreSQL.

use sqlx::postgres::PgPoolOptions;
use tower_idempotency::{KeyRing, PostgresStore};

use crate::{
    bodies::payment_json,
    load::{Kind, application, drive, fresh_keys, our_layer},
    rounds::{Times, interleaved, report},
    servers::postgres::PostgresServer,
};

const ROUNDS: usize = 21;

pub(crate) async fn compare() {
    let server = PostgresServer::start(&[]);
    let pool = PgPoolOptions::new().max_connections(16).connect(&server.url()).await.unwrap();
    let store = PostgresStore::new(pool);
    store.create_schema().await.unwrap();
    let ring = |byte| KeyRing::new([[byte; 32]]).unwrap();
    let plain = our_layer(store);
    let sealed = plain.clone().seal(ring(1)).keyed_fingerprints(ring(2));
    let naming = sealed.clone().name_differing_fields(16);
    let apps = [plain, sealed, naming].map(|layer| application().layer(layer).with_state(()));

    let body = payment_json(200);
    for (callers, keys) in [(64, 3_200), (1, 100)] {
        let [mut first_runs, mut retries] = <[[Times; 3]; 2]>::default();
        for side in interleaved(ROUNDS, apps.len()) {
            let (app, keys) = (&apps[side], fresh_keys(keys));
            first_runs[side].push(drive(app, Kind::FirstRun, keys.clone(), &body, callers).await);
            retries[side].push(drive(app, Kind::Retry, keys, &body, callers).await);
        }
        for (kind, [plain, sealed, naming]) in [("first runs", first_runs), ("retries", retries)] {
            let work = format!("{kind}, {callers} at once, throughput");
            report(&work, ("unsealed", &plain), ("sealed", &sealed));
            report(&work, ("unsealed", &plain), ("naming fields", &naming));
        }
    }
}
