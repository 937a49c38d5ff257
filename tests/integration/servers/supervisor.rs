//! A scratch directory and the server in it, neither of which outlives the test process.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    os::unix::{
        fs::{MetadataExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

/// Obeys one order a line: a command to run in place of the last, nothing, or a signal that freezes
/// or thaws. Its input ends when the test process does, however that happens, and no destructor is
/// needed.
const SCRIPT: &str = r#"
trap '' PIPE
family() { kill -s "$1" "$pid"; for child in $(pgrep -P "$pid"); do kill -s "$1" "$child"; done; }
stop() {
    [ -z "$frozen" ] || family CONT
    [ -z "$pid" ] || { kill -s "$signal" "$pid"; wait "$pid"; }
    pid= frozen=
}
signal=$1 directory=$2 pid= frozen=
while read -r order; do
    case $order in STOP | CONT) family "$order"; frozen=1; echo; continue ;; esac
    stop
    : >log
    if [ -n "$order" ]; then eval "exec $order" </dev/null >>log 2>&1 & pid=$!; fi
    echo
done
stop
rm -rf "$directory"
"#;

/// What a server, a standby, a Sentinel and PgBouncer log once they listen.
const READY: [&str; 4] =
    ["ready to accept connections", "ready to accept read-only", "+monitor master", "process up"];

pub(super) struct Supervisor {
    shell: Mutex<Child>,
    directory: PathBuf,
    /// The user and group to run as, if not this process's.
    owner: Option<(u32, u32)>,
}

impl Supervisor {
    /// `signal` is what stops the server at once.
    pub(super) fn new(signal: &str, may_be_root: bool) -> Self {
        let directory = tempfile::Builder::new().prefix("idempotency-").tempdir().unwrap().keep();
        let is_root = directory.metadata().unwrap().uid() == 0;
        let owner = (is_root && !may_be_root).then(|| (nobody("-u"), nobody("-g")));
        if let Some((user, group)) = owner {
            chown(&directory, Some(user), Some(group)).unwrap();
        }
        let shell = command("sh".as_ref(), &directory, owner)
            .args(["-c", SCRIPT, "supervisor", signal])
            .arg(&directory)
            // Ctrl-C must not reach the shell, which has cleaning up to do.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { shell: Mutex::new(shell), directory, owner }
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    /// Runs a program to its end, as the server's user and in its directory.
    pub(super) fn run(&self, program: &Path, arguments: &[&str]) {
        let output = command(program, &self.directory, self.owner).args(arguments).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{program:?} failed: {output:?}");
    }

    /// Starts a server on a free port, and returns the port.
    pub(super) fn start(&self, command_line: impl Fn(u16) -> Vec<String>) -> u16 {
        let mut ports = (0..10).map(|_| free_port());
        ports.find(|&port| self.try_start(&command_line(port))).expect("every port was taken")
    }

    /// Stops the server if it runs, and starts it. False if its port is taken.
    pub(super) fn try_start(&self, command_line: &[String]) -> bool {
        let words = command_line.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
        self.order(&words.collect::<Vec<_>>().join(" "));
        // The log is read rather than the port tried, because a stranger may have the port.
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let log = fs::read_to_string(self.directory.join("log")).unwrap().to_lowercase();
            if log.contains("address already in use") {
                return false;
            } else if READY.iter().any(|line| log.contains(line)) {
                return true;
            }
            assert!(Instant::now() < deadline, "{command_line:?} did not start:\n{log}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub(super) fn kill(&self) {
        self.order("");
    }

    /// Stops the server and its children where they are, with their sockets open.
    pub(super) fn freeze(&self) {
        find_program("pgrep", Vec::new(), "procps");
        self.order("STOP");
    }

    pub(super) fn thaw(&self) {
        self.order("CONT");
    }

    fn order(&self, line: &str) {
        let mut shell = self.shell.lock().unwrap();
        writeln!(shell.stdin.as_mut().unwrap(), "{line}").unwrap();
        BufReader::new(shell.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if let Ok(shell) = self.shell.get_mut() {
            // Waiting closes the shell's input first.
            let _ = shell.wait();
        }
    }
}

fn command(program: &Path, directory: &Path, owner: Option<(u32, u32)>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory).env("LC_ALL", "C");
    if let Some((user, group)) = owner {
        command.uid(user).gid(group);
    }
    command
}

fn nobody(flag: &str) -> u32 {
    let output = Command::new("id").args([flag, "nobody"]).output().unwrap();
    str::from_utf8(&output.stdout).unwrap().trim().parse().expect("there is no user `nobody`")
}

/// Below the ephemeral range, so that no outgoing connection takes it during a restart.
pub(super) fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(10_000..32_000))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// Looks for a program on the `PATH` and then in `elsewhere`.
pub(super) fn find_program(name: &str, elsewhere: Vec<PathBuf>, package: &str) -> PathBuf {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .chain(elsewhere)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("this test needs `{name}`: run `apt-get install {package}`"))
}
