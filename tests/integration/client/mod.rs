//! The retrying client layer.

mod end_to_end;
mod keys;
#[cfg(feature = "reqwest-0-13")]
mod reqwest;
mod retries;
mod unfinished;

use std::{
    future::{Ready, ready},
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response};
use tokio::time::Instant;
use tower::{Layer, Service, ServiceExt};
use tower_idempotency::client::{Error, Receipt, RetryLayer};

type Sent = (Instant, Request<String>);

/// Gives its answers in turn, and the last one from then on. An answer is a status with header
/// lines, such as `429 | retry-after: 1`; or `reset`, an error; or `closed`, a `poll_ready` error.
#[derive(Clone)]
struct Script {
    answers: Vec<String>,
    seen: Arc<Mutex<Vec<Sent>>>,
}

impl Script {
    fn new(answers: &[&str]) -> Self {
        Self {
            answers: answers.iter().map(|&answer| answer.into()).collect(),
            seen: Arc::default(),
        }
    }

    async fn run(
        &self,
        layer: &RetryLayer,
        request: Request<String>,
    ) -> Result<Response<()>, Error> {
        layer.layer(self.clone()).oneshot(request).await
    }

    fn next(&self) -> &str {
        &self.answers[self.requests().len().min(self.answers.len() - 1)]
    }

    fn requests(&self) -> Vec<Request<String>> {
        self.seen.lock().unwrap().iter().map(|(_, request)| request.clone()).collect()
    }

    /// The times between attempts, on the paused clock.
    fn waits(&self) -> Vec<Duration> {
        self.seen.lock().unwrap().windows(2).map(|pair| pair[1].0 - pair[0].0).collect()
    }
}

impl Service<Request<String>> for Script {
    type Response = Response<()>;
    type Error = &'static str;
    type Future = Ready<Result<Response<()>, &'static str>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
        Poll::Ready(if self.next() == "closed" { Err("closed") } else { Ok(()) })
    }

    fn call(&mut self, request: Request<String>) -> Self::Future {
        let mut lines = self.next().split(" | ");
        self.seen.lock().unwrap().push((Instant::now(), request));
        let Ok(status) = lines.next().unwrap().parse::<u16>() else { return ready(Err("reset")) };
        let mut response = Response::builder().status(status);
        for (name, value) in lines.map(|line| line.split_once(": ").unwrap()) {
            response = response.header(name, value);
        }
        ready(Ok(response.body(()).unwrap()))
    }
}

/// A POST with one header line for each of `keys`.
fn charge(keys: &[&[u8]]) -> Request<String> {
    let request = Request::post("/v1/charges").header("x-tenant-id", "acme");
    let request = keys.iter().fold(request, |request, &key| request.header("idempotency-key", key));
    request.body("amount=100".to_owned()).unwrap()
}

fn receipt<B>(response: &Response<B>) -> &Receipt {
    response.extensions().get().unwrap()
}
