//! The finisher and the operator, who end the operations that clients leave.

use std::sync::Arc;

use http_body_util::BodyExt;
use tower::{Layer, service_fn};
use tower_idempotency::{
    Attempt, Engine, IdempotencyLayer, KeepRequests, Record, Reply, Resolution,
    layer::{KeptBody, RequestBody},
    operator::{OperatorError, State, Step, StepState},
};

use super::{
    effects::{Output, find},
    history::{Finding, Value},
    program::{Kind, Program},
};
use crate::simulation::{
    handler::handle,
    history::{Event, Request},
    link::Link,
    node::{Node, pass},
    plan::{Breach, Key, QUIET_PERIOD, key_of, ms, name_of},
};

const FINISHER_INTERVAL: u64 = 40;

/// Makes `layer` resumable, and spawns this node's finisher if it has one.
pub(in super::super) fn make_resumable(
    node: &Arc<Node>,
    program: Program,
    layer: IdempotencyLayer<Link>,
) -> IdempotencyLayer<Link> {
    let layer = declare_routes(layer).resumable();
    if !program.has_finishers {
        return layer;
    }
    let layer = layer.keep_requests(KeepRequests::new());
    spawn_finisher(node, &layer);
    layer
}

pub(in super::super) fn declare_routes(layer: IdempotencyLayer<Link>) -> IdempotencyLayer<Link> {
    let endpoints = ["POST /charges", "POST /refunds", "JOB charge", "JOB refund"];
    endpoints.into_iter().fold(layer, IdempotencyLayer::takes_steps)
}

/// The first node always gets one, and the others may.
pub(in super::super) fn spawn_finisher(node: &Arc<Node>, layer: &IdempotencyLayer<Link>) {
    if node.index == 0 || node.pick([true, false]) {
        let node = node.clone();
        let handler = service_fn(move |message: http::Request<RequestBody<KeptBody>>| {
            let node = node.clone();
            async move {
                let attempt: Attempt =
                    message.extensions().get().cloned().expect("a keyed request");
                let body = message.into_body().collect().await.expect("a kept body").to_bytes();
                let body: serde_json::Value =
                    serde_json::from_slice(&body).expect("a client's body");
                let amount = body["amount"].as_f64().expect("an amount") as u32;
                let (id, key) = (node.world().serial(), key_of(attempt.scope(), attempt.key()));
                node.saw("attempts by a finisher");
                handle(&node, &attempt, Request { id, key, amount }).await
            }
        });
        tokio::spawn(layer.finisher(layer.layer(handler), ms(FINISHER_INTERVAL)));
    }
}

/// Sends nothing, until the finishers have ended every request that has begun.
pub(in super::super) async fn leave_to_finishers(node: &Node, program: &Program, engine: &Engine) {
    if !program.has_finishers {
        return;
    }
    loop {
        let mut keys = node.observe(|world| world.database.unsettled_keys()).await;
        // A record that is put back may be that of an operation which has ended, so finishers leave it.
        keys.retain(|key| {
            node.plan.job != Some(*key) && !node.world().database.put_back.contains(key)
        });
        if keys.is_empty() {
            let requests = (0..node.plan.keys).filter(|&key| node.plan.job != Some(key));
            return requests.for_each(|key| node.log(Event::LeftByFinishers(key)));
        }
        for key in keys {
            operate(node, program, engine, key).await;
        }
        pass(QUIET_PERIOD).await;
    }
}

/// Settles one step that blocks `key`, by what the provider had when the operator looked.
pub(in super::super) async fn operate(node: &Node, program: &Program, engine: &Engine, key: Key) {
    let (operator, (scope, name)) = (engine.operator(), &name_of(key));
    let Ok(Some(record)) = operator.record(scope, name).await else { return };
    if record.state() == State::Interrupted
        && node.plan.breach == Some(Breach::OperatorForgetsSteps)
    {
        return drop(operator.forget(scope, name, record.version()).await);
    }
    if record.state() != State::Unconfirmed {
        return;
    }
    if node.world().drained == node.plan.nodes {
        node.log(Event::NeedsOperator(key));
    }
    let open: Vec<_> = open_steps(program, &record).collect();
    let Some(&step) = open.first() else { return };
    let found: Option<Value> = find(node, &record.step_key(step)).await;
    let step = step.name();
    let finding = match found {
        Some(_) => Finding::PresentToOperator,
        None if record.unknown_for() >= Some(ms(QUIET_PERIOD)) => Finding::AbsentToOperator,
        None => return,
    };
    node.log(Event::Found(key, program.step_named(step), finding));
    // The answer grows stale on its way.
    if node.strikes(40) {
        pass(node.below([10, 110])).await;
    }
    let version = record.version();
    let (label, result) = match found {
        None if open.len() == 1 && node.pick([true, false]) => (
            "operator: resolved",
            operator.resolve(scope, name, version, Resolution::NotApplied).await,
        ),
        _ => {
            let applied =
                |value| Resolution::Applied(Reply::value(&Output::padded(node, value)).unwrap());
            let resolution = found.map_or(Resolution::NotApplied, applied);
            (
                "operator: resolved a step",
                operator.resolve_step(scope, name, version, step, resolution).await,
            )
        }
    };
    match result {
        Ok(()) => node.saw(label),
        Err(OperatorError::Changed) => node.saw("operator: found the record changed"),
        Err(_) => {}
    }
}

/// The once steps that are in doubt, or have lost their values.
fn open_steps<'a>(program: &Program, record: &'a Record) -> impl Iterator<Item = &'a Step> {
    let steps = record.steps().iter();
    let open =
        steps.filter(|step| !matches!(step.state(), StepState::NotApplied | StepState::Finished));
    open.filter(|step| program.kinds[program.step_named(step.name())] != Kind::Repeatable)
}
