//! One step of a handler: its closure, its look-up, and the ways in which they fail.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Deserialize, Serialize};
use tower_idempotency::Steps;

use super::{
    history::{Call, Finding, Inputs, StepEvent, Value},
    program::{Kind, Step},
};
use crate::simulation::{
    handler::work,
    history::{Event, Request},
    node::{Node, pass},
    plan::{Breach, MS, QUIET_PERIOD, ms},
    transaction::Connection,
    world::Parcel,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Failure {
    /// Nothing was sent.
    Refused,
    /// A read has found that the request cannot be served.
    NotFound,
    Other,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Output {
    /// With its padding.
    Value(Value, String),
    #[serde(skip)]
    Unstorable,
}

impl Output {
    pub(super) fn padded(node: &Node, value: Value) -> Self {
        Self::Value(value, " ".repeat(node.plan.bulk.value))
    }
}

/// One step in one attempt.
#[derive(Clone, Copy)]
pub(in super::super) struct Visit<'a> {
    pub(in super::super) node: &'a Node,
    pub(in super::super) request: Request,
    pub(in super::super) step: Step,
    pub(in super::super) inputs: Inputs,
}

impl Visit<'_> {
    pub(in super::super) async fn run(
        self,
        steps: &Steps,
        name: &'static str,
        kind: Kind,
    ) -> Result<(), Failure> {
        self.log(StepEvent::Reached { node: self.node.index });
        let output = match kind {
            Kind::Read => steps.read(name, async move || self.ask(None).await).await,
            Kind::Repeatable => {
                steps.repeatable(name, async move |key| self.ask(Some(key)).await).await
            }
            Kind::Transaction => {
                steps
                    .transaction(name, async move |tx: &mut Connection| self.insert(tx).await)
                    .await
            }
            Kind::Once { has_look_up } => {
                let trusts_refusals = self.node.pick([true, true, false]);
                let once = steps.once(name, async move |key| self.call(key).await).no_effect_if(
                    move |&failure| {
                        let is_unsent = trusts_refusals && failure == Failure::Refused;
                        if is_unsent {
                            self.log(StepEvent::Unsent);
                        }
                        is_unsent || self.breaches(Breach::EveryErrorMeansNoEffect)
                    },
                );
                match has_look_up {
                    true => {
                        once.or_find(ms(QUIET_PERIOD), async move |key| self.look_up(key).await)
                            .await
                    }
                    false => once.await,
                }
            }
        };
        let output = output.inspect_err(|_| self.log(StepEvent::Failed))?;
        let Output::Value(value, _) = output else { unreachable!("such a step does not return") };
        self.log(StepEvent::Gave(value));
        Ok(())
    }

    /// A call that is safe to make again: a read, or one with a key.
    async fn ask(self, key: Option<&str>) -> Result<Output, Failure> {
        let label = if key.is_some() { "steps run: repeatable" } else { "steps run: read" };
        let value = self.begin(key, label);
        work(self.node).await;
        if self.node.strikes(20) {
            Err(Failure::Other)
        } else {
            Ok(Output::padded(self.node, value))
        }
    }

    async fn insert(self, connection: &mut Connection) -> Result<Output, Failure> {
        let value = self.begin(None, "steps run: transaction");
        connection.rows.push(Event::Step(self.request, self.step, StepEvent::Applied));
        work(self.node).await;
        if self.node.strikes(20) { Err(Failure::Other) } else { Ok(self.output(value)) }
    }

    async fn call(self, key: &str) -> Result<Output, Failure> {
        let Self { node, request, step, .. } = self;
        let value = self.begin(Some(key), "steps run: once");
        work(node).await;
        if node.strikes(15) {
            return Err(node.pick([Failure::Refused, Failure::Refused, Failure::Other]));
        }
        let delay = match node.strikes(35) {
            false => node.pick([0, 0, 2 * MS]),
            true if self.breaches(Breach::ChargeOutlastsQuietPeriod) => {
                node.below([4 * QUIET_PERIOD * MS])
            }
            true => node.pick([2 * MS, QUIET_PERIOD * MS / 2, QUIET_PERIOD * MS - 1]),
        };
        let arrival = node.now() + delay;
        node.world()
            .send(arrival, Parcel::Call(Call { request, step, reference: key.into(), value }));
        node.risk_mishap();
        if node.strikes(if delay > 2 * MS { 70 } else { 10 }) {
            node.saw("once: failed after sending");
            return Err(Failure::Other);
        }
        node.sleep_until(arrival).await;
        node.observe(|_| ()).await;
        Ok(self.output(value))
    }

    /// Says what the provider has now, and leaves the quiet period to the engine.
    async fn look_up(self, key: &str) -> Result<Option<Output>, Failure> {
        let node = self.node;
        if node.strikes(20) {
            node.saw("look-up: failed");
            let is_hidden = self.breaches(Breach::FailedLookUpMeansAbsent);
            return if is_hidden { Ok(None) } else { Err(Failure::Other) };
        }
        let found = find(node, key).await;
        match found {
            Some(_) => node.saw("look-up: found"),
            None => node.log(Event::Found(self.request.key, self.step, Finding::AbsentAtLookUp)),
        }
        // The answer grows stale on its way.
        if node.strikes(40) {
            pass(node.below([10, 80])).await;
        }
        Ok(found.map(|value| Output::padded(node, value)))
    }

    fn begin(self, key: Option<&str>, label: &'static str) -> Value {
        let key = key.map(|key| BuildHasherDefault::<DefaultHasher>::new().hash_one(key));
        let value = self.node.world().serial();
        self.node.saw(label);
        self.log(StepEvent::Began { key, inputs: self.inputs, value });
        value
    }

    fn output(self, value: Value) -> Output {
        if self.node.plan.payments.is_some() || !self.node.strikes(3) {
            return Output::padded(self.node, value);
        }
        self.log(StepEvent::Unstorable);
        Output::Unstorable
    }

    fn breaches(self, breach: Breach) -> bool {
        self.node.plan.breach == Some(breach)
    }

    pub(super) fn log(self, event: StepEvent) {
        self.node.log(Event::Step(self.request, self.step, event));
    }
}

/// The value of the call that the provider has taken under `reference`.
pub(super) async fn find(node: &Node, reference: &str) -> Option<Value> {
    node.observe(|world| Some(world.calls.iter().rfind(|call| call.reference == reference)?.value))
        .await
}
