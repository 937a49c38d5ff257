//! What a record holds, and the changes that it can go through. Nothing else assigns its phase.

use std::time::Duration;

use bytes::Bytes;

use super::{
    codec::{encode_history, statuses_of},
    end::Outcome,
    journal::{Journal, Kind, Progress, Step},
    parts::Parts,
    request::Request,
    undo::{Cancellation, Course},
};
use crate::store::Version;

/// How long a settled record is kept. `None` is for ever.
pub(crate) type Retention = Option<Duration>;

/// The part of a record that the store sees as opaque bytes.
#[derive(Clone, Debug)]
pub(crate) struct Data {
    pub(crate) phase: Phase,
    /// That of the first attempt, so that derived keys outlast a change of settings.
    pub(crate) request: Request,
    /// When the key was first claimed, in milliseconds since the Unix epoch. It decides nothing, so
    /// the claiming process's clock will do.
    pub(crate) recorded_at: u64,
    pub(crate) attempts: u32,
    /// How many attempts are confirmed to have failed with no effect.
    pub(crate) failures: u32,
    pub(crate) reconciler: Option<String>,
    /// That of the route that made the latest claim, for whoever settles the record in its place.
    pub(crate) retention: Option<Retention>,
    /// The note and the resource id are the latest attempt's.
    pub(crate) note: Option<String>,
    pub(crate) resource_id: Option<String>,
    /// Only an unfinished operation that was claimed as resumable has one.
    pub(crate) journal: Option<Box<Journal>>,
    /// The parts of a journal that has been dropped. They are removed once the store has this record.
    pub(crate) spent_parts: Parts,
    /// The names and times of a finished operation's last steps. They stay encoded, since no retry reads them.
    pub(crate) history: Option<Box<[u8]>>,
    /// The operator or the reconciler that last said what became of an attempt.
    pub(crate) settled_by: Option<Box<str>>,
    /// Whether an operator has dropped the reply.
    pub(crate) is_redacted: bool,
    /// Whether the reply is a refusal that does not bind the key, so that a corrected request may run.
    pub(crate) is_correctable: bool,
    /// Why the latest attempt or try left the operation unfinished. It holds no body and no value.
    pub(crate) stopped_because: Option<Box<str>>,
    /// Fields that a later release wrote, which every rewrite keeps.
    pub(crate) unknown_fields: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The lease runs from the entry's write time. The owner's id is the version of its claim.
    InFlight {
        owner: Version,
        lease: Duration,
    },
    /// Holds the encoded reply.
    Committed(Bytes),
    Unconfirmed(Doubt),
    /// A resumable attempt has stopped, and the next one goes on from the journal.
    Interrupted,
    /// The same, but at a wait, which is no failure.
    Waiting,
    /// Nothing of the operation stands, and nothing runs under its key.
    Cancelled,
    /// The latest attempt failed with no effect, at the entry's write time.
    Failed,
    /// The latest attempt was refused or never started. Without earlier failures the key is free,
    /// and the record is written as a tombstone.
    Released,
}

impl Phase {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::InFlight { .. } => "in_flight",
            Self::Committed(_) => "committed",
            Self::Unconfirmed(_) => "unconfirmed",
            Self::Interrupted => "interrupted",
            Self::Waiting => "waiting",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
            Self::Released => "free",
        }
    }

    /// Whether the operation has yet to be settled, so that its record must not expire.
    pub(crate) fn is_unsettled(&self) -> bool {
        matches!(
            self,
            Self::InFlight { .. } | Self::Unconfirmed(_) | Self::Interrupted | Self::Waiting
        )
    }
}

/// Why nobody knows whether an attempt had its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Doubt {
    /// The owner stopped renewing its lease: it crashed, froze or lost the store.
    LeaseLapsed,
    /// The handler returned an error, or a status that leaves the effect open.
    HandlerFailed,
    /// The handler panicked.
    Panicked,
    /// The handler was stopped at the run-time limit, or its status was that of a timeout.
    TimedOut,
    /// The response's body failed, or was dropped while it streamed.
    ResponseBroken,
    /// The handler saved a note or named a resource, and then gave a status that means no effect.
    WorkHadBegun,
    /// A later release of this crate recorded a cause that this one does not know.
    Other,
    /// A step may have had its effect, or has lost its value, and no attempt can get past it.
    StepInDoubt,
    /// The handler acted on an upload that was cut off, or that did not match its `Content-Digest`.
    BodyUnverified,
    /// The handler decided to undo, and an effect that no undo names had happened.
    PastReturn,
}

impl Doubt {
    /// The name in JSON and logs, such as `lease_lapsed`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::LeaseLapsed => "lease_lapsed",
            Self::HandlerFailed => "handler_failed",
            Self::Panicked => "panicked",
            Self::TimedOut => "timed_out",
            Self::ResponseBroken => "response_broken",
            Self::WorkHadBegun => "work_had_begun",
            Self::StepInDoubt => "step_in_doubt",
            Self::BodyUnverified => "body_unverified",
            Self::PastReturn => "past_return",
            Self::Other => "other",
        }
    }
}

/// The terms on which an attempt claims a record.
pub(crate) struct Terms {
    pub(crate) owner: Version,
    pub(crate) lease: Duration,
    pub(crate) reconciler: Option<String>,
    pub(crate) retention: Retention,
    /// `None` unless the attempt is known to take steps.
    pub(crate) resumable: Option<Resumable>,
}

pub(crate) struct Resumable {
    pub(crate) kept_request: Option<Bytes>,
    pub(crate) is_by_finisher: bool,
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
            spent_parts: Parts::default(),
            history: None,
            settled_by: None,
            is_redacted: false,
            is_correctable: false,
            stopped_because: None,
            unknown_fields: Vec::new(),
        }
    }

    /// Starts the next attempt.
    pub(crate) fn claim(
        &mut self,
        Terms { owner, lease, reconciler, retention, resumable }: Terms,
    ) {
        if !self.phase.is_unsettled() {
            self.spent_parts = Parts::default();
        }
        self.phase = Phase::InFlight { owner, lease };
        self.attempts = self.attempts.saturating_add(1);
        (self.reconciler, self.retention, self.is_redacted) = (reconciler, Some(retention), false);
        // What a finished step has said is not said again.
        if !self.has_begun_steps() {
            (self.note, self.resource_id) = (None, None);
            self.drop_journal();
        }
        if let Some(Resumable { kept_request, is_by_finisher }) = resumable {
            // A claim that has landed very late may point to a part that was taken for an orphan.
            let has_steps = self.journal.as_ref().is_some_and(|it| it.step_count() > 0);
            if !has_steps && kept_request.is_some() && !is_by_finisher {
                self.replace_parts(None);
            }
            let journal = self.journal.get_or_insert_default();
            if !journal.has_kept_request() {
                journal.kept_request = kept_request;
            }
            (journal.wakes_at, journal.interim) = (None, None);
            if is_by_finisher {
                self.count_finisher_try();
            }
        }
    }

    /// Ends the latest attempt, whether its owner says so, a reconciler or an operator. `reply` is
    /// stored only if the outcome is committed.
    pub(crate) fn end(&mut self, outcome: Outcome, reply: Bytes) {
        match outcome {
            Outcome::Committed(_) => self.phase = Phase::Committed(reply),
            Outcome::Correctable => {
                // A key that has failed stays bound to its content.
                (self.phase, self.is_correctable) = (Phase::Committed(reply), self.failures == 0);
            }
            Outcome::Unknown(doubt) => self.phase = Phase::Unconfirmed(doubt),
            Outcome::Interrupted => self.interrupt(),
            Outcome::Waiting => {
                self.phase = Phase::Waiting;
                self.start_counts_afresh();
                // A cancel may have come since the wait last looked.
                if self.course() == &Course::UndoAsked(None) {
                    self.wake();
                }
            }
            Outcome::Cancelled => self.phase = Phase::Cancelled,
            // Whoever says that nothing happened cannot speak for the steps.
            Outcome::NoEffect if self.has_begun_steps() => self.interrupt(),
            _ if self.has_effect_steps() => self.interrupt(),
            // A free key would forget the cancel, and a retry would run.
            Outcome::Refused if self.course().is_back() => self.phase = Phase::Cancelled,
            Outcome::Refused | Outcome::RolledBack(_) => self.phase = Phase::Released,
            Outcome::NoEffect => {
                self.failures = self.failures.saturating_add(1);
                (self.phase, self.resource_id) = (Phase::Failed, None);
            }
        }
        if let (Phase::Committed(_) | Phase::Cancelled, Some(journal)) =
            (&self.phase, &self.journal)
        {
            self.history = (journal.step_count() > 0).then(|| encode_history(journal));
        }
        if !self.phase.is_unsettled() {
            self.stopped_because = None;
            self.drop_journal();
        }
    }

    /// Cancels the operation, or asks for its undo. Gives the answer, and whether anything has changed.
    pub(crate) fn ask_to_cancel(&mut self) -> (Cancellation, bool) {
        match (&self.phase, self.journal.as_ref().map(|journal| &journal.course)) {
            (Phase::Cancelled, _) => (Cancellation::Cancelled, false),
            (Phase::Failed | Phase::Released, _) => {
                self.phase = Phase::Cancelled;
                (Cancellation::Cancelled, true)
            }
            (_, Some(Course::Forward)) => {
                self.set_course(Course::UndoAsked(None));
                self.start_counts_afresh();
                self.wake();
                (Cancellation::Undoing, true)
            }
            (_, Some(Course::UndoAsked(_) | Course::Undoing(_))) => (Cancellation::Undoing, false),
            (_, Some(Course::PastReturn) | None) => (Cancellation::TooLate, false),
        }
    }

    /// Takes back a claim whose handler never started, so that the attempt does not count.
    pub(crate) fn withdraw(&mut self) {
        self.attempts -= 1;
        if self.has_begun_steps() {
            self.phase = Phase::Interrupted;
        } else {
            self.phase = Phase::Released;
            self.drop_journal();
        }
    }

    /// Drops what a settled record holds of the application's data. The key stays as spent as it was.
    pub(crate) fn redact(&mut self) {
        if let Phase::Committed(reply) = &mut self.phase {
            *reply = statuses_of(self.request.protocol, reply);
        }
        self.request.extras.iter_mut().for_each(|extras| extras.outline = None);
        (self.note, self.history, self.is_redacted) = (None, None, true);
    }

    /// Drops what can make a record too large for its store. Gives `false` if there was nothing to drop.
    pub(crate) fn shed(&mut self) -> bool {
        if self.history.take().is_some() {
            return true;
        }
        let kept_request = self.journal.as_mut().and_then(|journal| journal.kept_request.take());
        let Phase::Committed(reply) = &mut self.phase else { return kept_request.is_some() };
        let whole = reply.len();
        *reply = statuses_of(self.request.protocol, reply);
        reply.len() < whole
    }

    /// Whether the key may be used for other content. A key that has failed stays bound to its own.
    pub(crate) fn is_free(&self) -> bool {
        self.phase == Phase::Released && self.failures == 0
    }
}

/// A record with a journal.
impl Data {
    /// Those that are in the record itself, as every unfinished one is.
    pub(crate) fn steps(&self) -> &[Step] {
        self.journal.as_ref().map_or(&[], |journal| &journal.steps)
    }

    pub(crate) fn drop_journal(&mut self) {
        if let Some(journal) = self.journal.take() {
            self.spent_parts.append(journal.parts);
        }
    }

    pub(crate) fn has_begun_steps(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.has_begun)
    }

    /// Whether the operation ends with a stored answer, also if its client never comes back.
    pub(crate) fn is_accepted(&self) -> bool {
        let journal = self.journal.as_ref();
        journal.is_some_and(|it| it.is_accepted && it.has_begun && it.has_kept_request())
    }

    pub(crate) fn accept(&mut self) {
        if let Some(journal) = &mut self.journal {
            (journal.is_accepted, journal.has_begun) = (true, true);
        }
    }

    pub(crate) fn course(&self) -> &Course {
        self.journal.as_ref().map_or(&Course::Forward, |journal| &journal.course)
    }

    pub(crate) fn set_course(&mut self, course: Course) {
        if let Some(journal) = &mut self.journal {
            (journal.course, journal.has_begun) = (course, true);
        }
    }

    /// Lets the next attempt start now.
    pub(crate) fn wake(&mut self) {
        self.journal.iter_mut().for_each(|journal| journal.wakes_at = None);
    }

    /// Whether any step but a read or a wait has been entered.
    pub(crate) fn has_effect_steps(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.first_effect_step().is_some())
    }

    /// The step that keeps another attempt from going on, if there is one.
    pub(crate) fn blocking_step(&self) -> Option<&Step> {
        self.steps().iter().find(|step| match self.phase {
            Phase::Unconfirmed(_) => step.needs_operator() || step.is_in_doubt(),
            _ => step.needs_operator(),
        })
    }

    /// Whether another attempt may go on from here, once the latest one has stopped.
    pub(crate) fn can_resume(&self) -> bool {
        matches!(self.phase, Phase::InFlight { .. } | Phase::Interrupted | Phase::Waiting)
            && self.journal.is_some()
            && self.blocking_step().is_none()
    }

    /// Takes note that the latest attempt stopped at `stopped_at`, in microseconds by the store's clock.
    ///
    /// Whoever rewrites a stopped record does this first, because a write resets the record's age.
    pub(crate) fn note_stop(&mut self, stopped_at: u64) {
        if matches!(self.phase, Phase::InFlight { .. }) && self.journal.is_some() {
            self.interrupt();
        }
        for step in self.journal.iter_mut().flat_map(|journal| &mut journal.steps) {
            if let Progress::Begun { stopped_at: at @ None } = &mut step.progress {
                *at = Some(stopped_at);
            }
        }
    }

    pub(crate) fn count_finisher_try(&mut self) {
        if let Some(journal) = &mut self.journal {
            journal.finisher_tries = journal.finisher_tries.saturating_add(1);
        }
    }

    /// Takes an operator's word on the step `name`: its value, or `None` if it did not happen.
    pub(crate) fn settle_step(&mut self, name: &str, value: Option<Bytes>, now: u64) {
        // A part never changes, so a copy in the record takes the place of a step there.
        if let Some(journal) = self.journal.as_mut().filter(|it| it.position(name).is_none()) {
            journal.steps.extend(journal.archive.step(name).cloned());
        }
        match value {
            Some(value) => self.finish_step(name, Some(value), now),
            None => self.set_progress(name, Progress::NotApplied),
        }
        self.wake();
        if self.phase == Phase::Unconfirmed(Doubt::StepInDoubt) && self.blocking_step().is_none() {
            self.phase = Phase::Interrupted;
        }
        self.start_counts_afresh();
    }

    /// Takes an operator's word that whatever is in doubt did not happen. Finished steps stand.
    pub(crate) fn clear_doubts(&mut self) {
        for step in self.journal.iter_mut().flat_map(|journal| &mut journal.steps) {
            if step.is_in_doubt() {
                step.progress = Progress::NotApplied;
            }
        }
        self.interrupt();
        self.start_counts_afresh();
    }

    pub(crate) fn start_counts_afresh(&mut self) {
        self.failures = 0;
        self.journal.iter_mut().for_each(|journal| journal.finisher_tries = 0);
    }

    pub(crate) fn interrupt(&mut self) {
        self.phase = Phase::Interrupted;
        self.failures = self.failures.saturating_add(1);
        // From here on the key is bound and the journal is kept, even if no step has begun yet.
        self.journal.get_or_insert_default().has_begun = true;
    }

    pub(crate) fn set_progress(&mut self, name: &str, progress: Progress) {
        if let Some(step) = self.step_mut(name) {
            step.progress = progress;
        }
    }

    /// Takes a look-up's word that the step `name` has not happened. Its key may be spent by that.
    pub(crate) fn note_absence(&mut self, name: &str, is_key_spent: bool) {
        if let Some(step) = self.step_mut(name) {
            step.progress = Progress::NotApplied;
            step.spent_keys = step.spent_keys.saturating_add(is_key_spent.into());
        }
    }

    /// Records that a step has had its effect, with its value unless that is lost. An operation that
    /// is getting somewhere starts its counts of failures and tries afresh.
    pub(crate) fn finish_step(&mut self, name: &str, value: Option<Bytes>, now: u64) {
        let archived = self.journal.as_ref().map_or(0, |it| it.archive.last_finished_at());
        let latest =
            self.steps().iter().filter_map(|step| step.finished_at).fold(archived, u64::max);
        let now = now.max(latest.saturating_add(1));
        let Some(step) = self.step_mut(name) else { return };
        step.progress = value.map_or(Progress::ValueLost, Progress::Finished);
        // A step that an operator gives another value keeps its place in the order.
        step.finished_at.get_or_insert(now);
        if step.kind != Kind::Read {
            self.start_counts_afresh();
        }
    }

    /// Whether no attempt has done or promised anything, so that nothing is lost if none follows.
    pub(crate) fn is_blank(&self) -> bool {
        let is_blank =
            self.journal.as_ref().is_some_and(|it| it.step_count() == 0 && !it.is_accepted);
        is_blank && self.note.is_none() && self.resource_id.is_none()
    }

    /// Ends a blank operation that only its client could resume, so that no operator has to see to it.
    pub(crate) fn end_blank(&mut self) {
        self.phase = if self.course().is_back() { Phase::Cancelled } else { Phase::Released };
        self.drop_journal();
    }

    /// Takes note that the store no longer has this record, which its owner is about to put back.
    ///
    /// Once an attempt has stopped, others may have finished its operation, and their response may have
    /// expired. The finisher would then repeat their steps, with nobody asking.
    pub(crate) fn note_vanishing(&mut self) {
        if self.phase == Phase::Interrupted && self.is_blank() && !self.course().is_back() {
            self.end_blank();
        } else if !matches!(self.phase, Phase::InFlight { .. }) {
            self.journal.iter_mut().for_each(|journal| journal.drop_kept_request());
        }
    }

    pub(crate) fn step(&self, name: &str) -> Option<&Step> {
        self.journal.as_ref()?.step(name)
    }

    fn step_mut(&mut self, name: &str) -> Option<&mut Step> {
        self.journal.as_mut()?.steps.iter_mut().find(|step| step.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fingerprint::Fingerprint;
    use crate::{model::request::Protocol, store::HandlerWrites};

    const TERMS: Terms = Terms {
        owner: Version::from_bits(7),
        lease: Duration::from_secs(1),
        reconciler: None,
        retention: None,
        resumable: None,
    };

    const COMMIT: Option<Outcome> = Some(Outcome::Committed(HandlerWrites::Keep));

    /// `None` withdraws the claim.
    fn end(data: &mut Data, outcome: Option<Outcome>, reply: &Bytes) {
        match outcome {
            Some(outcome) => data.end(outcome, reply.clone()),
            None => data.withdraw(),
        }
    }

    /// A record whose attempt in flight follows `failures` failed ones.
    fn claimed(failures: u32) -> Data {
        let fingerprint = Fingerprint::from_bytes([1; 32]);
        let mut data =
            Data::unused(Request::precomputed(Protocol::Job, ("JOB", ""), fingerprint), 5);
        for _ in 0..failures {
            data.claim(TERMS);
            data.end(Outcome::NoEffect, Bytes::new());
        }
        data.claim(TERMS);
        (data.note, data.resource_id) = (Some("note".into()), Some("ch_1".into()));
        data
    }

    #[test]
    fn every_change_of_a_first_and_a_later_attempt_is_in_the_table() {
        let (reply, doubt) = (Bytes::from("reply"), Doubt::Panicked);

        #[rustfmt::skip]
        let table = [
            // earlier failures, change => phase, attempts, failures, is free, keeps its resource
            (0, COMMIT,                        Phase::Committed(reply.clone()), 1, 0, false, true),
            (2, COMMIT,                        Phase::Committed(reply.clone()), 3, 2, false, true),
            (0, Some(Outcome::Refused),        Phase::Released,                 1, 0, true,  true),
            (2, Some(Outcome::Refused),        Phase::Released,                 3, 2, false, true),
            (0, Some(Outcome::NoEffect),       Phase::Failed,                   1, 1, false, false),
            (2, Some(Outcome::NoEffect),       Phase::Failed,                   3, 3, false, false),
            (0, Some(Outcome::Unknown(doubt)), Phase::Unconfirmed(doubt),       1, 0, false, true),
            (2, Some(Outcome::Unknown(doubt)), Phase::Unconfirmed(doubt),       3, 2, false, true),
            (0, None,                          Phase::Released,                 0, 0, true,  true),
            (2, None,                          Phase::Released,                 2, 2, false, true),
        ];
        for (earlier, change, phase, attempts, failures, is_free, keeps_resource) in table {
            let mut data = claimed(earlier);
            end(&mut data, change, &reply);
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
            (false, COMMIT,                        Phase::Committed(reply.clone()), 0, false, false),
            (true,  COMMIT,                        Phase::Committed(reply.clone()), 0, false, false),
            (false, Some(Outcome::Refused),        Phase::Released,                 0, false, false),
            (true,  Some(Outcome::Refused),        Phase::Interrupted,              1, true,  true),
            (false, Some(Outcome::NoEffect),       Phase::Failed,                   1, false, false),
            (true,  Some(Outcome::NoEffect),       Phase::Interrupted,              1, true,  true),
            (false, Some(Outcome::Unknown(doubt)), Phase::Unconfirmed(doubt),       0, true,  false),
            (true,  Some(Outcome::Unknown(doubt)), Phase::Unconfirmed(doubt),       0, true,  false),
            (false, Some(Outcome::Interrupted),    Phase::Interrupted,              1, true,  true),
            (true,  Some(Outcome::Interrupted),    Phase::Interrupted,              1, true,  true),
            (false, None,                          Phase::Released,                 0, false, false),
            (true,  None,                          Phase::Interrupted,              0, true,  true),
        ];
        for (has_begun, change, phase, failures, keeps_journal, can_resume) in table {
            let mut data = claimed(0);
            data.claim(Terms {
                resumable: Some(Resumable { kept_request: None, is_by_finisher: false }),
                ..TERMS
            });
            if has_begun {
                let journal = data.journal.as_mut().unwrap();
                let name = crate::model::journal::Name::new("", "a");
                crate::model::plan::enter(journal, &Default::default(), &name, Kind::Repeatable, 1);
            }
            end(&mut data, change, &reply);
            assert_eq!(
                (&data.phase, data.failures, data.journal.is_some(), data.can_resume()),
                (&phase, failures, keeps_journal, can_resume),
                "{change:?}, begun: {has_begun}"
            );
        }
    }

    #[test]
    fn a_refusal_does_not_free_a_key_that_is_being_cancelled() {
        let mut data = claimed(0);
        let resumable = Some(Resumable { kept_request: None, is_by_finisher: false });
        data.claim(Terms { resumable, ..TERMS });
        assert_eq!(data.ask_to_cancel().0, Cancellation::Undoing);
        data.end(Outcome::Refused, Bytes::new());
        assert_eq!(data.phase, Phase::Cancelled);
    }

    #[test]
    fn a_claim_keeps_the_history_and_drops_what_was_the_last_attempts() {
        let mut data = claimed(1);
        data.end(Outcome::Refused, Bytes::new());
        data.claim(Terms { reconciler: Some("charges".into()), ..TERMS });
        assert_eq!(data.phase, Phase::InFlight { owner: TERMS.owner, lease: TERMS.lease });
        assert_eq!((data.attempts, data.failures, data.recorded_at), (3, 1, 5));
        assert_eq!(
            (data.reconciler.as_deref(), data.note, data.resource_id),
            (Some("charges"), None, None)
        );
    }
}
