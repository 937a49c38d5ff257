//! Due times in the SQL stores: what a pass costs, and tables that were made without them.

use std::{num::NonZeroUsize, time::Duration};

use tower_idempotency::{
    Store,
    store::{Group, Query, Write},
};

use super::support::*;

const BURST: usize = 2_000;

fn query(limit: usize) -> Query {
    Query::new("", None, NonZeroUsize::new(limit).unwrap()).unwrap()
}

fn parked() -> Write {
    Write::scheduled("".into(), version(), Group::new(3).unwrap(), Some(Duration::from_hours(1)))
}

/// The keys that are due, sorted.
async fn due(store: &impl Store) -> Option<Vec<String>> {
    let (mut query, mut keys) = (query(100), Vec::new());
    loop {
        let page = store.due(&query).await.unwrap()?;
        keys.extend(page.ids().iter().map(|id| id.key().to_owned()));
        let Some(next) = page.next() else { break };
        query = query.with_cursor(Some(next.to_vec()));
    }
    keys.sort();
    Some(keys)
}

/// Takes a table with the unsettled row `old`. `earlier` writes a row as 0.1.1 does.
async fn shares_with_an_earlier_release(store: &impl Store, earlier: impl AsyncFn(&str)) {
    for key in ["parked", "taken"] {
        insert(store, &id(key), parked()).await;
    }
    insert(store, &longest_id().attached(&"a".repeat(64)).unwrap(), parked()).await;
    assert_eq!(due(store).await.unwrap(), ["old"]);
    earlier("new").await;
    assert_eq!(store.count(&query(10).with_group(Group::default())).await.unwrap(), Some(2));
    earlier("taken").await;
    assert_eq!(due(store).await.unwrap(), ["new", "old", "taken"]);

    let old = store.read(&id("old")).await.unwrap().unwrap();
    assert_eq!(old.bytes(), "earlier");
    replace(store, &id("old"), old.version(), parked()).await;
    assert_eq!(due(store).await.unwrap(), ["new", "taken"]);
}

#[cfg(feature = "postgres")]
mod postgres {
    use futures_util::future::join_all;
    use sqlx::{AssertSqlSafe, PgPool};
    use tower_idempotency::{
        PostgresStore,
        store::{HandlerWrites::Keep, TransactionClaim, TransactionalStore},
    };

    use super::*;
    use crate::{
        servers::{PgBouncer, PostgresServer, postgres_store, postgres_store_at, postgres_url},
        support::Logs,
    };

    const EARLIER_SCHEMA: &str = include_str!("../data/postgres-0.1.sql");

    async fn run(pool: &PgPool, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap();
    }

    async fn number(pool: &PgPool, sql: &str) -> i64 {
        let select = AssertSqlSafe(format!("SELECT ({sql})::bigint"));
        sqlx::query_scalar(select).fetch_one(pool).await.unwrap()
    }

    async fn write_as_earlier(pool: &PgPool, key: &str) {
        let put = format!(
            r"INSERT INTO idempotency_records AS r (id, version, unsettled, written_at, expires_at, record)
            VALUES ('\037acme\037{key}', -1, true, now(), NULL, 'earlier')
            ON CONFLICT (id) DO UPDATE SET version = excluded.version, unsettled = excluded.unsettled,
            written_at = excluded.written_at, expires_at = excluded.expires_at, record = excluded.record"
        );
        run(pool, &put).await;
    }

    async fn earlier_table(url: &str, schema: &str) -> PgPool {
        let pool = PgPool::connect(url).await.unwrap();
        run(&pool, schema).await;
        write_as_earlier(&pool, "old").await;
        pool
    }

    /// Waits until each of so many tables has five valid indexes, and none has any other.
    async fn is_indexed(pool: &PgPool, tables: i64) {
        let indexes = "SELECT sum(CASE WHEN indisvalid THEN 1 ELSE 100 END) FROM pg_index \
            JOIN pg_class ON oid = indrelid WHERE relnamespace = current_schema()::regnamespace";
        eventually("it was indexed", async || number(pool, indexes).await == 5 * tables).await;
    }

    async fn works(store: &PostgresStore) {
        eventually("it had due times", async || due(store).await.is_some()).await;
        shares_with_an_earlier_release(store, async |key| {
            write_as_earlier(store.pool(), key).await
        })
        .await;
    }

    /// An index build waits for every older transaction in its database, and so for other tests'.
    fn own_server() -> PostgresServer {
        PostgresServer::start(&["fsync=off"])
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn replicas_upgrade_a_table_at_once_while_it_is_written_and_do_not_rewrite_it() {
        let server = own_server();
        let pool = earlier_table(&server.url(), EARLIER_SCHEMA).await;
        let file = "pg_relation_filenode('idempotency_records')";
        let before = number(&pool, file).await;
        let stores = join_all((0..6).map(async |_| postgres_store_at(&server.url()).await));
        let writes = async {
            loop {
                write_as_earlier(&pool, "old").await;
            }
        };
        let stores = tokio::select! { stores = stores => stores, _ = writes => unreachable!() };
        is_indexed(&pool, 1).await;
        assert_eq!(number(&pool, file).await, before);
        works(&stores[5]).await;
    }

    #[tokio::test]
    async fn a_long_transaction_delays_the_upgrade_and_no_write() {
        let server = own_server();
        let pool = earlier_table(&server.url(), EARLIER_SCHEMA).await;
        let reader = pool.begin_with("BEGIN; TABLE idempotency_records").await.unwrap();
        let store = postgres_store_at(&server.url()).await;
        claim_and_settle(&store, &id("meanwhile")).await;
        assert_eq!(due(&store).await, None);
        reader.rollback().await.unwrap();
        is_indexed(&pool, 1).await;
        works(&store).await;
    }

    #[tokio::test]
    async fn an_interrupted_build_is_made_again_even_behind_a_pooler() {
        let server = own_server();
        let settings =
            ["pool_mode = transaction", "ignore_startup_parameters = extra_float_digits"];
        let pooler = PgBouncer::before(&server, &settings);
        let pool = earlier_table(&server.url(), EARLIER_SCHEMA).await;
        let snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1";
        let snapshot = pool.begin_with(snapshot).await.unwrap();
        let interrupt = async {
            let end = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_progress_create_index \
                WHERE phase = 'waiting for old snapshots'";
            eventually("a build was ended", async || number(&pool, end).await == 1).await;
            assert_eq!(
                number(&pool, "SELECT count(*) FROM pg_index WHERE NOT indisvalid").await,
                1
            );
            snapshot.rollback().await.unwrap();
        };
        let url = format!("{}&statement-cache-capacity=0", pooler.url());
        let (store, ()) = tokio::join!(postgres_store_at(&url), interrupt);
        is_indexed(&pool, 1).await;
        works(&store).await;
    }

    #[tokio::test]
    async fn a_partitioned_table_is_upgraded_partition_by_partition() {
        let server = own_server();
        let schema = EARLIER_SCHEMA.replacen("\n);", "\n) PARTITION BY HASH (id);", 1)
            + r#"CREATE TABLE "Even" PARTITION OF idempotency_records FOR VALUES WITH (MODULUS 2, REMAINDER 0);
            CREATE TABLE odd PARTITION OF idempotency_records FOR VALUES WITH (MODULUS 2, REMAINDER 1)
                PARTITION BY HASH (id);
            CREATE TABLE leaf PARTITION OF odd FOR VALUES WITH (MODULUS 1, REMAINDER 0)"#;
        let pool = earlier_table(&server.url(), &schema).await;
        let store = postgres_store_at(&server.url()).await;
        is_indexed(&pool, 4).await;
        let adopted =
            r"SELECT count(*) FROM pg_class WHERE relispartition AND relname ~ '^idempotency_\d'";
        assert_eq!(number(&pool, adopted).await, 4);
        works(&store).await;
    }

    #[tokio::test]
    async fn a_role_that_may_not_alter_the_table_goes_on_without_due_times_until_its_owner_does() {
        let (logs, url) = (Logs::capture(), postgres_url().await);
        let owner = earlier_table(&url, EARLIER_SCHEMA).await;
        let grant = "CREATE ROLE no_owner; GRANT ALL ON idempotency_records TO no_owner; \
            DO $$ BEGIN EXECUTE format('GRANT USAGE ON SCHEMA %I TO no_owner', current_schema()); END $$";
        run(&owner, grant).await;
        let store = postgres_store_at(&format!("{url}&options[role]=no_owner")).await;
        assert_eq!(logs.lines_with(&["WARN", "could not be upgraded", "must be owner"]).len(), 1);
        claim_and_settle(&store, &id("meanwhile")).await;
        assert_eq!((due(&store).await, store.count(&query(1)).await.unwrap()), (None, None));

        run(&owner, &store.schema_sql()).await;
        works(&store).await;
    }

    #[cfg(feature = "conformance")]
    #[tokio::test(flavor = "multi_thread")]
    async fn a_table_that_is_never_upgraded_conforms() {
        let pool = earlier_table(&postgres_url().await, EARLIER_SCHEMA).await;
        tower_idempotency::store::conformance::check(PostgresStore::new(pool.clone())).await;
        let (store, claim) = (PostgresStore::new(pool), claim());
        let claimed = store.claim_in_transaction(&id("k"), None, &claim).await.unwrap();
        let TransactionClaim::Held(open) = claimed else { panic!("{claimed:?}") };
        open.commit(&id("k"), claim.version(), &done(None), Keep).await.unwrap();
    }

    #[tokio::test]
    async fn a_steps_commit_sets_the_due_time() {
        a_commit_sets_the_due_time(&postgres_store().await).await;
    }

    /// Counts the pages that are read, which is the same on any machine.
    async fn a_pass_costs_what_is_due(parked: usize, burst: usize) {
        let url = postgres_url().await;
        let pool = postgres_store_at(&url).await.pool().clone();
        let plant = |name: &str, rows: usize, due_in: &str| {
            format!(
                r"INSERT INTO idempotency_records SELECT '\037acme\037{name}' || md5(n::text)::bytea,
                n, true, now(), NULL, '', 3, now() + interval '{due_in}', n FROM generate_series(1, {rows}) AS n"
            )
        };
        let pages_for = async |passes: usize, expected: usize| {
            let pages = "SELECT heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read \
                FROM pg_statio_user_tables WHERE relid = 'idempotency_records'::regclass";
            let (before, name) = (number(&pool, pages).await, format!("pass{}", version()));
            let store = PostgresStore::new(
                PgPool::connect_lazy(&format!("{url}&application_name={name}")).unwrap(),
            );
            for _ in 0..passes {
                assert_eq!(due(&store).await.unwrap().len(), expected);
                let empty = query(100).with_group(Group::new(2).unwrap());
                assert_eq!(store.count(&empty).await.unwrap(), Some(0));
                assert!(store.list(&empty).await.unwrap().entries().is_empty());
            }
            drop(store);
            // A session hands in its statistics as it ends.
            let open =
                format!("SELECT count(*) FROM pg_stat_activity WHERE application_name = '{name}'");
            eventually("its sessions ended", async || number(&pool, &open).await == 0).await;
            (number(&pool, pages).await - before) as usize / passes
        };
        let load = async |sql: String| {
            run(&pool, &format!("{sql}; SELECT pg_stat_force_next_flush()")).await;
        };
        load("ALTER TABLE idempotency_records SET (autovacuum_enabled = off)".into()).await;
        load(plant("parked", parked, "1 day")).await;
        let idle = pages_for(20, 0).await;
        load(plant("due", burst, "-1 minute")).await;
        let unanalyzed = pages_for(1, burst).await;
        load("ANALYZE idempotency_records".into()).await;
        let analyzed = pages_for(1, burst).await;
        println!("pages of an idle pass: {idle}; of {burst} due: {unanalyzed}, then {analyzed}");
        assert!((1..20).contains(&idle) && unanalyzed.max(analyzed) < burst * 3 / 2);
    }

    #[tokio::test]
    async fn parked_rows_cost_a_pass_nothing() {
        a_pass_costs_what_is_due(20_000, BURST).await;
    }

    #[tokio::test]
    #[ignore = "writes a million rows"]
    async fn a_million_parked_rows_cost_a_pass_nothing() {
        a_pass_costs_what_is_due(1_000_000, 10 * BURST).await;
    }

    #[tokio::test]
    async fn a_scan_that_outlasts_the_store_timeout_ends_over_several_pages() {
        let url = postgres_url().await;
        let owner = postgres_store_at(&url).await;
        insert(&owner, &id("k"), claim()).await;
        // Slows every statement that finds the row, as dead entries before it would.
        let brake = "CREATE ROLE braked; GRANT ALL ON idempotency_records TO braked; \
            DO $$ BEGIN EXECUTE format('GRANT USAGE ON SCHEMA %I TO braked', current_schema()); END $$; \
            ALTER TABLE idempotency_records ENABLE ROW LEVEL SECURITY; \
            CREATE POLICY brake ON idempotency_records USING (pg_sleep(6) IS NOT NULL)";
        run(owner.pool(), brake).await;
        let pool = PgPool::connect(&format!("{url}&options[role]=braked")).await.unwrap();
        recovery_finds_only_k(|| PostgresStore::new(pool.clone())).await;
    }

    #[tokio::test]
    #[ignore = "writes 1.5 million rows twice"]
    async fn dead_entries_behind_a_long_transaction_stop_no_scan() {
        let server = own_server();
        let store = postgres_store_at(&server.url()).await;
        let snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1";
        let _snapshot = store.pool().begin_with(snapshot).await.unwrap();
        let claims = r"INSERT INTO idempotency_records SELECT '\037acme\037' || md5(n::text)::bytea,
            n, true, now(), NULL, repeat('x', 100)::bytea, 0, clock_timestamp(), n
            FROM generate_series(1, 1500000) AS n";
        run(store.pool(), claims).await;
        run(store.pool(), "UPDATE idempotency_records SET unsettled = false").await;
        run(store.pool(), "ANALYZE idempotency_records").await;
        insert(&store, &id("k"), claim()).await;
        recovery_finds_only_k(|| PostgresStore::new(store.pool().clone())).await;
    }

    /// Gives each call the default store timeout.
    async fn recovery_finds_only_k(store: impl Fn() -> PostgresStore) {
        async fn timed<T>(call: impl Future<Output = T>) -> T {
            tokio::time::timeout(Duration::from_secs(5), call).await.expect("the call timed out")
        }
        let walk = async |is_due: bool| {
            let (store, started) = (store(), std::time::Instant::now());
            let (mut query, mut ids) = (query(100).with_unsettled_only(true), Vec::new());
            loop {
                let next = if is_due {
                    let page = timed(store.due(&query)).await.unwrap().unwrap();
                    ids.extend_from_slice(page.ids());
                    page.next().map(<[u8]>::to_vec)
                } else {
                    let page = timed(store.list(&query)).await.unwrap();
                    ids.extend(page.entries().iter().map(|(id, _)| id.clone()));
                    page.next().map(<[u8]>::to_vec)
                };
                if next.is_none() {
                    println!("due: {is_due}, in {:?}", started.elapsed());
                    return assert_eq!(ids, [id("k")]);
                }
                query = query.with_cursor(next);
            }
        };
        let count = async {
            let store = store();
            loop {
                match timed(store.count(&query(100))).await {
                    Ok(count) => return assert_eq!(count, Some(1)),
                    Err(error) => assert!(!error.is_outage(), "{error:?}"),
                }
            }
        };
        tokio::join!(walk(true), walk(false), count);
    }
}

async fn a_commit_sets_the_due_time(store: &impl Store) {
    let mut version = insert(store, &id("k"), claim()).await;
    for (write, expected) in [(parked(), 0), (claim(), 1)] {
        let open = store.begin_transaction().await.unwrap().unwrap();
        let keep = tower_idempotency::store::HandlerWrites::Keep;
        open.commit(&id("k"), version, &write, keep).await.unwrap();
        version = write.version();
        assert_eq!(due(store).await.unwrap().len(), expected);
        let group = query(10).with_group(write.group().unwrap());
        assert_eq!(store.count(&group).await.unwrap(), Some(1));
    }
}

#[cfg(feature = "sqlite")]
mod sqlite {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use futures_util::future::join_all;
    use sqlx::{
        AssertSqlSafe, SqlitePool,
        sqlite::{SqliteConnectOptions, SqlitePoolOptions},
    };
    use tower_idempotency::SqliteStore;

    use super::*;
    use crate::servers::{sqlite_path, sqlite_store};

    const EARLIER_SCHEMA: &str = include_str!("../data/sqlite-0.1.sql");

    async fn run(pool: &SqlitePool, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap();
    }

    async fn write_as_earlier(pool: &SqlitePool, key: &str) {
        let put = "INSERT INTO idempotency_records (id, version, unsettled, written_at, expires_at, record)
            VALUES ($1, -1, 1, unixepoch() * 1000, NULL, $2)
            ON CONFLICT (id) DO UPDATE SET version = excluded.version, unsettled = excluded.unsettled,
            written_at = excluded.written_at, expires_at = excluded.expires_at, record = excluded.record";
        let put = sqlx::query(put).bind(id(key).as_str().as_bytes().to_vec()).bind(&b"earlier"[..]);
        put.execute(pool).await.unwrap();
    }

    async fn earlier_table(path: &std::path::Path) -> SqlitePool {
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        let pool = SqlitePool::connect_with(options.pragma("journal_mode", "WAL")).await.unwrap();
        run(&pool, EARLIER_SCHEMA).await;
        write_as_earlier(&pool, "old").await;
        pool
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn instances_upgrade_a_file_at_once() {
        let path = sqlite_path();
        let pool = earlier_table(&path).await;
        let stores = join_all((0..8).map(async |_| SqliteStore::open(&path).await.unwrap())).await;
        run(&pool, EARLIER_SCHEMA).await;
        shares_with_an_earlier_release(&stores[7], async |key| write_as_earlier(&pool, key).await)
            .await;
    }

    #[tokio::test]
    async fn a_table_from_the_applications_own_migration_is_upgraded_on_first_use() {
        let store = SqliteStore::new(earlier_table(&sqlite_path()).await);
        shares_with_an_earlier_release(&store, async |key| {
            write_as_earlier(store.pool(), key).await
        })
        .await;
    }

    #[tokio::test]
    async fn a_steps_commit_sets_the_due_time() {
        a_commit_sets_the_due_time(&sqlite_store().await).await;
    }

    /// Counts the instructions that SQLite runs, in tens, which is the same on any machine.
    async fn a_pass_costs_what_is_due(parked: usize, burst: usize) {
        let (path, tens) = (sqlite_path(), Arc::new(AtomicUsize::new(0)));
        let pool = earlier_table(&path).await;
        let rows = |name: &str, count: usize| {
            format!(
                "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count})
                INSERT INTO idempotency_records (id, version, unsettled, written_at, record)
                SELECT CAST(char(31) || 'acme' || char(31) || '{name}' || n AS BLOB), n, 1, 5, zeroblob(200) FROM s"
            )
        };
        run(&pool, &rows("parked", parked)).await;
        let counter = tens.clone();
        let counted = SqlitePoolOptions::new().after_connect(move |connection, _| {
            let tens = counter.clone();
            Box::pin(async move {
                let count = move || tens.fetch_add(1, Relaxed) < usize::MAX;
                connection.lock_handle().await.map(|mut raw| raw.set_progress_handler(10, count))
            })
        });
        let store = SqliteStore::new(counted.connect_lazy_with((*pool.connect_options()).clone()));
        let started = std::time::Instant::now();
        store.create_schema().await.unwrap();
        println!("the upgrade of {parked} rows took {:?}", started.elapsed());
        run(&pool, "UPDATE idempotency_records SET due_version = version, due_at = 1e14").await;
        let cost = async |expected| {
            tens.store(0, Relaxed);
            assert_eq!(due(&store).await.unwrap().len(), expected);
            tens.load(Relaxed)
        };
        let idle = cost(0).await;
        run(&pool, &rows("due", burst)).await;
        let busy = cost(burst).await;
        println!("tens of instructions in an idle pass: {idle}; with {burst} due: {busy}");
        assert!((1..100).contains(&idle) && busy < 10 * burst);
    }

    #[tokio::test]
    async fn parked_rows_cost_a_pass_nothing() {
        a_pass_costs_what_is_due(20_000, BURST).await;
    }

    #[tokio::test]
    #[ignore = "writes a million rows"]
    async fn a_million_parked_rows_cost_a_pass_nothing() {
        a_pass_costs_what_is_due(1_000_000, 10 * BURST).await;
    }
}
