//! PostgreSQL servers. Other packages use this file too, so it names nothing of the crate.

use std::{
    fs,
    path::PathBuf,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::supervisor::{Supervisor, find_program};

/// The shared server, with an empty schema as the search path. Append `&options[NAME]=VALUE` for
/// other settings, such as `default_transaction_isolation`.
pub(crate) async fn postgres_url() -> String {
    static SHARED: LazyLock<PostgresServer> =
        LazyLock::new(|| PostgresServer::start(&["fsync=off", "max_connections=400"]));
    static NEXT: AtomicU32 = AtomicU32::new(0);

    let schema = format!("test_{}", NEXT.fetch_add(1, Ordering::Relaxed));
    let mut connection = PgConnection::connect(&SHARED.url()).await.unwrap();
    let create = AssertSqlSafe(format!("CREATE SCHEMA {schema}"));
    sqlx::raw_sql(create).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();
    format!("{}&options=-csearch_path%3D{schema}", SHARED.url())
}

/// A server of one test's own, with fsync on.
pub(crate) struct PostgresServer {
    supervisor: Supervisor,
    pub(super) port: u16,
    settings: Vec<String>,
}

impl PostgresServer {
    /// Each setting is `name=value`.
    pub(crate) fn start(settings: &[&str]) -> Self {
        // SIGQUIT is the immediate shutdown: the next start recovers as after a crash.
        let supervisor = Supervisor::new("QUIT", false);
        let arguments = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"];
        supervisor.run(&program("initdb"), &arguments);
        Self::run(supervisor, settings)
    }

    /// A copy that follows this server, under the name `standby`.
    pub(crate) fn standby(&self, settings: &[&str]) -> Self {
        let supervisor = Supervisor::new("QUIT", false);
        let source = format!("{}&application_name=standby", self.url());
        let arguments = ["-D", "data", "-d", &source, "-R", "-c", "fast", "--no-sync"];
        supervisor.run(&program("pg_basebackup"), &arguments);
        Self::run(supervisor, settings)
    }

    /// Makes a standby the primary.
    pub(crate) fn promote(&self) {
        self.supervisor.run(&program("pg_ctl"), &["promote", "-D", "data"]);
    }

    fn run(supervisor: Supervisor, settings: &[&str]) -> Self {
        let settings: Vec<_> = settings.iter().map(|setting| format!("--{setting}")).collect();
        let port = supervisor.start(|port| command_line(port, &settings));
        Self { supervisor, port, settings }
    }

    pub(crate) fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", self.port)
    }

    /// Where the server keeps its files.
    pub(crate) fn directory(&self) -> &std::path::Path {
        self.supervisor.directory()
    }

    pub(crate) fn kill(&self) {
        self.supervisor.kill();
    }

    /// SIGSTOP, until [`Self::thaw`].
    pub(crate) fn freeze(&self) {
        self.supervisor.freeze();
    }

    pub(crate) fn thaw(&self) {
        self.supervisor.thaw();
    }

    /// Kills the server if it runs, and starts it on the same port and data.
    pub(crate) fn restart(&self) {
        let started = self.supervisor.try_start(&command_line(self.port, &self.settings));
        assert!(started, "another process took port {}", self.port);
    }
}

fn command_line(port: u16, settings: &[String]) -> Vec<String> {
    let mut line = vec![program("postgres").display().to_string(), format!("-p{port}")];
    line.extend(["-Ddata", "-h127.0.0.1", "--unix_socket_directories="].map(String::from));
    line.extend_from_slice(settings);
    line
}

fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    find_program(name, versions.map(|version| version.path().join("bin")).collect(), "postgresql")
}
