//! Stores that are down, stalled or full, and then come back.

use sqlx::{
    Connection, PgPool, SqliteConnection,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};
use tower_idempotency::SqliteStore;

use super::rig::{Rig, Sandbox, id_in};
use crate::{
    servers::{
        PostgresServer, Proxy, RedisServer, postgres_url, redis_connection, redis_url, sqlite_path,
        sqlite_url,
    },
    support::{App, keyed, layer},
};

/// Checks that a new key is refused during an outage, and runs once after it on the same process.
async fn survives(rig: &Rig, begin: impl AsyncFnOnce(&Sandbox), end: impl AsyncFnOnce()) {
    let server = rig.start("--store-timeout-ms 2000").await;
    let old = server.insist("old").await;
    server.reaches("operations", 0).await;
    begin(&server).await;
    let refused = server.send(keyed("new")).await;
    end().await;
    assert_eq!(refused.gist(), "503 STORE_UNAVAILABLE");
    assert!(refused.header("retry-after").is_some());
    let names_the_key = |line: &str| line.contains("ERROR") && line.contains(r#"key="new""#);
    assert!(rig.log().lines().any(names_the_key), "no cause was logged: {}", rig.log());
    assert!(rig.ids("new").await.is_empty());

    let new = server.insist("new").await;
    assert_eq!(rig.ids("new").await, [id_in(&new)]);
    assert_eq!(server.insist("old").await.body, old.body);
}

async fn survives_a_stall(url: String, rig: fn(String) -> Rig) {
    let proxy = Proxy::to(&url).await;
    survives(&rig(proxy.url()), async |_| proxy.stall(), async || proxy.resume()).await;
}

async fn replays(server: &Sandbox) {
    assert_eq!(server.insist("old").await.gist(), "201 replay");
}

async fn tell(redis: &RedisServer, command: &str) {
    let words: Vec<_> = command.split(' ').collect();
    let mut connection = redis_connection(&redis.url()).await;
    redis::Cmd::new().arg(words).exec_async(&mut connection).await.unwrap();
}

#[tokio::test]
async fn redis_that_is_down_runs_nothing_and_recovers() {
    let redis = RedisServer::start(&[]);
    survives(&Rig::new(redis.url()), async |_| redis.kill(), async || redis.restart()).await;
}

#[tokio::test]
async fn postgres_that_is_down_runs_nothing_and_recovers() {
    for rig in [Rig::new, Rig::transactional] {
        let postgres = PostgresServer::start(&[]);
        let (kill, restart) = (async |_: &Sandbox| postgres.kill(), async || postgres.restart());
        survives(&rig(postgres.url()), kill, restart).await;
    }
}

#[tokio::test]
async fn redis_that_is_stalled_runs_nothing_and_recovers() {
    survives_a_stall(redis_url().await, Rig::new).await;
}

#[tokio::test]
async fn postgres_that_is_stalled_runs_nothing_and_recovers() {
    survives_a_stall(postgres_url().await, Rig::new).await;
    survives_a_stall(postgres_url().await, Rig::transactional).await;
}

#[tokio::test]
async fn sqlite_that_is_locked_runs_nothing_and_recovers() {
    let rig = Rig::new(sqlite_url().await);
    let locker = tokio::sync::Mutex::new(None);
    let lock = async |server: &Sandbox| {
        let mut connection = SqliteConnection::connect(&rig.store).await.unwrap();
        sqlx::raw_sql("BEGIN IMMEDIATE").execute(&mut connection).await.unwrap();
        *locker.lock().await = Some(connection);
        replays(server).await;
    };
    let unlock = async || locker.lock().await.take().unwrap().close().await.unwrap();
    survives(&rig, lock, unlock).await;
}

#[tokio::test]
async fn redis_that_is_full_runs_nothing_and_recovers() {
    let redis = RedisServer::start(&[]);
    let fill = async |server: &Sandbox| {
        tell(&redis, "CONFIG SET maxmemory 1").await;
        replays(server).await;
    };
    let free = async || tell(&redis, "CONFIG SET maxmemory 0").await;
    survives(&Rig::new(redis.url()), fill, free).await;
}

/// No disk is filled: a trigger raises the error that a full one gives.
#[tokio::test]
async fn postgres_that_reports_a_full_disk_runs_nothing_and_recovers() {
    const FILL: &str = "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql \
        AS 'BEGIN RAISE disk_full; END'; \
        CREATE TRIGGER no_room AFTER INSERT ON idempotency_records \
        FOR EACH ROW EXECUTE FUNCTION no_room()";
    for rig in [Rig::new, Rig::transactional] {
        let rig = rig(postgres_url().await);
        let pool = PgPool::connect(&rig.store).await.unwrap();
        let run = async |sql: &'static str| _ = sqlx::raw_sql(sql).execute(&pool).await.unwrap();
        let fill = async |server: &Sandbox| {
            run(FILL).await;
            replays(server).await;
        };
        survives(&rig, fill, async || run("DROP FUNCTION no_room CASCADE").await).await;
    }
}

/// In process, because the limit on a file's pages belongs to a connection.
#[tokio::test]
async fn sqlite_that_is_full_runs_nothing_and_recovers() {
    let options = SqliteConnectOptions::new().filename(sqlite_path()).create_if_missing(true);
    let pool = SqlitePoolOptions::new().max_connections(1).connect_lazy_with(options);
    let store = SqliteStore::new(pool.clone());
    store.create_schema().await.unwrap();
    let app = App::new(&layer(store));
    assert_eq!(app.gist(keyed("old")).await, "201 ran");

    // A key this long does not fit in the index's page.
    let new = "\u{1f4b6}".repeat(255);
    sqlx::raw_sql("PRAGMA max_page_count = 1").execute(&pool).await.unwrap();
    let refused = app.send(keyed(&new)).await;
    assert_eq!((refused.gist().as_str(), app.runs()), ("503 STORE_UNAVAILABLE", 1));
    assert!(refused.message().contains("full"));
    assert_eq!(app.gist(keyed("old")).await, "201 replay");
    sqlx::raw_sql("PRAGMA max_page_count = 1000").execute(&pool).await.unwrap();
    assert_eq!(app.gist(keyed(&new)).await, "201 ran");
}

#[tokio::test]
async fn a_commit_lands_whatever_befalls_redis_while_the_handler_runs() {
    let redis = RedisServer::start(&[]);
    let rig = Rig::new(redis.url());
    let (owner, other) = rig.pair("", "").await;
    for (key, command) in [
        ("closed", Some("CLIENT KILL TYPE normal")),
        ("flush", Some("SCRIPT FLUSH")),
        ("boot", None),
    ] {
        let first = owner.hold(key, "after=hold").await;
        match command {
            Some(command) => tell(&redis, command).await,
            None => redis.restart(),
        }
        owner.release().await;
        let first = first.await.unwrap().unwrap();
        let replay = other.insist(key).await;
        assert_eq!([first.gist(), replay.gist()], ["201 ran", "201 replay"]);
        assert_eq!(rig.ids(key).await, [id_in(&replay)]);
    }
}
