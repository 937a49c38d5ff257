//! A resumable handler, which runs its release's steps and ends in every way that a handler can.

use std::{
    future::pending,
    panic::{AssertUnwindSafe, resume_unwind},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join, try_join},
};
use tokio::time::timeout;
use tower_idempotency::{Attempt, Effect, Steps};

use super::{
    effects::{Failure, Visit},
    history::Inputs,
    program::{Change, Fork, NEW_NAME, Program, Release, STEP_NAMES, Step},
};
use crate::simulation::{
    handler::{Broken, Ending, respond, work},
    history::{Event, Receipt, Request},
    node::{Node, pass},
    plan::ms,
};

type Named = [(Step, &'static str)];

struct Handler<'a> {
    node: &'a Node,
    program: &'a Program,
    steps: Steps,
    request: Request,
}

pub(in super::super) async fn handle(
    node: &Node,
    program: &Program,
    attempt: &Attempt,
    request: Request,
) -> Ending {
    node.log(Event::Started(request, None));
    let handler = Handler { node, program, steps: attempt.steps(), request };
    // The engine takes a panic in its own steps for the handler's, and would hide it.
    AssertUnwindSafe(handler.run().boxed()).catch_unwind().await.unwrap_or_else(|panic| {
        if !panic.is::<()>() {
            node.log(Event::Panicked);
        }
        resume_unwind(panic)
    })
}

impl Handler<'_> {
    async fn run(&self) -> Ending {
        let node = self.node;
        let release = self.program.release(node.index, node.now());
        self.declare(&release);
        let result = match self.program.fork {
            _ if node.strikes(8) => Err(Failure::Other),
            Some(fork) => self.forked(&release.steps, fork).await,
            None => self.in_turn(&release.steps, 0).await,
        };
        // Most attempts go wrong, because the first that succeeds ends a key's story.
        match result.is_ok() && !node.strikes(40) {
            true => self.issue(201),
            false => self.fail().await,
        }
    }

    fn declare(&self, release: &Release) {
        let (steps, Some(change)) = (&self.steps, release.change) else { return };
        self.node.saw(match (change, release.is_declared) {
            (Change::Append, _) => "deploy: appended",
            (Change::Rename(_), false) => "deploy: renamed, undeclared",
            (Change::Drop(_), false) => "deploy: dropped, undeclared",
            (Change::InsertBefore(_), false) => "deploy: inserted, undeclared",
            (Change::Rename(step), true) => {
                steps.renamed(STEP_NAMES[step], NEW_NAME);
                "deploy: renamed"
            }
            (Change::Drop(step), true) => {
                steps.dropped(STEP_NAMES[step]);
                "deploy: dropped"
            }
            (Change::InsertBefore(step), true) => {
                steps.inserted(release.steps[step].1);
                "deploy: inserted"
            }
        });
    }

    async fn forked(&self, steps: &Named, fork: Fork) -> Result<Inputs, Failure> {
        let inputs = self.in_turn(&steps[..fork.from], 0).await?;
        let first = self.in_turn(&steps[fork.from..fork.split], inputs);
        let second = async {
            pass(fork.lag).await;
            self.in_turn(&steps[fork.split..fork.to], inputs).await
        };
        self.node.saw(if fork.fails_fast { "handler: try_join" } else { "handler: join" });
        let (first, second) = match fork.fails_fast {
            true => try_join(first, second).await?,
            false => join(first, second).map(|(first, second)| Ok((first?, second?))).await?,
        };
        self.in_turn(&steps[fork.to..], first | second).await
    }

    fn in_turn<'a>(
        &'a self,
        steps: &'a Named,
        mut inputs: Inputs,
    ) -> BoxFuture<'a, Result<Inputs, Failure>> {
        let Self { node, program, request, .. } = *self;
        Box::pin(async move {
            for &(step, name) in steps {
                let run = Visit { node, request, step, inputs }.run(
                    &self.steps,
                    name,
                    program.kinds[step],
                );
                let result = match node.strikes(12) {
                    false => run.await,
                    true => timeout(ms(node.below([3, 8, 30])), run).await.unwrap_or_else(|_| {
                        node.saw("handler: dropped a step midway");
                        Err(Failure::Other)
                    }),
                };
                match result {
                    Ok(()) => inputs |= 1 << step,
                    Err(_) if program.optional == Some(step) => {
                        node.saw("handler: went on after a step failed")
                    }
                    Err(failure) => return Err(failure),
                }
                // Without this wait, one step's value and the next one's intent share a write.
                if node.strikes(15) {
                    work(node).await;
                }
            }
            Ok(inputs)
        })
    }

    /// None of these may free the key or drop the journal once a step has begun.
    async fn fail(&self) -> Ending {
        let node = self.node;
        match node.below([16]) {
            0..=4 => respond(500, None),
            5..=7 => Err(Broken),
            8..=10 => {
                node.saw("handler: refuses");
                respond(400, None)
            }
            11 | 12 => {
                node.saw("handler: fails with no effect");
                self.steps.attempt().mark(node.pick([Effect::None, Effect::Refused]));
                respond(503, None)
            }
            13 => {
                node.saw("handler: declines");
                self.issue(402)
            }
            // Unlike `panic!`, this prints nothing.
            14 => resume_unwind(Box::new(())),
            _ => pending().await,
        }
    }

    fn issue(&self, status: u16) -> Ending {
        let receipt = Receipt(self.node.world().serial());
        self.node.log(Event::Issued(self.request, receipt));
        respond(status, Some(receipt))
    }
}
