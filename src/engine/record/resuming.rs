//! The transitions of a record that has a journal, and what they allow.

use bytes::Bytes;

use super::{
    data::{Data, Doubt, Phase},
    journal::{Journal, Progress, Step},
};

/// Stands in a resumable record where a reconciler's name would. A release that knows nothing of
/// steps would otherwise ask its reconciler, and run the whole handler again on "not applied".
pub(crate) const NO_RECONCILER: &str = "\u{1}steps";

impl Data {
    /// The journal, if the latest attempt was claimed as resumable.
    pub(crate) fn own_journal(&self) -> Option<&Journal> {
        self.journal.as_deref().filter(|journal| journal.attempt == self.attempts)
    }

    pub(crate) fn steps(&self) -> &[Step] {
        self.journal.as_ref().map_or(&[], |journal| &journal.steps)
    }

    pub(crate) fn has_begun_steps(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.has_begun)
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
        matches!(self.phase, Phase::InFlight { .. } | Phase::Interrupted)
            && self.own_journal().is_some()
            && self.blocking_step().is_none()
    }

    /// Takes note that the latest attempt stopped at `stopped_at`, in microseconds by the store's clock.
    ///
    /// Whoever rewrites a stopped record does this first, because a write resets the record's age.
    pub(crate) fn note_stop(&mut self, stopped_at: u64) {
        if matches!(self.phase, Phase::InFlight { .. }) && self.own_journal().is_some() {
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

    /// Takes an operator's word on the step at `position`: its value, or `None` if it did not happen.
    pub(crate) fn settle_step(&mut self, position: usize, value: Option<Bytes>, now: u64) {
        let name = self.steps()[position].name.clone();
        match value {
            Some(value) => self.finish_step(&name, Some(value), now),
            None => self.set_progress(&name, Progress::NotApplied),
        }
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

    fn start_counts_afresh(&mut self) {
        self.failures = 0;
        self.journal.iter_mut().for_each(|journal| journal.finisher_tries = 0);
    }

    pub(super) fn interrupt(&mut self) {
        self.phase = Phase::Interrupted;
        self.failures = self.failures.saturating_add(1);
        // An attempt that crashed may have begun a step that it had not recorded yet.
        self.journal.get_or_insert_default().has_begun = true;
    }

    pub(crate) fn set_progress(&mut self, name: &str, progress: Progress) {
        if let Some(step) = self.step_mut(name) {
            step.progress = progress;
        }
    }

    /// Records that a step has had its effect, with its value unless that is lost. An operation that
    /// is getting somewhere starts its counts of failures and tries afresh.
    pub(crate) fn finish_step(&mut self, name: &str, value: Option<Bytes>, now: u64) {
        let Some(step) = self.step_mut(name) else { return };
        (step.progress, step.finished_at) =
            (value.map_or(Progress::ValueLost, Progress::Finished), Some(now));
        self.start_counts_afresh();
    }

    /// Takes note that the store no longer has this record, which its owner is about to put back.
    ///
    /// Once an attempt has stopped, others may have finished its operation, and their response may have
    /// expired. The finisher would then repeat their steps, with nobody asking.
    pub(crate) fn note_vanishing(&mut self) {
        if !matches!(self.phase, Phase::InFlight { .. }) {
            self.journal.iter_mut().for_each(|journal| journal.kept_request = None);
        }
    }

    pub(crate) fn step(&self, name: &str) -> Option<&Step> {
        self.steps().iter().find(|step| step.name == name)
    }

    fn step_mut(&mut self, name: &str) -> Option<&mut Step> {
        self.journal.as_mut()?.steps.iter_mut().find(|step| step.name == name)
    }
}
