//! Which connections an adapter keeps, which it closes, and what it says of one that is lost.

use tower_idempotency::store::{
    HandlerWrites::Keep,
    RecordId, Store, TransactionError, Version, Write, Written,
    postgres::{Driver, DriverStore},
};

use super::{ORDER, Shop, adapters::Adapter, execute, url};
use crate::{
    servers::Proxy,
    support::{Logs, eventually, keyed},
};

/// Runs `sql` in a step's transaction, and commits it just after `before_commit`.
async fn commit(
    adapter: impl Adapter,
    store: &DriverStore,
    sql: &str,
    before_commit: impl FnOnce(),
) -> Result<(), TransactionError> {
    let id = RecordId::new("", "acme", &fastrand::u64(..).to_string()).unwrap();
    let [claim, record] = [1, 2].map(|n| Write::unsettled("".into(), Version::from_bits(n)));
    let mut transaction = store.begin_transaction().await.unwrap().unwrap();
    // In a pool of one, this needs a connection from outside it.
    assert!(matches!(store.insert(&id, &claim).await.unwrap(), Written::Applied));
    adapter.execute(transaction.connection().downcast_mut().unwrap(), sql).await.unwrap();
    before_commit();
    transaction.commit(&id, claim.version(), &record, Keep).await
}

/// Passes what tokio-postgres logs on to `tracing`, as `tracing_subscriber`'s `init` does.
fn forward_driver_logs() {
    struct Bridge;

    impl log::Log for Bridge {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.target().starts_with("tokio_postgres")
        }

        fn log(&self, record: &log::Record<'_>) {
            if self.enabled(record.metadata()) {
                tracing::debug!("{}", record.args());
            }
        }

        fn flush(&self) {}
    }

    let _ = log::set_logger(&Bridge);
    log::set_max_level(log::LevelFilter::Debug);
}

on_every_adapter! {
    async fn one_connection_serves_every_outcome_and_prepares_each_statement_once(adapter) {
        const PREPARED_ONCE: &str = "DO 'BEGIN ASSERT 1 = (SELECT count(*) \
            FROM pg_prepared_statements WHERE statement LIKE ''WITH lock%''); END'";
        let url = url().await;
        let shop = Shop::open(&url, adapter.pool(&url, 1).await).await;
        shop.run("CREATE TABLE stock (item int UNIQUE DEFERRABLE INITIALLY DEFERRED)").await;
        let app = shop.ordering(adapter, |adapter, run, attempt| async move {
            let sql = if run == 4 { "INSERT INTO stock VALUES (1), (1)" } else { PREPARED_ONCE };
            execute(adapter, &attempt, sql).await;
            [201, 402, 422, 201, 201][run - 1]
        });
        for (key, gist) in [
            ("a", "201 ran"),
            ("a", "201 replay"),
            ("b", "402 ran"),
            ("b", "402 replay"),
            ("c", "422 ran"),
            ("c", "503 STORE_UNAVAILABLE"),
            ("c", "201 ran"),
        ] {
            assert_eq!(app.gist(keyed(key)).await, gist);
        }
        assert_eq!(shop.orders().await, 2);
        assert_eq!(shop.count("count(DISTINCT session) FROM orders").await, 1);
    }

    async fn a_dropped_transaction_ends_its_session(adapter) {
        let url = url().await;
        let pool = adapter.pool(&url, 1).await;
        let shop = Shop::open(&url, pool.clone()).await;
        let mut transaction = pool.begin().await.unwrap();
        transaction.run(ORDER).await.unwrap();
        let session = transaction.query("SELECT int4send(pg_backend_pid()) AS answer", &[]).await;
        let session = i32::from_be_bytes(session.unwrap()[0][..].try_into().unwrap());
        drop(transaction);
        let alive = format!("count(*) FROM pg_stat_activity WHERE pid = {session}");
        eventually("its end", async || (shop.count(&alive).await == 0).then_some(())).await;
        commit(adapter, &shop.store, ORDER, || ()).await.unwrap();
        assert_eq!(shop.orders().await, 1);
    }

    async fn a_connection_that_has_become_read_only_is_replaced(adapter) {
        let url = url().await;
        let shop = Shop::open(&url, adapter.pool(&url, 1).await).await;
        commit(adapter, &shop.store, "SET default_transaction_read_only = on", || ()).await.unwrap();
        let app = shop.ordering(adapter, |_, _, _| async { 201 });
        assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE");
        assert_eq!(app.gist(keyed("k")).await, "201 ran");
    }

    async fn a_lost_reply_to_commit_is_in_doubt(adapter) {
        let url = url().await;
        let proxy = Proxy::to(&url).await;
        let shop = Shop::open(&url, adapter.pool(&proxy.url(), 1).await).await;
        let ended = commit(adapter, &shop.store, ORDER, || proxy.drop_reply_to("COMMIT")).await;
        assert!(matches!(ended, Err(TransactionError::InDoubt(_))), "{ended:?}");
        commit(adapter, &shop.store, ORDER, || ()).await.unwrap();
        assert_eq!(shop.orders().await, 2);
    }

    async fn an_error_that_ends_the_session_at_commit_is_in_doubt(adapter) {
        let url = url().await;
        let shop = Shop::open(&url, adapter.pool(&url, 1).await).await;
        shop.run(
            "CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN SET exit_on_error = on; RAISE check_violation; END';
             CREATE CONSTRAINT TRIGGER die AFTER INSERT ON orders INITIALLY DEFERRED
                 FOR EACH ROW EXECUTE FUNCTION die()",
        )
        .await;
        let ended = commit(adapter, &shop.store, ORDER, || ()).await;
        assert!(matches!(ended, Err(TransactionError::InDoubt(_))), "{ended:?}");
    }

    async fn no_record_reaches_the_drivers_debug_log(adapter) {
        forward_driver_logs();
        let store = crate::drivers::store_on(adapter.pool(&url().await, 1).await).await;
        let logs = Logs::capture();
        let id = RecordId::new("", "acme", "k").unwrap();
        let [claim, record] = [1, 2].map(|n| Write::unsettled("secret".into(), Version::from_bits(n)));
        assert!(matches!(store.insert(&id, &claim).await.unwrap(), Written::Applied));
        // Unlike the batch, the commit runs on this thread, whose log is captured.
        let transaction = store.begin_transaction().await.unwrap().unwrap();
        transaction.commit(&id, claim.version(), &record, Keep).await.unwrap();
        assert!(!logs.lines_with(&["RELEASE"]).is_empty(), "the driver's log was not captured");
        assert_eq!(logs.lines_with(&["115, 101, 99, 114, 101, 116"]), [""; 0]);
    }

    async fn an_error_has_the_servers_message(adapter) {
        let store = DriverStore::new(adapter.pool(&url().await, 1).await).table("never_made");
        let error = store.read(&RecordId::new("", "acme", "k").unwrap()).await.unwrap_err();
        let cause = std::error::Error::source(&error).unwrap().to_string();
        assert!(cause.contains(r#"relation "never_made" does not exist"#), "{cause}");
    }
}

#[tokio::test]
async fn a_sea_orm_connection_to_no_postgresql_is_named() {
    let store = DriverStore::new(sea_orm::DatabaseConnection::default());
    let error = format!("{:?}", store.create_schema().await.unwrap_err());
    assert!(error.contains("does not lead to PostgreSQL"), "{error}");
}
