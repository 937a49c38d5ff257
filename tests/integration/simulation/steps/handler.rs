//! A resumable handler, which runs its release's steps and ends in every way that a handler can.

use std::{
    future::pending,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::OnceLock,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join, select, try_join},
};
use tokio::time::timeout;
use tower_idempotency::{Attempt, Effect, Steps};

use super::{
    effects::{Failure, Visit},
    history::{Inputs, StepEvent},
    program::{
        Change, FALLBACK, Fork, Kind, NEW_NAME, Program, RACE, Release, STEP_NAMES, Step, Style,
    },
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
    release: &'a Release,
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
    let release = &program.release(node.index, node.now());
    let handler = Handler { node, program, release, steps: attempt.steps(), request };
    report_panics(node, handler.run().boxed()).await
}

/// The engine takes a panic in its own steps for the handler's, and would hide it.
pub(in super::super) async fn report_panics(node: &Node, handler: BoxFuture<'_, Ending>) -> Ending {
    AssertUnwindSafe(handler).catch_unwind().await.unwrap_or_else(|panic| {
        if !panic.is::<()>() {
            node.log(Event::Panicked);
        }
        resume_unwind(panic)
    })
}

impl Handler<'_> {
    async fn run(&self) -> Ending {
        let Self { node, release, .. } = *self;
        self.declare();
        // A check that is not a step, such as whether the seat is taken, need not pass again.
        if self.steps.attempt().number() > 1 && node.strikes(12) {
            node.saw("handler: answers early on a later attempt");
            return self.issue(node.pick([200, 402, 409]));
        }
        let result = match self.program.fork {
            _ if node.strikes(15) => Err(node.pick([Failure::NotFound, Failure::Other])),
            Some(fork) => self.forked(&release.steps, fork).await,
            None => self.in_turn(&release.steps, 0).await,
        };
        // Most attempts go wrong, because the first that succeeds ends a key's story.
        match result {
            Ok(_) if !node.strikes(40) => self.issue(201),
            Err(Failure::NotFound) => self.refuse(),
            Err(_) if node.strikes(15) => {
                node.saw("handler: passes on a step's error as a 4xx");
                self.decline(409)
            }
            _ => self.fail().await,
        }
    }

    fn declare(&self) {
        let release = self.release;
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
                self.node.log(Event::Step(self.request, step, StepEvent::Dropped));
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
        let inputs = match (fork.style, self.node.plan.bulk.items_at_once) {
            (Style::Join | Style::TryJoin, Some(at_once)) => {
                self.as_items(fork, at_once, inputs).await?
            }
            (Style::Join, None) => {
                self.node.saw("handler: join");
                let (first, second) = join(first, second).await;
                first? | second?
            }
            (Style::TryJoin, None) => {
                self.node.saw("handler: try_join");
                try_join(first, second).await.map(|(first, second)| first | second)?
            }
            (style, _) => self.race(&steps[fork.from..fork.to], style, inputs).await?,
        };
        self.in_turn(&steps[fork.to..], inputs).await
    }

    /// Runs each branch of `fork` as an item of a list.
    async fn as_items(
        &self,
        fork: Fork,
        at_once: usize,
        inputs: Inputs,
    ) -> Result<Inputs, Failure> {
        self.node.saw("handler: runs steps as items");
        let branch = |steps, (from, to): (usize, usize)| {
            let item = Handler { steps, ..*self };
            let run = async move {
                item.declare();
                item.in_turn(&item.release.steps[from..to], inputs).await
            };
            run.boxed()
        };
        let branches = [(fork.from, fork.split), (fork.split, fork.to)];
        let all = self.steps.each("branches", branches, at_once, branch).await?;
        Ok(all[0] | all[1])
    }

    async fn race(&self, rivals: &Named, style: Style, inputs: Inputs) -> Result<Inputs, Failure> {
        let winner = &OnceLock::new();
        let run = |(step, name)| {
            Box::pin(async move {
                let inputs = self.visit(step, name, inputs).await?;
                _ = winner.set(step);
                Ok::<_, Failure>(inputs)
            })
        };
        // Like `select!`, this polls them in any order.
        let [first, second] = self.node.pick([[0, 1], [1, 0]]).map(|index| run(rivals[index]));
        let inputs = if style == Style::Select {
            self.node.saw("handler: races two reads, and drops the loser");
            select(first, second).await.factor_first().0?
        } else {
            self.node.saw("handler: races two steps to their ends");
            let (first, second) = join(first, second).await;
            first? | second?
        };
        let winner = *winner.get().expect("one has ended");
        self.node.log(Event::Step(self.request, winner, StepEvent::Won));
        Ok(inputs | 1 << RACE)
    }

    fn in_turn<'a>(
        &'a self,
        steps: &'a Named,
        mut inputs: Inputs,
    ) -> BoxFuture<'a, Result<Inputs, Failure>> {
        let Self { node, program, .. } = *self;
        Box::pin(async move {
            for &(step, name) in steps {
                match self.visit(step, name, inputs).await {
                    Ok(_) if program.kinds[step] == Kind::Read && node.strikes(20) => {
                        node.saw("handler: refuses after a read");
                        return Err(Failure::NotFound);
                    }
                    Ok(more) => inputs = more,
                    Err(failure) if program.optional != Some(step) => return Err(failure),
                    Err(_) if program.has_fallback => {
                        node.saw("handler: falls back to another step");
                        inputs = self.visit(FALLBACK, STEP_NAMES[FALLBACK], inputs).await?;
                    }
                    Err(_) => node.saw("handler: went on after a step failed"),
                }
                // Without this wait, one step's value and the next one's intent share a write.
                if node.strikes(15) {
                    work(node).await;
                }
            }
            Ok(inputs)
        })
    }

    /// Runs one step, perhaps with little patience, and adds it to `inputs`.
    fn visit(
        &self,
        step: Step,
        name: &'static str,
        inputs: Inputs,
    ) -> BoxFuture<'_, Result<Inputs, Failure>> {
        let Self { node, program, request, .. } = *self;
        let (visit, kind) = (Visit { node, request, step, inputs }, program.kinds[step]);
        Box::pin(async move {
            let run = visit.run(&self.steps, name, kind);
            let result = match node.strikes(12) {
                false => run.await,
                true => timeout(ms(node.below([3, 8, 30])), run).await.unwrap_or_else(|_| {
                    node.saw("handler: dropped a step midway");
                    if kind != Kind::Read {
                        visit.log(StepEvent::Failed);
                    }
                    Err(Failure::Other)
                }),
            };
            result.map(|()| inputs | 1 << step)
        })
    }

    /// None of these may free the key or drop the journal once a step has begun.
    async fn fail(&self) -> Ending {
        let node = self.node;
        match node.below([17]) {
            0..=4 => respond(500, None),
            5..=7 => Err(Broken),
            8..=10 => self.refuse(),
            11 | 12 => {
                node.saw("handler: fails with no effect");
                self.steps.attempt().mark(node.pick([Effect::None, Effect::Refused]));
                respond(503, None)
            }
            13 => {
                node.saw("handler: declines");
                self.decline(402)
            }
            14 => {
                node.saw("handler: declines, and states that this is the end");
                let mut response = self.issue(402)?;
                response.extensions_mut().insert(Effect::Committed);
                Ok(response)
            }
            // Unlike `panic!`, this prints nothing.
            15 => resume_unwind(Box::new(())),
            _ => pending().await,
        }
    }

    fn refuse(&self) -> Ending {
        let node = self.node;
        node.saw("handler: refuses");
        if node.plan.job != Some(self.request.key) {
            let owner = node.world().owner(tokio::task::id()).expect("it has claimed");
            node.log(Event::Refusing(self.request, owner));
        }
        respond(node.pick([400, 404, 422, 429]), None)
    }

    fn decline(&self, status: u16) -> Ending {
        // To a job, any value is a success.
        if self.node.plan.job != Some(self.request.key) {
            self.node.log(Event::Declined(self.request));
        }
        self.issue(status)
    }

    fn issue(&self, status: u16) -> Ending {
        let receipt = Receipt(self.node.world().serial());
        self.node.log(Event::Issued(self.request, receipt));
        respond(status, Some(receipt))
    }
}
