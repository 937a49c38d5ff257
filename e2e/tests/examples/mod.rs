//! The examples that users copy, each as a running process.

mod checkout;
mod client;
mod console;
mod decisions;
mod grpc;
mod postgres;
mod queue;
mod quickstart;
mod reconcile;
mod streaming;
mod webhook;

use std::process::Stdio;

use axum::body::Body;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout},
    time::timeout,
};

use crate::{
    example::Example,
    support::{Answer, Client, Edit, PATIENCE},
};

/// An example that was started without arguments, and whose curl lines are being followed.
struct Tour {
    lines: Lines<BufReader<ChildStdout>>,
    _server: Child,
}

impl Tour {
    fn of(name: &str) -> Self {
        let mut server = Example::command(name).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(server.stdout.take().unwrap()).lines(), _server: server }
    }

    async fn next_line(&mut self) -> Curl {
        loop {
            let line = timeout(PATIENCE, self.lines.next_line()).await.unwrap().unwrap();
            let line = line.expect("the example ended").replace("curl -iN ", "curl -i ");
            if let Some(rest) = line.strip_prefix("curl -i http://") {
                return Curl(rest.to_owned());
            }
        }
    }

    async fn step(&mut self) -> Answer {
        self.next_line().await.send().await
    }
}

/// What follows `curl -i http://`. It is sent without curl, which the tests do not require.
struct Curl(String);

impl Curl {
    async fn send(&self) -> Answer {
        Answer::read(self.open().await).await.unwrap()
    }

    /// The response, as soon as its head has come. Whoever reads it decides when to hang up.
    async fn open(&self) -> Response<Incoming> {
        let (url, options) = self.0.split_once(' ').unwrap();
        let (address, path) = url.split_at(url.find('/').unwrap());
        let mut request = Request::get(path).body(Body::empty()).unwrap();
        for option in options.split_terminator('\'').collect::<Vec<_>>().chunks(2) {
            request = match (option[0].trim(), option[1].split_once(": ")) {
                ("-H", Some((name, value))) => request.and(name, value),
                ("-d", _) => request.by("POST").carrying(option[1].to_owned()),
                ("--max-time", _) => request,
                _ => panic!("an unexpected curl option: {option:?}"),
            };
        }
        Client::http1(address.parse().unwrap()).open(request).await.unwrap()
    }
}

async fn stop_cleanly(server: Example) {
    server.signal("TERM");
    assert_eq!(server.exited().await.code(), Some(0));
}

/// One that is not bound would free the keys of any route that someone adds to their copy.
#[test]
fn every_reconciler_in_the_examples_is_bound_to_its_endpoints() {
    let mut paths = vec![std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples")];
    let mut reconcilers = 0;
    while let Some(path) = paths.pop() {
        if path.is_dir() && !path.ends_with("target") {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") {
            let code = std::fs::read_to_string(&path).unwrap();
            if code.contains("Resolution::NotApplied") {
                reconcilers += 1;
                let bindings = [".endpoint(", ".job(", "fn answers_for("];
                assert!(bindings.iter().any(|it| code.contains(it)), "{}", path.display());
            }
        }
    }
    assert!(reconcilers > 0);
}
