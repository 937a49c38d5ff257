//! What the default number of seeds must reach, or they prove less than they seem to.

use super::plan::Family;

pub(super) fn expected(family: Family) -> Vec<&'static str> {
    match family {
        Family::Leases => [EVERYWHERE, WITHOUT_PAYMENTS, WITHOUT_STEPS].concat(),
        Family::Transactions => {
            [EVERYWHERE, WITHOUT_PAYMENTS, WITHOUT_STEPS, COMMITS, TRANSACTIONAL_MODE].concat()
        }
        Family::Steps => [EVERYWHERE, WITHOUT_PAYMENTS, COMMITS, PARTS, STEPS].concat(),
        Family::Payments => [EVERYWHERE, COMMITS, PARTS, PAYMENTS].concat(),
    }
}

const EVERYWHERE: &[&str] = &[
    "jobs",
    "answer: fresh",
    "answer: replayed",
    "answer: the handler's failure",
    "IDEMPOTENCY_IN_FLIGHT",
    "IDEMPOTENCY_KEY_REUSED",
    "IDEMPOTENCY_LIMIT_REACHED",
    "IDEMPOTENCY_OVERLOADED",
    "IDEMPOTENCY_RECONCILE_REQUIRED",
    "IDEMPOTENCY_STORE_UNAVAILABLE",
    "client: hung up",
    "client: believed a refusal",
    "node: crashed",
    "node: paused",
    "store: slow",
    "store: cut off",
    "store: failed before applying",
    "store: failed after applying",
    "store: failed and arrived late",
    "store: arrived again later",
    "store: resent after applying",
    "store: a response's write failed",
    "store: not sent",
    "outage: no connection",
    "outage: a call vanished",
    "outage: a call was served afterwards",
    "nested: the same record",
];

const WITHOUT_PAYMENTS: &[&str] = &[
    "handler: declines",
    "handler: refuses",
    "handler: fails with no effect",
    "operator: resolved",
    "operator: found the record changed",
];

const WITHOUT_STEPS: &[&str] = &[
    "effects: charges",
    "nested: an inner key",
    "handler: passes on another layer's answer",
    "handler: 500 before the effect",
    "handler: 500 after the effect",
    "handler: turns a request away at once",
    "handler: 404 after the effect",
    "handler: 429 after the effect",
    "handler: 504 after the effect",
    "handler: marked no effect, and went on",
    "handler: ignores its mode",
    "handler: errors",
    "handler: saved a note",
    "handler: could not save its note",
    "handler: ran after an attempt with no effect",
    // The doubts that reconcilers were shown.
    "lease_lapsed",
    "handler_failed",
    "panicked",
    "timed_out",
    "work_had_begun",
    "reconciler: applied",
    "reconciler: not applied",
    "reconciler: not applied, within the quiet period",
    "reconciler: cannot tell",
    "reconciler: errs",
    "reconciler: hangs",
    "reconciler: panics",
    "sweeps settled what no retry came for",
    "operator: forgot",
];

const COMMITS: &[&str] = &[
    "transaction: lost its session",
    "commit: refused",
    "commit: lost on its way",
    "commit: its reply was lost",
    "commit: arrived late",
    "node: crashed in a transaction",
    "node: paused in a transaction",
];

const TRANSACTIONAL_MODE: &[&str] = &[
    "effects: rows",
    "answer: rolled back",
    "answer: the commit is in doubt",
    "transaction: found its key locked",
];

const PARTS: &[&str] = &[
    "parts: steps written",
    "parts: steps read",
    "parts: a request written",
    "parts: a request read",
    "parts: removed by an attempt",
    "parts: removed by recovery",
    "handler: runs steps as items",
];

const STEPS: &[&str] = &[
    "effects: once and transaction steps",
    "steps run: read",
    "steps run: repeatable",
    "steps run: once",
    "steps run: transaction",
    "once: failed with no effect",
    "once: failed after sending",
    "look-up: found",
    "look-up: absent",
    "look-up: failed",
    "step: its value cannot be stored",
    "step: stopped at one that it missed",
    "step: its transaction failed",
    "step: dropped while it committed",
    "step: kept an early answer from standing",
    "step: did not start after another had failed",
    "handler: answers early on a later attempt",
    "handler: passes on a step's error as a 4xx",
    "handler: declines, and states that this is the end",
    "handler: refuses after a read",
    "handler: falls back to another step",
    "handler: races two steps to their ends",
    "handler: races two reads, and drops the loser",
    "handler: join",
    "handler: try_join",
    "handler: dropped a step midway",
    "handler: went on after a step failed",
    "deploy: appended",
    "deploy: renamed",
    "deploy: renamed, undeclared",
    "deploy: dropped",
    "deploy: dropped, undeclared",
    "deploy: inserted",
    "deploy: inserted, undeclared",
    "attempts by a finisher",
    "keys left to finishers",
    "operator: resolved a step",
    "IDEMPOTENCY_INTERRUPTED",
];

const PAYMENTS: &[&str] = &[
    "answer: accepted",
    "IDEMPOTENCY_WAITING",
    "IDEMPOTENCY_CANCELLED",
    "IDEMPOTENCY_INTERRUPTED",
    "attempts by a finisher",
    "look-up: found",
    "look-up: absent",
    "wait: paid",
    "wait: declined",
    "wait: timed out or was closed",
    "wait: its look-up failed",
    "wait: its look-up found what no webhook told",
    "signal: in time",
    "signal: late",
    "signal: doubled",
    "cancel: cancelled",
    "cancel: undoing",
    "cancel: too late",
    "payment: decides to undo",
    "payment: undoes after a failure",
    "payment: listed for a person",
    "deploy: renamed an undo",
    "deploy: removed an undo",
    "operator: resumed what was abandoned",
];
