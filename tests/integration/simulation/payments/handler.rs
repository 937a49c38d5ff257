//! A handler that reserves, charges, waits for the bank and ships. Only the shipment has no undo.

use std::{future::pending, panic::resume_unwind, sync::Arc};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tower_idempotency::{Attempt, IdempotencyLayer, KeepRequests, Reply, Steps};

use super::{
    PaymentEvent, Terms,
    terms::{CHARGE, Change, REFUND, RELEASE, RESERVE, SHIP},
};
use crate::simulation::{
    handler::{Broken, Ending, respond, work},
    history::{Event, Receipt, Request},
    link::Link,
    node::Node,
    plan::{Breach, CALM, ms},
    steps::{self, Failure, Step, Visit},
};

pub(super) const WAIT: &str = "confirm";

/// What the bank says of a payment.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Status {
    Processing,
    Decided { is_paid: bool },
}

#[derive(Clone)]
struct Handler {
    node: Arc<Node>,
    terms: Terms,
    request: Request,
}

pub(in super::super) fn configure(
    node: &Arc<Node>,
    terms: Terms,
    layer: IdempotencyLayer<Link>,
) -> IdempotencyLayer<Link> {
    let keep = KeepRequests::new();
    let keep = if terms.has_few_tries { keep.max_tries(4) } else { keep };
    let mut layer = steps::declare_routes(layer).resumable().keep_requests(keep);
    if let Some(limit) = terms.deadline {
        layer = layer.deadline(ms(limit));
    }
    steps::spawn_finisher(node, &layer);
    layer
}

pub(in super::super) async fn handle(
    node: &Arc<Node>,
    terms: Terms,
    attempt: &Attempt,
    request: Request,
) -> Ending {
    node.log(Event::Started(request, None));
    let (handler, steps) = (Handler { node: node.clone(), terms, request }, attempt.steps());
    let run = async {
        match handler.pay(&steps).await {
            Ok(()) => respond(201, Some(handler.issue())),
            Err(_) if node.strikes(20) => {
                node.saw("payment: undoes after a failure");
                handler.undo(&steps).await
            }
            Err(_) => match node.below([10]) {
                0..=4 => respond(500, None),
                5 | 6 => Err(Broken),
                7 => respond(422, None),
                // Unlike `panic!`, this prints nothing.
                8 => resume_unwind(Box::new(())),
                _ => pending().await,
            },
        }
    };
    steps::report_panics(node, run.boxed()).await
}

impl Handler {
    async fn pay(&self, steps: &Steps) -> Result<(), Failure> {
        let node = &self.node;
        let change = self.terms.change(node.index, node.now());
        let refund = match change {
            Some(Change::Rename { is_declared }) => {
                node.saw("deploy: renamed an undo");
                if is_declared || node.now() >= CALM {
                    steps.renamed("refund", "give back");
                }
                "give back"
            }
            _ => "refund",
        };

        self.between_steps().await?;
        if let Some(at_once) = node.plan.bulk.items_at_once {
            node.saw("handler: runs steps as items");
            let reserve = |steps, _| async move { self.reserve(&steps).await }.boxed();
            steps.each("stock", [(1_u8, ())], at_once, reserve).await?;
        } else {
            self.reserve(steps).await?;
        }
        self.between_steps().await?;
        self.step(steps, CHARGE, "charge").await?;
        match change {
            Some(Change::Remove) => node.saw("deploy: removed an undo"),
            _ => self.on_undo(steps, "charge", REFUND, refund),
        }
        self.between_steps().await?;
        if self.confirm(steps).await? != Some(true) {
            return self.undo(steps).await;
        }
        self.between_steps().await?;
        self.step(steps, SHIP, "ship").await?;
        self.between_steps().await
    }

    async fn reserve(&self, steps: &Steps) -> Result<(), Failure> {
        self.step(steps, RESERVE, "reserve").await?;
        self.on_undo(steps, "reserve", RELEASE, "release");
        Ok(())
    }

    /// Whether the bank has paid, or `None` at the deadline.
    async fn confirm(&self, steps: &Steps) -> Result<Option<bool>, Failure> {
        let (node, terms, key) = (&*self.node, self.terms, self.request.key);
        self.log(PaymentEvent::Waits);
        let mut wait =
            steps.wait(WAIT, key, ms(terms.wait_limit)).until(|it| *it != Status::Processing);
        if terms.has_interim && !self.is_job() {
            wait = wait.meanwhile(self.reply(202, String::new()));
        }
        let look_up = async move || {
            if node.strikes(25) {
                node.saw("wait: its look-up failed");
                let is_hidden = node.plan.breach == Some(Breach::FailedLookUpMeansAbsent);
                return if is_hidden { Ok(None) } else { Err(Failure::Other) };
            }
            let verdict = terms.verdicts[key].filter(|verdict| verdict.at <= node.now());
            if verdict.is_some_and(|verdict| verdict.is_lost) {
                node.saw("wait: its look-up found what no webhook told");
            }
            // The answer grows stale on its way.
            work(node).await;
            let status = verdict.map(|verdict| Status::Decided { is_paid: verdict.is_paid });
            Ok(status.or(node.pick([None, Some(Status::Processing)])))
        };
        let status = match terms.poll {
            Some(every) => wait.or_find(ms(every), look_up).await?,
            None => wait.await,
        };
        let is_paid = status.map(|status| match status {
            Status::Decided { is_paid } => is_paid,
            Status::Processing => unreachable!("this does not end the wait"),
        });
        self.log(PaymentEvent::WaitEnded(is_paid));
        Ok(is_paid)
    }

    async fn step(&self, steps: &Steps, step: Step, name: &'static str) -> Result<(), Failure> {
        let node = &*self.node;
        let visit = Visit { node, request: self.request, step, inputs: 0 };
        let run = visit.run(steps, name, self.terms.kind(step)).boxed();
        match node.strikes(8) {
            false => run.await,
            true => timeout(ms(node.below([3, 8, 30])), run).await.unwrap_or(Err(Failure::Other)),
        }
    }

    fn on_undo(&self, steps: &Steps, undone: &str, step: Step, name: &'static str) {
        let handler = self.clone();
        steps.on_undo(undone, move |steps| async move { handler.step(&steps, step, name).await });
    }

    async fn between_steps(&self) -> Result<(), Failure> {
        if self.node.strikes(15) {
            work(&self.node).await;
        }
        if self.node.strikes(4) { Err(Failure::Other) } else { Ok(()) }
    }

    async fn undo<T>(&self, steps: &Steps) -> T {
        let receipt = self.issue();
        self.log(PaymentEvent::DecidedToUndo(receipt));
        steps.undo(self.reply(402, receipt.text())).await
    }

    fn issue(&self) -> Receipt {
        let receipt = Receipt(self.node.world().serial());
        self.node.log(Event::Issued(self.request, receipt));
        receipt
    }

    fn reply(&self, status: u16, body: String) -> Reply {
        match self.is_job() {
            true => Reply::value(&body).unwrap(),
            false => Reply::http(http::Response::builder().status(status).body(body).unwrap()),
        }
    }

    fn is_job(&self) -> bool {
        self.node.plan.job == Some(self.request.key)
    }

    fn log(&self, event: PaymentEvent) {
        self.node.log(Event::Payment(self.request.key, event));
    }
}
