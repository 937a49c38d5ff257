//! The simulation can fail: each test breaks one assumption, and expects the invariants to notice.

use super::{
    DEFAULT_SEEDS,
    invariants::{
        Invariant::{self, *},
        check,
    },
    node::run,
    plan::{
        Breach,
        Family::{self, *},
    },
};

#[test]
fn a_store_that_ignores_versions_is_caught() {
    assert_caught(Leases, Breach::StoreIgnoresVersions, &[ResponseKept, OneEffect]);
}

#[test]
fn a_store_that_loses_acknowledged_writes_is_caught() {
    assert_caught(Leases, Breach::StoreLosesResponses, &[StoredBeforeSeen]);
}

#[test]
fn a_store_that_merges_scopes_is_caught() {
    assert_caught(Leases, Breach::StoreMergesScopes, &[NoCrossing, NoFalseConflict]);
}

#[test]
fn a_store_that_drops_tombstones_is_caught() {
    assert_caught(Leases, Breach::StoreDropsTombstones, &[NoClaimAfterRelease]);
}

#[test]
fn a_store_that_hides_records_from_sweeps_is_caught() {
    assert_caught(Leases, Breach::StoreHidesUnsettled, &[EveryKeySettles]);
}

#[test]
fn a_commit_that_drops_the_record_but_keeps_the_writes_is_caught() {
    assert_caught(Transactions, Breach::CommitDropsRecord, &[OneEffect, StoredBeforeSeen]);
}

#[test]
fn a_commit_that_drops_the_writes_but_keeps_the_record_is_caught() {
    assert_caught(Transactions, Breach::CommitDropsWrites, &[RowsMatchAnswer]);
}

#[test]
fn a_reconciler_that_lies_is_caught() {
    assert_caught(Leases, Breach::ReconcilerLies, &[NoBlindRerun, OneEffect]);
}

#[test]
fn a_reconciler_that_is_not_bound_to_its_routes_is_caught() {
    assert_caught(Leases, Breach::ReconcilerIsUnbound, &[ReconcilerKeepsToItsRoutes, OneEffect]);
}

#[test]
fn a_store_that_denies_having_sent_a_claim_is_caught() {
    assert_caught(Leases, Breach::StoreDeniesSending, &[NothingKnownIsLost]);
}

#[test]
fn a_charge_that_outlasts_the_quiet_period_is_caught() {
    assert_caught(Leases, Breach::ChargeOutlastsQuietPeriod, &[OneEffect]);
}

#[test]
fn a_clock_that_runs_far_too_slow_is_caught() {
    assert_caught(Leases, Breach::ClockRunsSlow, &[OneEffect]);
}

#[test]
fn a_store_that_loses_a_steps_intent_is_caught() {
    assert_caught(
        Steps,
        Breach::StoreLosesRenewals,
        &[NoBlindStep, StepAppliedOnce, UsedValueStays],
    );
}

#[test]
fn a_steps_commit_that_is_not_fenced_is_caught() {
    assert_caught(Steps, Breach::CommitIgnoresVersions, &[StepAppliedOnce]);
}

#[test]
fn a_steps_commit_that_drops_its_entry_but_keeps_the_writes_is_caught() {
    assert_caught(Steps, Breach::CommitDropsRecord, &[StepAppliedOnce]);
}

#[test]
fn a_steps_commit_that_drops_the_writes_but_keeps_its_entry_is_caught() {
    assert_caught(Steps, Breach::CommitDropsWrites, &[ValueIsReal]);
}

#[test]
fn a_steps_call_that_outlasts_the_quiet_period_is_caught() {
    assert_caught(Steps, Breach::ChargeOutlastsQuietPeriod, &[StepAppliedOnce]);
}

#[test]
fn a_failed_look_up_that_is_taken_for_an_absence_is_caught() {
    assert_caught(Steps, Breach::FailedLookUpMeansAbsent, &[NoBlindStep, StepAppliedOnce]);
}

#[test]
fn an_error_that_is_wrongly_said_to_have_had_no_effect_is_caught() {
    assert_caught(Steps, Breach::EveryErrorMeansNoEffect, &[StepAppliedOnce, NoEffectIsOverlooked]);
}

#[test]
fn a_journal_that_is_dropped_before_its_operation_ends_is_caught() {
    assert_caught(
        Steps,
        Breach::OperatorForgetsSteps,
        &[StepAppliedOnce, BegunStaysBound, BegunIsFinished],
    );
}

#[test]
fn a_store_that_hides_records_from_finishers_is_caught() {
    assert_caught(Steps, Breach::StoreHidesUnsettled, &[EveryKeySettles]);
}

#[test]
fn a_store_that_loses_signals_is_caught() {
    assert_caught(Payments, Breach::StoreLosesSignals, &[NoSignalIsLost, EveryKeySettles]);
}

#[test]
fn a_waits_look_up_that_hides_its_failure_is_caught() {
    assert_caught(Payments, Breach::FailedLookUpMeansAbsent, &[NoFalseTimeout]);
}

#[test]
fn a_call_that_lands_after_its_payment_is_undone_is_caught() {
    assert_caught(Payments, Breach::ChargeOutlastsQuietPeriod, &[NothingRunsAfterTheEnd]);
}

#[test]
fn a_store_that_loses_parts_is_caught() {
    assert_caught(Steps, Breach::StoreLosesParts, &[EveryKeySettles]);
}

#[test]
fn a_store_that_keeps_removed_parts_is_caught() {
    assert_caught(Steps, Breach::StoreKeepsParts, &[NoPartIsLeft]);
}

fn assert_caught(family: Family, breach: Breach, by: &[Invariant]) {
    let mut silent = by.to_vec();
    for seed in 0..10 * DEFAULT_SEEDS {
        let (plan, history) = run(family, seed, Some(breach));
        for (invariant, _) in check(&plan, &history) {
            silent.retain(|&other| other != invariant);
        }
        if silent.is_empty() {
            return println!("{family:?}: {breach:?} broke {by:?} by seed {seed}");
        }
    }
    panic!("{breach:?} never broke {silent:?}");
}
