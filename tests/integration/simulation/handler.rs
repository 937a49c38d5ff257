//! A handler that charges through the provider, and ends in every way that a handler can.
//!
//! It is careless, but honest: it refuses after a charge and leaves old marks standing, yet its last
//! word is "no effect" only if it sent no charge. In a transaction it writes rows in place of the
//! charge, however it is going to end.

use std::{future::pending, panic::resume_unwind, sync::Arc};

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use tower_idempotency::{Attempt, Effect};

use super::{
    downstream,
    history::{Event, Receipt, Request},
    node::{Node, pass},
    payments,
    plan::{Breach, MS, QUIET_PERIOD, Reference},
    steps,
    transaction::Connection,
    world::{Charge, Parcel},
};

/// A final response has a receipt as its body.
pub(super) type Ending = Result<Response<Full<Bytes>>, Broken>;

#[derive(Debug)]
pub(super) struct Broken;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Script {
    Succeed,
    Decline,
    Refuse,
    /// Refuses at once, as a token check does, and states nothing.
    TurnAway,
    NotFound,
    ComeBack,
    TimeOut,
    FailCleanly,
    Fail,
    Error,
    RefuseAfterNote,
    PassOn,
    Panic,
    Overrun,
}

pub(super) async fn handle(node: &Arc<Node>, attempt: &Attempt, request: Request) -> Ending {
    use Script::*;

    if let Some(program) = &node.plan.program {
        return steps::handle(node, program, attempt, request).await;
    }
    if let Some(terms) = node.plan.payments {
        return payments::handle(node, terms, attempt, request).await;
    }
    let is_job = node.plan.job == Some(request.key);
    let mut transaction = match node.plan.ignores_mode {
        true => None,
        false => attempt.shared_transaction::<Connection>().ok(),
    };
    if node.plan.ignores_mode {
        node.saw("handler: ignores its mode");
    }
    node.log(Event::Started(request, transaction.as_ref().map(|it| it.number)));
    node.log_as_owner(Event::Entered);
    if attempt.number() > 1 {
        node.saw("handler: ran after an attempt with no effect");
    }
    // Most attempts go wrong, because the first that succeeds ends a key's story.
    let script = match node.strikes(75) {
        false => Succeed,
        true if node.strikes(15) => node.pick([Decline, RefuseAfterNote, Panic, Overrun]),
        // A job has no status.
        true if !is_job && node.strikes(25) => node.pick([TurnAway, NotFound, ComeBack, TimeOut]),
        true => node.pick([Refuse, Refuse, FailCleanly, FailCleanly, Fail, Fail, Error, PassOn]),
    };
    let (label, charges) = match script {
        Succeed => ("handler: succeeds", true),
        Decline => ("handler: declines", false),
        Refuse => ("handler: refuses", false),
        TurnAway => ("handler: turns a request away at once", false),
        NotFound => ("handler: 404 after the effect", true),
        ComeBack => ("handler: 429 after the effect", true),
        TimeOut => ("handler: 504 after the effect", true),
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
    let deny = |status| {
        node.log(Event::Disowned(request));
        node.log_as_owner(Event::Concluded);
        respond(status, None)
    };
    let disown = |effect, status| {
        attempt.mark(effect);
        deny(status)
    };
    let issue = |status| {
        let receipt = Receipt(node.world().serial());
        node.log(Event::Issued(request, receipt));
        node.log_as_owner(Event::Concluded);
        respond(status, Some(receipt))
    };

    if script == TurnAway {
        return deny(node.pick([401, 429]));
    }
    work(node).await;
    let kind = node.plan.kind_of(request.key);
    let reference = match node.plan.reference {
        Reference::DerivedKey => attempt.derived_key(kind),
        Reference::Note => format!("{kind} {}", request.id),
        Reference::Key => format!("{kind} {}", request.key),
    };
    let needs_note = charges && node.plan.reference == Reference::Note || script == RefuseAfterNote;
    if let Some(transaction) = &mut transaction {
        transaction.rows.push(Event::Wrote(request));
    } else if needs_note {
        if attempt.save_note(&reference).await.is_err() {
            node.saw("handler: could not save its note");
            return disown(Effect::None, 503);
        }
        node.saw("handler: saved a note");
    }
    let has_stale_mark = charges && node.strikes(20);
    if has_stale_mark {
        node.saw("handler: marked no effect, and went on");
        attempt.mark(node.pick([Effect::None, Effect::Refused]));
    }
    if charges && transaction.is_none() {
        let delay = match node.plan.breach {
            Some(Breach::ChargeOutlastsQuietPeriod) => node.below([4 * QUIET_PERIOD * MS]),
            _ => node.pick([0, 2 * MS, QUIET_PERIOD * MS / 2, QUIET_PERIOD * MS - 1]),
        };
        node.world().send(node.now() + delay, Parcel::Charge(Charge { request, reference }));
    }
    // A charge that is not awaited leaves no trace, unless a call was prepared or the ending shows it.
    let needs_wait = match script {
        Succeed | Panic | TimeOut => false,
        NotFound | ComeBack => has_stale_mark || node.plan.reference == Reference::Key,
        _ => has_stale_mark,
    };
    pass(needs_wait.into()).await;
    work(node).await;

    match script {
        Succeed => issue(201),
        // A job has no status, so any value that it returns would commit its rows.
        Decline if is_job && transaction.is_some() => Err(Broken),
        Decline => {
            node.log(Event::Declined(request));
            issue(402)
        }
        Refuse => disown(Effect::Refused, 400),
        TurnAway => unreachable!("it has answered"),
        // After a note it is unknown, and a transaction is rolled back. Otherwise it is final.
        NotFound if needs_note || transaction.is_some() => respond(404, None),
        NotFound => issue(404),
        ComeBack => respond(429, None),
        TimeOut => respond(504, None),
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
