//! The adapter passes both suites, on a server that the test starts.

#[allow(dead_code)]
#[path = "../../../tests/integration/servers/supervisor.rs"]
mod supervisor;

use sqlx::{Connection, PgConnection, PgPool};
use sqlx_0_8_adapter::Sqlx08;
use tower_idempotency::{
    async_trait,
    store::{conformance, postgres::DriverStore},
};

use self::supervisor::{Supervisor, find_program};

type Error = Box<dyn std::error::Error + Send + Sync>;

struct Handler;

#[async_trait]
impl conformance::Handler for Handler {
    type Lent = PgConnection;

    async fn execute(&self, lent: &mut PgConnection, sql: &str) -> Result<u64, Error> {
        Ok(sqlx::query(sql).execute(lent).await?.rows_affected())
    }

    async fn nest(&self, lent: &mut PgConnection, statements: &[&str]) -> Result<(), Error> {
        let mut savepoint = lent.begin().await?;
        for sql in statements {
            sqlx::query(sql).execute(&mut *savepoint).await?;
        }
        Ok(savepoint.commit().await?)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_adapter_conforms() {
    let (_server, url) = start_postgres();
    let store = DriverStore::new(Sqlx08(PgPool::connect(&url).await.unwrap()));
    store.create_schema().await.unwrap();
    conformance::check(store.clone()).await;
    conformance::check_transactions(store, Handler).await;
}

fn start_postgres() -> (Supervisor, String) {
    let debian = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let initdb =
        find_program("initdb", debian.map(|v| v.path().join("bin")).collect(), "postgresql");
    let server = Supervisor::new("QUIT", false);
    server.run(&initdb, &["-Ddata", "-Upostgres", "-Atrust", "--no-sync"]);
    let postgres = initdb.with_file_name("postgres").display().to_string();
    let port = server.start(|port| {
        let port = format!("-p{port}");
        [&postgres, &port, "-Ddata", "-h127.0.0.1", "--unix_socket_directories=", "-F"]
            .map(String::from)
            .into()
    });
    (server, format!("postgres://postgres@127.0.0.1:{port}/postgres"))
}
