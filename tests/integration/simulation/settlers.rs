//! The reconciler and the operator. Both tell the truth, as it was when they looked.

use std::{future::pending, panic::resume_unwind};

use tower::BoxError;
use tower_idempotency::{
    Engine, Record, Reply, Resolution,
    operator::{OperatorError, State},
};

use super::{
    history::{Event, Receipt},
    node::{Node, pass},
    plan::{Breach, Key, QUIET_PERIOD, Reference, key_of, ms, name_of},
    steps,
};

/// Says what the provider has now, and leaves the quiet period to the engine.
pub(super) async fn reconcile(node: &Node, record: Record) -> Result<Resolution, BoxError> {
    node.log(Event::Asked(key_of(record.scope(), record.key())));
    if let Some(doubt) = record.doubt() {
        node.saw(doubt.as_str());
    }
    if node.strikes(20) {
        match node.below([7]) {
            0 | 1 => {
                node.saw("reconciler: errs");
                return Err("the provider is down".into());
            }
            2 | 3 => {
                node.saw("reconciler: cannot tell");
                return Ok(Resolution::StillUnknown);
            }
            4 | 5 => {
                node.saw("reconciler: hangs");
                pending().await
            }
            _ => {
                node.saw("reconciler: panics");
                resume_unwind(Box::new(()))
            }
        }
    }
    let resolution = look_up(node, &record, "charge").await;
    node.saw(match resolution {
        Resolution::Applied(_) => "reconciler: applied",
        _ if is_quiet(&record) => "reconciler: not applied",
        _ => "reconciler: not applied, within the quiet period",
    });
    Ok(resolution)
}

/// Looks at one key, and settles or frees it where that is safe.
pub(super) async fn operate(node: &Node, engine: &Engine, key: Key) {
    if let Some(program) = &node.plan.program {
        return steps::operate(node, program, engine, key).await;
    }
    let kind = node.plan.kind_of(key);
    let (operator, (scope, key)) = (engine.operator(), &name_of(key));
    let Ok(Some(record)) = operator.record(scope, key).await else { return };
    if record.state() != State::Unconfirmed {
        return;
    }
    let version = record.version();
    let (label, result) = match look_up(node, &record, kind).await {
        Resolution::NotApplied if !is_quiet(&record) => return,
        Resolution::NotApplied if node.strikes(40) => {
            ("operator: forgot", operator.forget(scope, key, version).await)
        }
        found => ("operator: resolved", operator.resolve(scope, key, version, found).await),
    };
    match result {
        Ok(()) => node.saw(label),
        Err(OperatorError::Changed) => node.saw("operator: found the record changed"),
        Err(_) => {}
    }
}

fn is_quiet(record: &Record) -> bool {
    record.unknown_for() >= Some(ms(QUIET_PERIOD))
}

/// Searches the provider's charges or its refunds.
async fn look_up(node: &Node, record: &Record, kind: &str) -> Resolution {
    let reference = match node.plan.reference {
        Reference::DerivedKey => Some(record.derived_key(kind)),
        Reference::Note => record.note().filter(|note| note.starts_with(kind)).map(str::to_owned),
        Reference::Key => Some(format!("{kind} {}", key_of(record.scope(), record.key()))),
    };
    let charged = node.observe(|world| {
        let mut charges = world.charges.iter();
        charges.rfind(|charge| Some(&charge.reference) == reference.as_ref()).map(|c| c.request)
    });
    let charged = charged.await.filter(|_| node.plan.breach != Some(Breach::ReconcilerLies));
    // The answer grows stale on its way.
    if node.strikes(40) {
        pass(node.below([10, 110])).await;
    }

    let Some(request) = charged else {
        node.log(Event::Cleared(key_of(record.scope(), record.key())));
        return Resolution::NotApplied;
    };
    let receipt = Receipt(node.world().serial());
    node.log(Event::Issued(request, receipt));
    Resolution::Applied(match record.method() {
        "JOB" => Reply::value(&receipt.text()).unwrap(),
        _ => Reply::http(http::Response::builder().status(201).body(receipt.text()).unwrap()),
    })
}
