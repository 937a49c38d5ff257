//! Runs the example servers as real processes.

use std::{
    collections::BTreeMap,
    env,
    fs::File,
    net::SocketAddr,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    sync::Mutex,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use crate::support::{Client, PATIENCE};

/// A running example server, killed when it is dropped.
pub(crate) struct Example {
    child: Child,
    pub(crate) address: SocketAddr,
}

impl Example {
    /// The command that runs an example. It is built first, as a filtered test run would not.
    pub(crate) fn command(name: &str) -> Command {
        // A failure is kept, so that each test does not repeat the build.
        static BUILDS: Mutex<BTreeMap<String, Result<(), String>>> = Mutex::new(BTreeMap::new());
        let build =
            BUILDS.lock().unwrap().entry(name.into()).or_insert_with(|| build(name)).clone();
        build.unwrap_or_else(|errors| panic!("{name} did not build:\n{errors}"));
        let mut command = Command::new(profile_directory().join("examples").join(name));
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

/// This binary is in `<target>/<profile>/deps`.
fn profile_directory() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// Finds nothing to do after `cargo test --all-features`, which selects the same features.
fn build(example: &str) -> Result<(), String> {
    let profile = profile_directory();
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--workspace", "--all-features", "--example", example])
        .args(profile.ends_with("release").then_some("--release"))
        .env("CARGO_TARGET_DIR", profile.parent().unwrap());
    // Some build scripts would see the variables that cargo sets for a test as a change.
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_")) {
        cargo.env_remove(name);
    }
    // Some test runners start a process for each test.
    let lock = File::create(profile.join("examples.lock")).unwrap();
    lock.lock().unwrap();
    let output = cargo.output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
