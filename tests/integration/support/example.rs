//! Runs the example servers as real processes.

use std::{
    env,
    net::SocketAddr,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::OnceLock,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use super::{Client, PATIENCE};

const FEATURES: [(&str, bool); 9] = [
    ("admin", cfg!(feature = "admin")),
    ("axum", cfg!(feature = "axum")),
    ("client", cfg!(feature = "client")),
    ("conformance", cfg!(feature = "conformance")),
    ("grpc", cfg!(feature = "grpc")),
    ("metrics", cfg!(feature = "metrics")),
    ("postgres", cfg!(feature = "postgres")),
    ("redis", cfg!(feature = "redis")),
    ("sqlite", cfg!(feature = "sqlite")),
];

/// A running example server, killed when it is dropped.
pub(crate) struct Example {
    child: Child,
    pub(crate) address: SocketAddr,
}

impl Example {
    /// The command that runs an example. Examples are built first, as a filtered test run would not.
    pub(crate) fn command(name: &str) -> Command {
        static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
        let mut command = Command::new(DIRECTORY.get_or_init(build_examples).join(name));
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Starts a server, and waits until it listens.
    pub(crate) async fn start(name: &str, arguments: &[&str]) -> Self {
        let mut command = Self::command(name);
        Self::run(command.args(arguments).stderr(Stdio::null())).await
    }

    /// Starts the server of a prepared command, and waits until it listens.
    pub(crate) async fn run(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap_or_default();
        let address = line.strip_prefix("listening on http://").and_then(|text| text.parse().ok());
        let address = address.unwrap_or_else(|| panic!("{command:?} did not start: {line:?}"));
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        Self { child, address }
    }

    pub(crate) fn client(&self) -> Client {
        Client::http1(self.address)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// Sends a signal, such as `STOP`.
    pub(crate) fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.pid());
        assert!(std::process::Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }

    /// `kill -9`.
    pub(crate) async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }

    pub(crate) async fn exited(mut self) -> ExitStatus {
        timeout(PATIENCE, self.child.wait()).await.expect("the server never exited").unwrap()
    }
}

fn build_examples() -> PathBuf {
    // This binary is in `<target>/<profile>/deps`.
    let profile = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let features: Vec<_> = FEATURES.iter().filter(|(_, on)| *on).map(|(name, _)| *name).collect();
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--examples", "--features", &features.join(",")]);
    cargo.args(profile.ends_with("release").then_some("--release"));
    // Some build scripts would see the variables that cargo sets for a test as a change.
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_")) {
        cargo.env_remove(name);
    }
    assert!(cargo.status().unwrap().success(), "the examples did not build");
    profile.join("examples")
}
