//! The bank's webhook, the client who cancels, and the operator who sees that every payment ends.

use std::sync::Arc;

use futures_util::future::join_all;
use tower_idempotency::{Code, Engine, Signalled, operator::State};

use super::{
    PaymentEvent, Terms,
    handler::{Status, WAIT},
};
use crate::simulation::{
    application::Layers,
    client::send,
    history::{Answer, Event},
    node::{Node, pass},
    plan::{CALM, Key, MS, QUIET_PERIOD, Time, name_of},
};

/// About how often a node may get a webhook or a cancel.
const MOMENT: Time = 40 * MS;

/// Sends webhooks and cancels, until the faults end.
pub(in super::super) async fn interfere(node: &Node, terms: &Terms, engine: &Engine) {
    let moments = (node.now().div_ceil(MOMENT)..CALM / MOMENT).map(|moment| async move {
        node.sleep_until(moment * MOMENT + node.below([MOMENT])).await;
        let key = node.below([node.plan.keys as u64]) as usize;
        if node.strikes(terms.cancels) {
            Box::pin(cancel(node, engine, key)).await;
        } else if node.strikes(25) {
            Box::pin(notify(node, terms, engine, key)).await;
        }
    });
    join_all(moments).await;
}

/// Delivers the bank's verdict or, also out of order, a notice that it has none yet.
async fn notify(node: &Node, terms: &Terms, engine: &Engine, key: Key) {
    let verdict = terms.verdicts[key].filter(|it| it.at <= node.now() && !it.is_lost);
    let status = match verdict {
        Some(verdict) if !node.strikes(15) => Status::Decided { is_paid: verdict.is_paid },
        _ => Status::Processing,
    };
    let signalled = engine.signal(name_of(key).0, WAIT, key, &status).await;
    if let (Ok(signalled), Status::Decided { .. }) = (signalled, status) {
        if node.world().signalled.contains(&key) {
            node.saw("signal: doubled");
        }
        node.world().signalled.push(key);
        let is_late = signalled == Signalled::TooLate;
        node.log(Event::Payment(key, PaymentEvent::Signalled { is_late }));
    }
}

/// Gives whether the cancel was answered.
async fn cancel(node: &Node, engine: &Engine, key: Key) -> bool {
    let (scope, name) = name_of(key);
    node.log(Event::Payment(key, PaymentEvent::CancelSent));
    let Ok(answer) = engine.cancel(scope, &name).await else { return false };
    node.log(Event::Payment(key, PaymentEvent::CancelAnswered(answer)));
    true
}

/// Ends once every key has a final answer, or is listed for a person.
pub(in super::super) async fn audit(node: &Arc<Node>, terms: &Terms, layers: &Layers) {
    for key in 0..node.plan.keys {
        if !Box::pin(see_to_its_end(node, terms, layers, key)).await {
            node.log(Event::Payment(key, PaymentEvent::ListedForAPerson));
            continue;
        }
        while !matches!(
            send_either(node, layers, key).await,
            Answer::Replayed(_) | Answer::Rejected(Code::Cancelled)
        ) {
            pass(QUIET_PERIOD).await;
        }
        cancel(node, layers.main.engine(), key).await;
    }
    node.log(Event::Settled);
}

/// Gives whether the operation has ended. Nothing that was acknowledged is sent again, and only a job's
/// queue comes back, so that nothing hides a wake-up that was lost.
async fn see_to_its_end(node: &Arc<Node>, terms: &Terms, layers: &Layers, key: Key) -> bool {
    let (engine, (scope, name)) = (layers.main.engine(), &name_of(key));
    let (operator, verdict) = (engine.operator(), terms.verdicts[key]);
    let (mut needs_cancel, mut may_resume) = (terms.is_endless(verdict), true);
    loop {
        pass(QUIET_PERIOD).await;
        let is_due = verdict.is_some_and(|it| !it.is_lost && it.at <= node.now());
        if is_due && !node.world().signalled.contains(&key) {
            notify(node, terms, engine, key).await;
        }
        let Ok(record) = operator.record(scope, name).await else { continue };
        let is_abandoned = record.as_ref().is_some_and(|record| record.is_abandoned());
        match record.map(|record| record.state()) {
            Some(State::Committed | State::Cancelled) => return true,
            Some(State::Unconfirmed) => return false,
            None | Some(State::Failed) => {
                node.log(Event::Payment(key, PaymentEvent::Idle));
                send_either(node, layers, key).await;
            }
            _ if is_abandoned && !(may_resume && terms.has_few_tries) => return false,
            _ if is_abandoned => {
                node.saw("operator: resumed what was abandoned");
                may_resume = operator.resume(scope, name).await.is_err();
            }
            Some(State::Waiting) if needs_cancel => needs_cancel = !cancel(node, engine, key).await,
            // A queue that keeps failing hands its message to a person.
            _ if node.plan.job == Some(key) && terms.removes_undo() && node.now() > 10 * CALM => {
                return false;
            }
            _ if node.plan.job == Some(key) => _ = send_either(node, layers, key).await,
            _ => {}
        }
    }
}

/// Sends whichever content the key is bound to.
async fn send_either(node: &Arc<Node>, layers: &Layers, key: Key) -> Answer {
    match Box::pin(send(node, layers, key, 1)).await {
        Answer::Rejected(Code::KeyReused) => Box::pin(send(node, layers, key, 2)).await,
        answer => answer,
    }
}
