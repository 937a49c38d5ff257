//! Compares one payment's ledger lines, its record and what its parties were told.

use super::story::{End, Heard};
use crate::processes::{crash_run::audit::is_settled, rig::Effect};

#[derive(Clone, Default)]
pub(super) struct Account {
    pub(super) heard: Heard,
    /// The state of its record.
    pub(super) state: Option<String>,
    /// Its lines, each with the offset in the ledger at which it ends.
    pub(super) lines: Vec<(u64, Effect)>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Violation {
    /// A `once` step ran twice, or a repeatable one under two keys.
    Doubled,
    /// A charge has not exactly one shipment or refund, or one of those has no charge, or a reservation
    /// is neither shipped nor released.
    Unbalanced,
    RanAfterCancel,
    /// A yes was lost, or it shipped without one.
    AgainstTheBank,
    /// The record is not what the effects call for.
    Misrecorded,
    /// An answer is not what happened.
    Misinformed,
    /// It is left for a person.
    Unsettled,
    WrongAnswer(String),
}

impl Account {
    pub(super) fn calls(&self, step: &str) -> Vec<&Effect> {
        let lines = self.lines.iter().map(|(_, line)| line);
        lines.filter(|line| line.step.as_deref() == Some(step)).collect()
    }

    pub(super) fn audit(&self) -> Vec<Violation> {
        use Violation::*;
        let (heard, state) = (&self.heard, self.state.as_deref());
        let [reserved, charged, shipped, refunded, released] =
            ["reserve", "charge", "ship", "refund", "release"].map(|it| !self.calls(it).is_empty());
        let (is_committed, is_cancelled) = (state == Some("committed"), state == Some("cancelled"));

        let is_single = ["charge", "ship", "refund"].iter().all(|it| self.calls(it).len() <= 1);
        let has_one_key = |step| self.calls(step).windows(2).all(|it| it[0].r#ref == it[1].r#ref);
        let is_balanced = u8::from(charged) == u8::from(shipped) + u8::from(refunded)
            && u8::from(reserved) == u8::from(shipped) + u8::from(released)
            && (reserved || !charged);
        let is_still = heard.cancelled_at.is_none_or(|at| self.lines.iter().all(|it| it.0 <= at));
        let follows_bank =
            if shipped { !heard.must_not_ship } else { !(heard.must_ship && reserved) };
        let is_recorded =
            if is_cancelled { !shipped } else { is_committed == reserved && charged == reserved };
        let is_end_true = match &heard.end {
            Some(End::Shipped(id)) => shipped && self.calls("charge").iter().any(|it| it.id == *id),
            Some(End::Declined) => is_committed && refunded,
            Some(End::Cancelled) => is_cancelled,
            None => !heard.is_accepted || is_committed || is_cancelled,
        };
        let is_cancel_true = (heard.cancelled_at.is_none() || is_cancelled)
            && (!heard.is_cancel_too_late || is_committed);

        let checks = [
            (is_single && has_one_key("reserve") && has_one_key("release"), Doubled),
            (is_balanced, Unbalanced),
            (is_still, RanAfterCancel),
            (follows_bank, AgainstTheBank),
            (is_recorded, Misrecorded),
            (is_end_true && is_cancel_true, Misinformed),
            (state.is_none_or(is_settled), Unsettled),
        ];
        let failed = checks.into_iter().filter(|(holds, _)| !holds).map(|(_, violation)| violation);
        failed.chain(heard.wrongs.iter().cloned().map(WrongAnswer)).collect()
    }
}

#[test]
fn each_kind_of_violation_is_found() {
    use Violation::*;
    let audit = |steps: &str, state: &str, heard: Heard| {
        let line = |call: &str| Effect {
            id: call.into(),
            tenant: "acme".into(),
            key: None,
            step: Some(call.trim_end_matches('2').into()),
            r#ref: Some(call.into()),
        };
        let lines = (1..).zip(steps.split_whitespace().map(line)).collect();
        Account { heard, state: Some(state.into()), lines }.audit()
    };
    let (whole, undone, none) =
        ("reserve charge ship", "reserve charge refund release", Heard::default);
    let told = |end| Heard { end: Some(end), ..none() };
    let cancelled_at = |at| Heard { cancelled_at: Some(at), ..none() };
    #[rustfmt::skip]
    let table = [
        (whole,                          "committed", told(End::Shipped("charge".into())),          vec![]),
        (undone,                         "committed", told(End::Declined),                          vec![]),
        (undone,                         "cancelled", cancelled_at(4),                              vec![]),
        ("reserve reserve release",      "cancelled", told(End::Cancelled),                         vec![]),
        ("reserve charge charge ship",   "committed", none(),                                       vec![Doubled]),
        ("reserve reserve2 charge ship", "committed", none(),                                       vec![Doubled]),
        ("reserve charge release",       "cancelled", none(),                                       vec![Unbalanced]),
        ("reserve charge refund",        "cancelled", none(),                                       vec![Unbalanced]),
        ("reserve refund release",       "cancelled", none(),                                       vec![Unbalanced]),
        ("reserve charge ship refund",   "committed", none(),                                       vec![Unbalanced]),
        (undone,                         "cancelled", cancelled_at(3),                              vec![RanAfterCancel]),
        (undone,                         "committed", Heard { must_ship: true, ..none() },          vec![AgainstTheBank]),
        (whole,                          "committed", Heard { must_not_ship: true, ..none() },      vec![AgainstTheBank]),
        (whole,                          "cancelled", none(),                                       vec![Misrecorded]),
        ("",                             "committed", none(),                                       vec![Misrecorded]),
        (whole,                          "committed", told(End::Shipped("other".into())),           vec![Misinformed]),
        (whole,                          "committed", told(End::Declined),                          vec![Misinformed]),
        (undone,                         "committed", cancelled_at(4),                              vec![Misinformed]),
        (undone,                         "cancelled", Heard { is_cancel_too_late: true, ..none() }, vec![Misinformed]),
        ("",                             "failed",    Heard { is_accepted: true, ..none() },        vec![Misinformed]),
        ("",                             "waiting",   none(),                                       vec![Unsettled]),
    ];
    for (steps, state, heard, expected) in table {
        assert_eq!(audit(steps, state, heard), expected, "{steps}, {state}");
    }
}
