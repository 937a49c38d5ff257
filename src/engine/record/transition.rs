//! The changes that a record can go through. Nothing but this and `resuming` assigns its phase.

use std::time::Duration;

use bytes::Bytes;

use super::{
    codec::statuses_of,
    data::{Data, Doubt, Phase, Retention},
    request::Request,
    resuming::NO_RECONCILER,
};
use crate::store::Version;

/// The terms on which an attempt claims a record.
pub(crate) struct Terms {
    pub(crate) owner: Version,
    pub(crate) lease: Duration,
    pub(crate) reconciler: Option<String>,
    pub(crate) retention: Retention,
    /// `None` unless the attempt is resumable.
    pub(crate) resumable: Option<Resumable>,
}

pub(crate) struct Resumable {
    pub(crate) kept_request: Option<Bytes>,
    pub(crate) is_by_finisher: bool,
}

/// How a claim ends, whether its owner says so, a reconciler or an operator.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    /// The effect happened, and this is the reply.
    Commit(Bytes),
    /// The attempt was turned away before any work.
    Refuse,
    /// The attempt is confirmed to have had no effect.
    Fail,
    Doubt(Doubt),
    /// A resumable attempt stopped after a step had begun.
    Interrupt,
    /// The handler never started, so the attempt does not count.
    Withdraw,
}

impl Data {
    /// A key that nobody has used. `now` is in milliseconds since the Unix epoch.
    pub(crate) fn unused(request: Request, now: u64) -> Self {
        Self {
            phase: Phase::Released,
            request,
            recorded_at: now,
            attempts: 0,
            failures: 0,
            reconciler: None,
            retention: None,
            note: None,
            resource_id: None,
            journal: None,
            settled_by: None,
            is_redacted: false,
            unknown_fields: Vec::new(),
        }
    }

    /// Starts the next attempt.
    pub(crate) fn claim(
        &mut self,
        Terms { owner, lease, reconciler, retention, resumable }: Terms,
    ) {
        self.phase = Phase::InFlight { owner, lease };
        self.attempts = self.attempts.saturating_add(1);
        (self.reconciler, self.retention, self.is_redacted) = (reconciler, Some(retention), false);
        // What a finished step has said is not said again.
        if !self.has_begun_steps() {
            (self.note, self.resource_id, self.journal) = (None, None, None);
        }
        if let Some(Resumable { kept_request, is_by_finisher }) = resumable {
            self.reconciler = Some(NO_RECONCILER.to_owned());
            let journal = self.journal.get_or_insert_default();
            journal.attempt = self.attempts;
            journal.kept_request = journal.kept_request.take().or(kept_request);
            if is_by_finisher {
                self.count_finisher_try();
            }
        }
    }

    /// Ends the latest attempt.
    pub(crate) fn apply(&mut self, change: Change) {
        let is_resuming = self.own_journal().is_some_and(|journal| journal.has_begun);
        match change {
            Change::Commit(reply) => (self.phase, self.journal) = (Phase::Committed(reply), None),
            Change::Doubt(doubt) => self.phase = Phase::Unconfirmed(doubt),
            Change::Interrupt => self.interrupt(),
            // Whoever says that nothing happened cannot speak for the steps.
            Change::Refuse | Change::Fail if is_resuming => self.interrupt(),
            Change::Refuse => self.phase = Phase::Released,
            Change::Fail => {
                self.failures = self.failures.saturating_add(1);
                (self.phase, self.resource_id) = (Phase::Failed, None);
            }
            Change::Withdraw => {
                self.attempts -= 1;
                self.phase = Phase::Released;
                if let Some(journal) = self.journal.as_mut().filter(|_| is_resuming) {
                    (self.phase, journal.attempt) = (Phase::Interrupted, self.attempts);
                }
            }
        }
        if !self.phase.is_unsettled() && !self.has_begun_steps() {
            self.journal = None;
        }
    }

    /// Drops what a settled record holds of the application's data. The key stays as spent as it was.
    pub(crate) fn redact(&mut self) {
        if let Phase::Committed(reply) = &mut self.phase {
            *reply = statuses_of(self.request.protocol, reply);
        }
        self.request.extras.iter_mut().for_each(|extras| extras.outline = None);
        // A release that knows nothing of steps leaves the journal in a record that it settles.
        (self.note, self.journal, self.is_redacted) = (None, None, true);
    }

    /// Whether the key may be used for other content. A key that has failed stays bound to its own.
    pub(crate) fn is_free(&self) -> bool {
        self.phase == Phase::Released && self.failures == 0
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Protocol, *};
    use crate::fingerprint::Fingerprint;

    const TERMS: Terms = Terms {
        owner: Version::from_bits(7),
        lease: Duration::from_secs(1),
        reconciler: None,
        retention: None,
        resumable: None,
    };

    /// A record whose attempt in flight follows `failures` failed ones.
    fn claimed(failures: u32) -> Data {
        let fingerprint = Fingerprint::from_bytes([1; 32]);
        let mut data =
            Data::unused(Request::precomputed(Protocol::Job, ("JOB", ""), fingerprint), 5);
        for _ in 0..failures {
            data.claim(TERMS);
            data.apply(Change::Fail);
        }
        data.claim(TERMS);
        (data.note, data.resource_id) = (Some("note".into()), Some("ch_1".into()));
        data
    }

    #[test]
    fn every_change_of_a_first_and_a_later_attempt_is_in_the_table() {
        let (reply, doubt) = (Bytes::from("reply"), Doubt::Panicked);
        let commit = || Change::Commit(reply.clone());
        #[rustfmt::skip]
        let table = [
            // earlier failures, change => phase, attempts, failures, is free, keeps its resource
            (0, commit(),             Phase::Committed(reply.clone()), 1, 0, false, true),
            (2, commit(),             Phase::Committed(reply.clone()), 3, 2, false, true),
            (0, Change::Refuse,       Phase::Released,                 1, 0, true,  true),
            (2, Change::Refuse,       Phase::Released,                 3, 2, false, true),
            (0, Change::Fail,         Phase::Failed,                   1, 1, false, false),
            (2, Change::Fail,         Phase::Failed,                   3, 3, false, false),
            (0, Change::Doubt(doubt), Phase::Unconfirmed(doubt),       1, 0, false, true),
            (2, Change::Doubt(doubt), Phase::Unconfirmed(doubt),       3, 2, false, true),
            (0, Change::Withdraw,     Phase::Released,                 0, 0, true,  true),
            (2, Change::Withdraw,     Phase::Released,                 2, 2, false, true),
        ];
        for (earlier, change, phase, attempts, failures, is_free, keeps_resource) in table {
            let mut data = claimed(earlier);
            data.apply(change.clone());
            assert_eq!(
                (
                    &data.phase,
                    data.attempts,
                    data.failures,
                    data.is_free(),
                    data.resource_id.is_some()
                ),
                (&phase, attempts, failures, is_free, keeps_resource),
                "{change:?} after {earlier} failures"
            );
        }
    }

    #[test]
    fn once_a_step_has_begun_no_change_but_a_commit_drops_the_journal() {
        let (reply, doubt) = (Bytes::from("reply"), Doubt::StepInDoubt);
        #[rustfmt::skip]
        let table = [
            // has begun, change => phase, failures, keeps its journal, can resume
            (false, Change::Commit(reply.clone()), Phase::Committed(reply.clone()), 0, false, false),
            (true,  Change::Commit(reply.clone()), Phase::Committed(reply.clone()), 0, false, false),
            (false, Change::Refuse,                Phase::Released,                 0, false, false),
            (true,  Change::Refuse,                Phase::Interrupted,              1, true,  true),
            (false, Change::Fail,                  Phase::Failed,                   1, false, false),
            (true,  Change::Fail,                  Phase::Interrupted,              1, true,  true),
            (false, Change::Doubt(doubt),          Phase::Unconfirmed(doubt),       0, true,  false),
            (true,  Change::Doubt(doubt),          Phase::Unconfirmed(doubt),       0, true,  false),
            (false, Change::Interrupt,             Phase::Interrupted,              1, true,  true),
            (true,  Change::Interrupt,             Phase::Interrupted,              1, true,  true),
            (false, Change::Withdraw,              Phase::Released,                 0, false, false),
            (true,  Change::Withdraw,              Phase::Interrupted,              0, true,  true),
        ];
        for (has_begun, change, phase, failures, keeps_journal, can_resume) in table {
            let mut data = claimed(0);
            data.claim(Terms {
                resumable: Some(Resumable { kept_request: None, is_by_finisher: false }),
                ..TERMS
            });
            data.journal.as_mut().unwrap().has_begun = has_begun;
            data.apply(change.clone());
            assert_eq!(
                (&data.phase, data.failures, data.journal.is_some(), data.can_resume()),
                (&phase, failures, keeps_journal, can_resume),
                "{change:?}, begun: {has_begun}"
            );
        }
    }

    #[test]
    fn a_claim_keeps_the_history_and_drops_what_was_the_last_attempts() {
        let mut data = claimed(1);
        data.apply(Change::Refuse);
        data.claim(Terms { reconciler: Some("charges".into()), ..TERMS });
        assert_eq!(data.phase, Phase::InFlight { owner: TERMS.owner, lease: TERMS.lease });
        assert_eq!((data.attempts, data.failures, data.recorded_at), (3, 1, 5));
        assert_eq!(
            (data.reconciler.as_deref(), data.note, data.resource_id),
            (Some("charges"), None, None)
        );
    }
}
