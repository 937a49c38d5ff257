//! A handler that charges through the provider, and ends in every way that a handler can.
//!
//! It is honest: it says that it had no effect only if it sent no charge. In a transaction it writes
//! rows in place of the charge, however it is going to end.

use std::{future::pending, panic::resume_unwind};

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use tower_idempotency::{Attempt, Effect};

use super::{
    downstream,
    history::{Event, Receipt, Request},
    node::{Node, pass},
    plan::{Breach, MS, QUIET_PERIOD},
    steps,
    transaction::Connection,
    world::{Charge, Parcel},
};

/// A final response has a receipt as its body.
pub(super) type Ending = Result<Response<Full<Bytes>>, Broken>;

#[derive(Debug)]
pub(super) struct Broken;

#[derive(Clone, Copy)]
enum Script {
    Succeed,
    Decline,
    Refuse,
    FailCleanly,
    Fail,
    Error,
    RefuseAfterNote,
    PassOn,
    Panic,
    Overrun,
}

pub(super) async fn handle(node: &Node, attempt: &Attempt, request: Request) -> Ending {
    use Script::*;

    if let Some(program) = &node.plan.program {
        return steps::handle(node, program, attempt, request).await;
    }
    let mut transaction = attempt.shared_transaction::<Connection>().ok();
    node.log(Event::Started(request, transaction.as_ref().map(|it| it.number)));
    node.log_as_owner(Event::Entered);
    if attempt.number() > 1 {
        node.saw("handler: ran after an attempt with no effect");
    }
    // Most attempts go wrong, because the first that succeeds ends a key's story.
    let script = match node.strikes(75) {
        false => Succeed,
        true if node.strikes(15) => node.pick([Decline, RefuseAfterNote, Panic, Overrun]),
        true => node.pick([Refuse, Refuse, FailCleanly, FailCleanly, Fail, Fail, Error, PassOn]),
    };
    let (label, charges) = match script {
        Succeed => ("handler: succeeds", true),
        Decline => ("handler: declines", false),
        Refuse => ("handler: refuses", false),
        FailCleanly => ("handler: fails with no effect", false),
        Fail if node.pick([true, false]) => ("handler: 500 after the effect", true),
        Fail => ("handler: 500 before the effect", false),
        Error => ("handler: errors", node.pick([true, false])),
        RefuseAfterNote => ("handler: refuses after a note", node.pick([true, false])),
        PassOn => ("handler: passes on another layer's answer", true),
        Panic => ("handler: panics", node.pick([true, false])),
        Overrun => ("handler: overruns", node.pick([true, false])),
    };
    node.saw(label);
    let disown = |effect, status| {
        attempt.mark(effect);
        node.log(Event::Disowned(request));
        node.log_as_owner(Event::Concluded);
        respond(status, None)
    };
    let issue = |status| {
        let receipt = Receipt(node.world().serial());
        node.log(Event::Issued(request, receipt));
        node.log_as_owner(Event::Concluded);
        respond(status, Some(receipt))
    };

    work(node).await;
    let kind = node.plan.kind_of(request.key);
    let reference = match node.plan.finds_by_note {
        true => format!("{kind} {}", request.id),
        false => attempt.derived_key(kind),
    };
    let needs_note = (charges && node.plan.finds_by_note) || matches!(script, RefuseAfterNote);
    if let Some(transaction) = &mut transaction {
        transaction.rows.push(Event::Wrote(request));
    } else if needs_note {
        if attempt.save_note(&reference).await.is_err() {
            node.saw("handler: could not save its note");
            return disown(Effect::None, 503);
        }
        node.saw("handler: saved a note");
    }
    if charges && transaction.is_none() {
        let delay = match node.plan.breach {
            Some(Breach::ChargeOutlastsQuietPeriod) => node.below([4 * QUIET_PERIOD * MS]),
            _ => node.pick([0, 2 * MS, QUIET_PERIOD * MS / 2, QUIET_PERIOD * MS - 1]),
        };
        node.world().send(node.now() + delay, Parcel::Charge(Charge { request, reference }));
    }
    work(node).await;

    match script {
        Succeed => issue(201),
        // A job has no status, so any value that it returns would commit its rows.
        Decline if node.plan.job == Some(request.key) && transaction.is_some() => Err(Broken),
        Decline => {
            node.log(Event::Declined(request));
            issue(402)
        }
        Refuse => disown(Effect::Refused, 400),
        FailCleanly => disown(Effect::None, 503),
        Fail => respond(500, None),
        Error => Err(Broken),
        RefuseAfterNote => respond(400, None),
        PassOn => Ok(downstream::refusal(node).await),
        // Unlike `panic!`, this prints nothing.
        Panic => resume_unwind(Box::new(())),
        Overrun => pending().await,
    }
}

pub(super) fn respond(status: u16, receipt: Option<Receipt>) -> Ending {
    let body = receipt.map(Receipt::text).unwrap_or_default();
    Ok(Response::builder().status(status).body(body.into()).unwrap())
}

/// Takes no time, a little, or enough for the lease to need renewing.
pub(super) async fn work(node: &Node) {
    node.risk_mishap();
    pass(if node.strikes(25) { node.below([80]) } else { node.pick([0, 1, 4]) }).await;
}
