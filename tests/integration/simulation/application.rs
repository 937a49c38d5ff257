//! What a node does with its life: serves clients until the faults end, then sees that keys settle.

use std::sync::Arc;

use futures_util::future::{join, join_all};
use tokio::time::timeout;
use tower_idempotency::{Code, IdempotencyLayer, Scope, reconciler_fn};

use super::{
    client::{TENANT, send},
    history::{Answer, Event},
    link::Link,
    node::{Halt, Node, pass},
    parts, payments,
    plan::{
        Breach, CALM, Key, LEASE, MS, NAMES, Nesting, QUIET_PERIOD, RECONCILER_TIMEOUT,
        RUN_TIMEOUT, STORE_TIMEOUT, Settler, Time, ms,
    },
    settlers::{operate, reconcile},
    steps,
};

/// Clients of all nodes come at about the same moments, so that they race.
const BEAT: Time = 62 * MS;

const SWEEP_INTERVAL: u64 = 80;

/// Two layers with the same settings, each with an engine and a connection of its own.
pub(super) struct Layers {
    pub(super) main: IdempotencyLayer<Link>,
    pub(super) second: IdempotencyLayer<Link>,
}

pub(super) async fn serve(node: Arc<Node>) {
    let main = layer(&node);
    let second = if node.plan.nesting.is_some() { layer(&node) } else { main.clone() };
    let layers = Layers { main, second };
    if node.plan.settler == Settler::Sweeps && (node.index == 0 || node.pick([true, false])) {
        tokio::spawn(layers.main.engine().sweep(ms(SWEEP_INTERVAL)));
    }

    let mut visits = Vec::new();
    for beat in node.now().div_ceil(BEAT)..CALM / BEAT {
        for _ in 0..node.pick([0, 0, 0, 0, 1, 1, 2]) {
            visits.push(visit(&node, &layers, beat * BEAT + node.below([1, 4 * MS, BEAT])));
        }
    }
    // In one task, because tokio would wake the tasks that wait on one key in a random order.
    let others = async {
        if let Some(terms) = &node.plan.payments {
            payments::interfere(&node, terms, layers.main.engine()).await;
        }
    };
    join(join_all(visits), others).await;
    node.sleep_until(node.plan.recovery()).await;
    // Either may be the outer one, whose handler starts operations on the other.
    for layer in [&layers.main, &layers.second, &layers.main] {
        layer.drain().await;
    }

    let drained = node.observe(|world| {
        world.drained += 1;
        world.drained
    });
    if drained.await == node.plan.nodes {
        audit(&node, &layers).await;
        parts::audit(&node).await;
        node.halt(Halt::Done);
    }
}

fn layer(node: &Arc<Node>) -> IdempotencyLayer<Link> {
    let plan = node.plan;
    let mut layer = IdempotencyLayer::new(Link::new(node.clone()), Scope::header(TENANT))
        .lease(ms(LEASE))
        .store_timeout(ms(STORE_TIMEOUT))
        .run_timeout(ms(RUN_TIMEOUT))
        .failure_limit(if plan.has_low_limits { 1 } else { 5 }, ms(70))
        .retention(plan.retention.map(ms));
    if plan.waits {
        layer = layer.wait(ms(70));
    }
    if plan.has_low_limits {
        layer = layer.budget(2, ms(150)).max_operations(2);
    }
    if plan.settler != Settler::Operator {
        let node = node.clone();
        let reconciler = reconciler_fn(move |record| async move { reconcile(&node, record).await });
        let reconciler =
            if plan.refund.is_some() && plan.breach != Some(Breach::ReconcilerIsUnbound) {
                reconciler.endpoint("POST /charges").job("charge")
            } else {
                reconciler.everything()
            };
        layer = layer
            .reconciler("charges", ms(QUIET_PERIOD), reconciler)
            .reconciler_timeout(ms(RECONCILER_TIMEOUT));
    }
    if let Some(terms) = plan.payments {
        return payments::configure(node, terms, layer);
    }
    match plan.program {
        Some(program) => steps::make_resumable(node, program, layer),
        None if plan.is_resumable() => layer.resumable(),
        None => layer,
    }
}

/// A client, who may not wait for the answer, or an operator.
async fn visit(node: &Arc<Node>, layers: &Layers, at: Time) {
    node.sleep_until(at).await;
    let key = node.below([node.plan.keys as u64]) as usize;
    let operators = if node.plan.settler == Settler::Operator { 35 } else { 10 };
    if node.plan.payments.is_none() && node.strikes(operators) {
        return Box::pin(operate(node, layers.main.engine(), key)).await;
    }
    if node.plan.believes_refusals && node.observe(|world| world.refused.contains(&key)).await {
        return node.saw("client: believed a refusal");
    }
    let sending = Box::pin(send(node, layers, key, node.pick([1, 1, 1, 1, 1, 2])));
    if !node.strikes(15) {
        sending.await;
    } else if timeout(ms(node.below([3, 30])), sending).await.is_err() {
        node.saw("client: hung up");
    }
}

/// Ends once every key has a final response. If that never comes, the run ends unsettled.
async fn audit(node: &Arc<Node>, layers: &Layers) {
    let last_arrival = node.observe(|world| world.last_arrival()).await;
    node.sleep_until(last_arrival).await;
    let plan = node.plan;
    if let Some(terms) = &plan.payments {
        return Box::pin(payments::audit(node, terms, layers)).await;
    }
    if let Some(program) = &plan.program {
        Box::pin(steps::leave_to_finishers(node, program, layers.main.engine())).await;
    } else {
        for owner in node.observe(|world| world.database.holders()).await {
            node.log(Event::LeftUnsettled(owner));
        }
    }
    let unsettled = async || node.observe(|world| world.database.unsettled_keys()).await;
    // No retry needs to come under the same outer key.
    let needs_operator = |&key: &Key| {
        plan.is_refund(key)
            || plan.program.is_some()
            || plan.settler == Settler::Operator
            || (plan.settler == Settler::Retries && key >= NAMES.len())
    };
    let call_operator = async || {
        for key in unsettled().await.into_iter().filter(needs_operator) {
            Box::pin(operate(node, layers.main.engine(), key)).await;
        }
        pass(QUIET_PERIOD).await;
    };

    if plan.settler == Settler::Sweeps && !unsettled().await.iter().all(needs_operator) {
        while !unsettled().await.iter().all(needs_operator) {
            pass(SWEEP_INTERVAL).await;
        }
        node.saw("sweeps settled what no retry came for");
    }
    for key in 0..plan.keys {
        let mut amount = 1;
        loop {
            match Box::pin(send(node, layers, key, amount)).await {
                Answer::Fresh(_) | Answer::Replayed(_) => break,
                Answer::Rejected(Code::KeyReused) => amount = 3 - amount,
                _ => {}
            }
            call_operator().await;
        }
    }
    // An outer layer can replay a response whose inner record is still unknown.
    while plan.nesting == Some(Nesting::OwnKey)
        && let Some(&key) = unsettled().await.first()
    {
        Box::pin(operate(node, layers.main.engine(), key)).await;
        pass(QUIET_PERIOD).await;
    }
    if unsettled().await.is_empty() {
        node.log(Event::Settled);
    }
}
