//! What must hold of every history with steps.

use super::{
    history::{Finding, Inputs, StepEvent, Value},
    program::{FALLBACK, Kind, Program, RACE, Step},
    refusals::Refusals,
};
use crate::simulation::{
    history::{Event, Receipt, Request},
    invariants::Invariant::{self, *},
    plan::{Key, NAMES},
};

const BLIND: Kind = Kind::Once { has_look_up: false };

pub(in super::super) struct Past {
    program: Program,
    operations: [Operation; NAMES.len()],
}

/// The past of one key.
#[derive(Default)]
struct Operation {
    /// Every call of a step's closure.
    runs: Vec<Run>,
    /// The once steps that a handler has come to, each with its node.
    reached: Vec<(Step, usize)>,
    /// The steps that each attempt's handler has come to, or has declared to be dropped.
    accounted: Vec<(Request, Step)>,
    /// The attempts in which a step has failed, and those that then stated no more than a 4xx.
    failed: Vec<Request>,
    passed_on: Vec<Request>,
    refusals: Refusals,
    /// The values that each attempt's handler has got.
    given: Vec<(Request, Step, Value)>,
    /// The values that a later step or a stored response has been built on.
    used: Vec<(Step, Value)>,
    issued: Vec<(Request, Receipt)>,
    has_response: bool,
    /// How many clients may still claim the key: those who have no answer, or were there at its response.
    clients: usize,
    /// Whether a client has claimed the key after its response had expired. All may then run again.
    is_reused: bool,
    /// Whether something has happened that the design leaves to an operator.
    may_need_operator: bool,
}

struct Run {
    request: Request,
    step: Step,
    kind: Kind,
    key: Option<u64>,
    inputs: Inputs,
    value: Value,
    is_applied: bool,
    /// Whether someone has said that it had no effect.
    is_cleared: bool,
    /// Whether a handler or an operator has learnt of its effect.
    is_known: bool,
}

impl Run {
    fn has_effect(&self) -> bool {
        self.is_applied || self.kind == Kind::Repeatable
    }

    /// A call that nobody has cleared may still be on its way.
    fn may_have_effect(&self) -> bool {
        self.has_effect() || matches!(self.kind, Kind::Once { .. }) && !self.is_cleared
    }
}

impl Past {
    pub(in super::super) fn new(program: Program) -> Self {
        Self { program, operations: Default::default() }
    }

    pub(in super::super) fn add(
        &mut self,
        event: Event,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        let key: Key = match event {
            Event::Sent(request)
            | Event::Answered(request, _)
            | Event::Refused(request)
            | Event::Started(request, _)
            | Event::Refusing(request, _)
            | Event::Declined(request)
            | Event::Step(request, ..)
            | Event::Issued(request, _) => request.key,
            Event::Claimed { key, .. }
            | Event::Stored(key, _)
            | Event::Found(key, ..)
            | Event::NeedsOperator(key)
            | Event::LeftByFinishers(key) => key,
            Event::Crashed(node) => {
                let was_there =
                    |&(step, at): &(Step, usize)| at == node && self.program.kinds[step] == BLIND;
                for operation in &mut self.operations {
                    operation.may_need_operator |= operation.reached.iter().any(was_there);
                }
                return;
            }
            Event::Releasing { owner } => {
                return self.operations.iter_mut().for_each(|it| it.refusals.release(owner));
            }
            _ => return,
        };
        if !self.operations[key].is_reused {
            self.operations[key].add(&self.program, event, require);
        }
    }
}

impl Operation {
    fn add(&mut self, program: &Program, event: Event, require: &mut impl FnMut(Invariant, bool)) {
        let has_effect =
            |request| self.runs.iter().any(|run| run.request == request && run.may_have_effect());
        self.refusals.add(program, event, has_effect, require);
        match event {
            Event::Declined(request) if self.failed.contains(&request) => {
                self.passed_on.push(request)
            }
            Event::Step(request, step, event) => {
                self.add_step(program, request, step, event, require)
            }
            Event::Started(request, _) => {
                require(
                    BegunStaysBound,
                    self.work().all(|run| run.request.amount == request.amount),
                );
            }
            Event::Sent(_) => self.clients += 1,
            Event::Answered(..) if !self.has_response => self.clients -= 1,
            // Only a client's claim finds no record. Anyone's may find one that a stale owner has put back.
            Event::Claimed { is_first, .. } => {
                self.is_reused = self.has_response && (is_first || self.clients > 0)
            }
            Event::Found(_, step, finding) => {
                self.may_need_operator |= finding != Finding::AbsentAtLookUp;
                for run in self.runs.iter_mut().filter(|run| run.step == step) {
                    match finding {
                        Finding::PresentToOperator => run.is_known |= run.is_applied,
                        _ => run.is_cleared = true,
                    }
                }
            }
            Event::Issued(request, receipt) => {
                self.issued.push((request, receipt));
                self.may_need_operator |=
                    self.reached.iter().any(|&(step, _)| self.value_for(request, step).is_none());
            }
            Event::Stored(_, Some(receipt)) if !self.has_response => {
                self.has_response = true;
                let Some(&(origin, _)) = self.issued.iter().find(|it| it.1 == receipt) else {
                    return;
                };
                let is_overlooked = |run: &Run| match program.kinds[run.step] {
                    Kind::Read | Kind::Repeatable => false,
                    Kind::Once { .. } => !run.is_known && !run.is_cleared,
                    Kind::Transaction => run.request == origin && run.is_applied && !run.is_known,
                };
                require(NoEffectIsOverlooked, !self.runs.iter().any(is_overlooked));
                let effects = || self.runs.iter().filter(|run| run.has_effect());
                let is_accounted = |run: &Run| self.accounted.contains(&(origin, run.step));
                require(NoStepIsSkipped, effects().all(is_accounted));
                require(
                    ErrorIsNoDecision,
                    !self.passed_on.contains(&origin) || effects().next().is_none(),
                );
                self.build_on(origin, Inputs::MAX, require);
            }
            Event::NeedsOperator(_) => {
                let is_in_doubt = |run: &Run| {
                    program.kinds[run.step] == BLIND && !run.is_known && !run.is_cleared
                };
                require(
                    OperatorOnlyByDesign,
                    self.may_need_operator || self.runs.iter().any(is_in_doubt),
                );
            }
            Event::LeftByFinishers(_) => {
                require(BegunIsFinished, self.has_response || self.work().next().is_none())
            }
            _ => {}
        }
    }

    fn add_step(
        &mut self,
        program: &Program,
        request: Request,
        step: Step,
        event: StepEvent,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        let kind = program.kinds[step];
        let runs = || self.runs.iter().filter(|run| run.step == step);
        match event {
            StepEvent::Reached { node } => {
                self.accounted.push((request, step));
                if matches!(kind, Kind::Once { .. }) {
                    self.reached.push((step, node));
                }
            }
            // A handler that has dropped a step no longer needs to hear of its effect.
            StepEvent::Dropped => {
                self.accounted.push((request, step));
                let runs = self.runs.iter_mut().filter(|run| run.step == step);
                runs.for_each(|run| run.is_known |= run.is_applied);
            }
            StepEvent::Failed => self.failed.push(request),
            StepEvent::Won => self.given.push((request, RACE, step as Value)),
            StepEvent::Began { key, inputs, value } => {
                require(
                    NoBlindStep,
                    !matches!(kind, Kind::Once { .. }) || runs().all(|run| run.is_cleared),
                );
                let fits = |run: &Run| (run.step == step) == (run.key == key);
                let is_exempt = key.is_none() || program.is_renamed_silently(step);
                require(StepKeepsItsKey, is_exempt || self.runs.iter().all(fits));
                // What a transaction has built on counts only if it commits, and a read builds nothing.
                if !matches!(kind, Kind::Transaction | Kind::Read) {
                    self.build_on(request, inputs, require);
                }
                let (is_applied, is_cleared, is_known) = Default::default();
                self.runs.push(Run {
                    request,
                    step,
                    kind,
                    key,
                    inputs,
                    value,
                    is_applied,
                    is_cleared,
                    is_known,
                });
            }
            StepEvent::Applied => {
                require(StepAppliedOnce, !runs().any(|run| run.is_applied));
                require(NoEffectIsOverlooked, !self.has_response);
                let run = self.run(request, step);
                (run.is_applied, run.is_cleared) = (true, false);
                let inputs = run.inputs;
                let has_effect =
                    |step| self.runs.iter().any(|it| it.step == step && it.has_effect());
                let has_both = has_effect(FALLBACK) && program.optional.is_some_and(has_effect);
                require(OneProvider, !has_both);
                self.build_on(request, inputs, require);
            }
            StepEvent::Unsent => self.run(request, step).is_cleared = true,
            StepEvent::Unstorable => self.may_need_operator |= kind != Kind::Transaction,
            StepEvent::Gave(value) => {
                let source =
                    self.runs.iter_mut().find(|run| (run.step, run.value) == (step, value));
                let is_real = |run: &Run| match kind {
                    Kind::Read => run.request.amount == request.amount,
                    _ => run.has_effect(),
                };
                require(ValueIsReal, source.as_deref().is_some_and(is_real));
                source.into_iter().for_each(|run| run.is_known = true);
                self.given.push((request, step, value));
            }
        }
    }

    /// Notes that something lasting has been built on the values that `request` got for `inputs`.
    fn build_on(
        &mut self,
        request: Request,
        inputs: Inputs,
        require: &mut impl FnMut(Invariant, bool),
    ) {
        for &(_, step, value) in
            self.given.iter().filter(|it| it.0 == request && inputs >> it.1 & 1 == 1)
        {
            match self.used.iter().find(|used| used.0 == step) {
                Some(used) if step == RACE => require(SameWinner, used.1 == value),
                Some(used) => require(UsedValueStays, used.1 == value),
                None => self.used.push((step, value)),
            }
        }
    }

    /// The runs that a later attempt is sure to know of. A read leaves no trace, and nor may a transaction
    /// that a crash has rolled back.
    fn work(&self) -> impl Iterator<Item = &Run> {
        let is_traceless = |run: &Run| run.kind == Kind::Transaction && !run.is_applied;
        self.runs.iter().filter(move |run| run.kind != Kind::Read && !is_traceless(run))
    }

    fn value_for(&self, request: Request, step: Step) -> Option<Value> {
        self.given.iter().find(|it| (it.0, it.1) == (request, step)).map(|it| it.2)
    }

    fn run(&mut self, request: Request, step: Step) -> &mut Run {
        let mut runs = self.runs.iter_mut();
        runs.find(|run| (run.request, run.step) == (request, step)).expect("it has begun")
    }
}
