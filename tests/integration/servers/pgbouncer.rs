//! PgBouncer, in front of a PostgreSQL server.

use std::fs;

use super::{
    PostgresServer,
    supervisor::{Supervisor, find_program},
};

pub(crate) struct PgBouncer {
    _supervisor: Supervisor,
    port: u16,
}

impl PgBouncer {
    /// Each setting is a line of `pgbouncer.ini`.
    pub(crate) fn before(server: &PostgresServer, settings: &[&str]) -> Self {
        let supervisor = Supervisor::new("KILL", false);
        let program = find_program("pgbouncer", vec!["/usr/sbin".into()], "pgbouncer");
        let port = supervisor.start(|port| {
            let text = format!(
                "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n\
                 [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
                 auth_type = any\n{}\n",
                server.port,
                settings.join("\n"),
            );
            fs::write(supervisor.directory().join("pgbouncer.ini"), text).unwrap();
            vec![program.display().to_string(), "pgbouncer.ini".into()]
        });
        Self { _supervisor: supervisor, port }
    }

    pub(crate) fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", self.port)
    }
}
