//! A consumer that pays each invoice once, from a queue that delivers at least once.
//!
//! It prints what it does with each delivery: acknowledge, redeliver or dead-letter.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    sync::atomic::{AtomicBool, AtomicU32, Ordering},
};

use serde::{Deserialize, Serialize};
use tower_idempotency::{
    Attempt, Effect, Engine, MemoryStore,
    job::{Disposition, Job},
};

#[derive(Deserialize)]
struct Invoice {
    payee: String,
    amount: u64,
}

#[derive(Deserialize, Serialize)]
struct Payout {
    number: u32,
}

async fn pay(attempt: Attempt, payload: &str) -> io::Result<Payout> {
    let invoice = serde_json::from_str(payload).inspect_err(|_| attempt.mark(Effect::Refused))?;
    transfer(invoice).await.inspect_err(|error| {
        // Only here is it certain that nothing was sent. Any other error leaves the effect unknown.
        if error.kind() == ErrorKind::ConnectionRefused {
            attempt.mark(Effect::None);
        }
    })
}

#[tokio::main]
async fn main() {
    // Consumers in several processes need a store that they share.
    let engine = Engine::new(MemoryStore::new());
    let mut queue = VecDeque::from([
        // The bank is down at first.
        ("invoice-1", r#"{"payee": "ada", "amount": 100}"#),
        // The second delivery follows a lost acknowledgement.
        ("invoice-2", r#"{"payee": "grace", "amount": 250}"#),
        ("invoice-2", r#"{"payee": "grace", "amount": 250}"#),
        // A producer reuses an id, and another sends nonsense.
        ("invoice-2", r#"{"payee": "grace", "amount": 999}"#),
        ("invoice-3", r#"{"payee": "edsger"}"#),
        // The bank pays and never answers. With a reconciler this would be redelivered and settled.
        ("invoice-4", r#"{"payee": "alan", "amount": 50000}"#),
        ("invoice-4", r#"{"payee": "alan", "amount": 50000}"#),
    ]);

    while let Some((id, payload)) = queue.pop_front() {
        let job = Job::json("acme", id, payload).name("pay-invoice");
        match engine.run(job, |attempt| pay(attempt, payload)).await {
            Ok(done) => {
                let origin = if done.is_replay() { "replayed" } else { "new" };
                println!("{id}: acknowledge: {origin} payout {}", done.value().number);
            }
            Err(error) => match error.disposition() {
                Disposition::Acknowledge => println!("{id}: acknowledge: {error}"),
                Disposition::DeadLetter => println!("{id}: dead-letter: {error}"),
                Disposition::Redeliver => {
                    println!("{id}: redeliver: {error}");
                    // A real broker takes this delay with the negative acknowledgement.
                    tokio::time::sleep(error.retry_after().unwrap_or_default()).await;
                    queue.push_back((id, payload));
                }
            },
        }
    }
    engine.drain().await;
}

/// Stands in for a bank, which refuses the first connection and is too slow over large amounts.
async fn transfer(Invoice { payee, amount }: Invoice) -> io::Result<Payout> {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    static NEXT: AtomicU32 = AtomicU32::new(1);
    if !IS_UP.swap(true, Ordering::Relaxed) {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    println!("  the bank pays {amount} to {payee}");
    if amount > 10_000 { Err(ErrorKind::TimedOut.into()) } else { Ok(Payout { number }) }
}
