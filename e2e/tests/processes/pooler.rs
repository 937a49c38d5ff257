//! PostgreSQL behind PgBouncer, with the settings that the manual gives.

use futures_util::future::join_all;

use super::rig::{Rig, race, runs_among, switched};
use crate::{
    servers::{PgBouncer, PostgresServer},
    support::keyed,
};

async fn both_modes_work_behind(settings: &[&str]) {
    let settings = [settings, &["ignore_startup_parameters = extra_float_digits"]].concat();
    for rig in [Rig::new, Rig::transactional] {
        let postgres = PostgresServer::start(&["fsync=off"]);
        let pooler = PgBouncer::before(&postgres, &settings);
        let rig = rig(pooler.url());
        let (one, other) = rig.pair("", "").await;

        let first = one.hold("held", "after=hold").await;
        assert_eq!(other.gist(keyed("held")).await, "429 IN_FLIGHT");
        one.release().await;
        assert_eq!(first.await.unwrap().unwrap().gist(), "201 ran");
        assert_eq!(other.gist(keyed("held")).await, "201 replay");

        // No lock stays behind on a connection that another client then gets.
        assert_eq!(one.gist(switched("freed", "refuse=422")).await, "422 ran");
        assert_eq!(other.gist(keyed("freed")).await, "201 ran");

        join_all(["a", "b", "c", "d"].map(async |key| {
            assert_eq!(runs_among(&race([&one, &other], key).await, &rig, key).await, 1);
        }))
        .await;
        assert!(!rig.log().contains("ERROR"), "{}", rig.log());
    }
}

#[tokio::test]
async fn session_pooling_runs_each_key_once() {
    both_modes_work_behind(&["pool_mode = session", "default_pool_size = 60"]).await;
}

#[tokio::test]
#[ignore = "needs PgBouncer 1.21 or later on the PATH, as in Debian 13"]
async fn transaction_pooling_runs_each_key_once() {
    let settings =
        ["pool_mode = transaction", "default_pool_size = 3", "max_prepared_statements = 100"];
    both_modes_work_behind(&settings).await;
}
