//! Runs the example servers as real processes.

use std::{
    env,
    fs::File,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    sync::OnceLock,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use super::{Client, PATIENCE};

const FEATURES: &[(&str, bool)] = &[
    ("_openapi-tests", cfg!(feature = "_openapi-tests")),
    ("_sea-orm-tests", cfg!(feature = "_sea-orm-tests")),
    ("admin", cfg!(feature = "admin")),
    ("axum", cfg!(feature = "axum")),
    ("client", cfg!(feature = "client")),
    ("conformance", cfg!(feature = "conformance")),
    ("deadpool-postgres-0-15", cfg!(feature = "deadpool-postgres-0-15")),
    ("default", cfg!(feature = "default")),
    ("diesel-async-0-10", cfg!(feature = "diesel-async-0-10")),
    ("grpc", cfg!(feature = "grpc")),
    ("metrics", cfg!(feature = "metrics")),
    ("postgres", cfg!(feature = "postgres")),
    ("postgres-core", cfg!(feature = "postgres-core")),
    ("redis", cfg!(feature = "redis")),
    ("reqwest-0-13", cfg!(feature = "reqwest-0-13")),
    ("sea-orm-2", cfg!(feature = "sea-orm-2")),
    ("sealing", cfg!(feature = "sealing")),
    ("sqlite", cfg!(feature = "sqlite")),
    ("testing", cfg!(feature = "testing")),
    ("utoipa-6", cfg!(feature = "utoipa-6")),
];

/// A running example server, killed when it is dropped.
pub(crate) struct Example {
    child: Child,
    pub(crate) address: SocketAddr,
}

impl Example {
    /// The command that runs an example. Examples are built first, as a filtered test run would not.
    pub(crate) fn command(name: &str) -> Command {
        static BUILD: OnceLock<Build> = OnceLock::new();
        succeeded(BUILD.get_or_init(|| {
            let mut cargo = std::process::Command::new(env!("CARGO"));
            cargo.args(["build", "--quiet", "--examples", "--no-default-features"]);
            cargo.args(profile_directory().ends_with("release").then_some("--release"));
            build(cargo.arg("--features"))
        }));
        command(&profile_directory().join("examples").join(name))
    }

    /// The command that runs the released commit's sandbox, which is built from the git history.
    pub(crate) fn released_sandbox() -> Command {
        static BUILD: OnceLock<Build> = OnceLock::new();
        let script = || build(std::process::Command::new("bash").args([".ci/released", "sandbox"]));
        command(succeeded(BUILD.get_or_init(script)).trim_end().as_ref())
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

/// This binary is in `<target>/<profile>/deps`.
fn profile_directory() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// What a build printed, or its errors. A failure is kept, so that each test does not repeat it.
type Build = Result<String, String>;

fn succeeded(build: &Build) -> &str {
    build.as_ref().unwrap_or_else(|errors| panic!("the example did not build:\n{errors}"))
}

/// Runs a build, with this binary's features as its last argument.
fn build(command: &mut std::process::Command) -> Build {
    let features: Vec<_> = FEATURES.iter().filter(|(_, on)| *on).map(|(name, _)| *name).collect();
    command.arg(features.join(",")).env("CARGO_TARGET_DIR", profile_directory().parent().unwrap());
    // Some build scripts would see the variables that cargo sets for a test as a change.
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_")) {
        command.env_remove(name);
    }
    // Some test runners start a process for each test.
    let lock = File::create(profile_directory().join("examples.lock")).unwrap();
    lock.lock().unwrap();
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[test]
fn examples_are_built_with_every_feature_of_the_tests() {
    let manifest = include_str!("../../../Cargo.toml").lines();
    let table = manifest
        .skip_while(|line| *line != "[features]")
        .take_while(|line| *line != "[dependencies]");
    for (name, _) in table.filter_map(|line| line.split_once(" = [")) {
        assert!(FEATURES.iter().any(|(known, _)| *known == name), "{name} is not in FEATURES");
    }
}
