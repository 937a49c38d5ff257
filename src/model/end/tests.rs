//! Every input of [`end`], against tables in which the first matching row wins.

use super::*;
use crate::model::{
    ending::UploadEvent,
    journal::{Kind, Name, Progress},
};

const EFFECTS: [Effect; 4] = [Effect::Committed, Effect::Refused, Effect::None, Effect::Unknown];

const EXITS: [Exit; 4] = [Exit::Success, Exit::Failure, Exit::TimeoutStatus, Exit::BrokenBody];

const STOPS: [(Stop, Doubt); 4] = [
    (Stop::Halted, Doubt::HandlerFailed),
    (Stop::Panicked, Doubt::Panicked),
    (Stop::RanTooLong, Doubt::TimedOut),
    (Stop::LeaseLapsed, Doubt::LeaseLapsed),
];

fn maybe_effects() -> impl Iterator<Item = Option<Effect>> {
    EFFECTS.map(Some).into_iter().chain([None])
}

fn all_marks() -> Vec<Marks> {
    let mut all = Vec::new();
    for effect in maybe_effects() {
        for reach in [Reach::Head, Reach::Body, Reach::Anything] {
            let marks = Marks { effect, reach, uses_mode: true, ..Marks::default() };
            all.extend([false, true].map(|has_begun| Marks { has_begun, ..marks }));
        }
    }
    all
}

/// Every way in which a handler can return.
fn all_returns() -> Vec<(Ending, Marks)> {
    let hints = [EFFECTS.map(Hint::Status), EFFECTS.map(Hint::Known)].concat();
    let mut all = Vec::new();
    for hint in hints.into_iter().chain([Hint::Refusal, Hint::ComeBack]) {
        for (exit, stated) in
            EXITS.into_iter().flat_map(|exit| maybe_effects().map(move |it| (exit, it)))
        {
            for (is_whole, is_inconclusive) in [(true, true), (true, false), (false, true)] {
                let ending =
                    Ending { exit, stated, is_relayed: false, hint, is_inconclusive, is_whole };
                all.extend(all_marks().into_iter().map(|marks| (ending, marks)));
            }
        }
    }
    all
}

fn judge(mode: Mode, ending: Ending, marks: Marks) -> Outcome {
    end(mode, ending, marks, &Journal::default(), &Visits::default()).outcome
}

/// The effect by the answer, and whether the handler itself gave it.
#[rustfmt::skip]
fn table(ending: Ending, marks: Marks) -> (Effect, bool) {
    use {Effect::{Committed, None as Nothing, Refused, Unknown}, Hint::*};
    match (ending.stated, marks.effect, ending.exit, ending.hint, marks.has_begun, marks.reach) {
        (Some(stated), ..)                                               => (stated, true),
        (_, Some(_), Exit::TimeoutStatus, ..)                            => (Unknown, true),
        (_, Some(mark), Exit::Failure, ..)                               => (mark, true),
        (_, Some(mark @ (Committed | Unknown)), ..)                      => (mark, true),
        (_, _, _, Status(Committed) | Known(Committed), ..)              => (Committed, false),
        (_, _, Exit::TimeoutStatus, ..) | (.., true, _)                  => (Unknown, false),
        (_, _, _, Status(it @ (Refused | Nothing | Unknown)) | Known(it), ..) => (it, false),
        (.., Reach::Head) | (.., Refusal, _, Reach::Body)                => (Refused, false),
        (.., Refusal, _, Reach::Anything)                                => (Committed, false),
        (.., ComeBack, _, _)                                             => (Unknown, false),
    }
}

#[test]
fn under_a_lease_every_return_has_the_effect_in_the_table() {
    for (ending, marks) in all_returns() {
        let (outcome, (effect, is_stated)) =
            (judge(Mode::Lease, ending, marks), table(ending, marks));
        assert_eq!(outcome.effect(), effect, "{ending:?} {marks:?}");
        assert!(!matches!(
            outcome,
            Outcome::Committed(HandlerWrites::Undo) | Outcome::RolledBack(_)
        ));
        let is_by_status = !is_stated && matches!(ending.hint, Hint::Refusal | Hint::ComeBack);
        assert!(!(is_by_status && outcome == Outcome::Refused && marks.reach != Reach::Head));
        for mode in [Mode::Resumable, Mode::Transactional] {
            assert_eq!(judge(mode, ending, Marks { uses_mode: false, ..marks }), outcome);
        }
    }
}

#[test]
fn in_a_transaction_every_return_has_the_outcome_in_the_table() {
    use HandlerWrites::{Keep, Undo};
    for (ending, marks) in all_returns() {
        let (effect, is_stated) = table(ending, Marks { reach: Reach::Head, ..marks });
        let unhindered = table(ending, Marks { reach: Reach::Head, has_begun: false, ..marks });
        let was_overruled = effect != unhindered.0;
        let is_stated = is_stated || matches!(ending.hint, Hint::Known(_));
        let is_success = ending.exit == Exit::Success;
        #[rustfmt::skip]
        let expected = match (ending.is_whole, effect) {
            (false, _)                                             => Outcome::RolledBack(Rollback::ResponseNotStorable),
            (true, Effect::Committed) if is_success || is_stated   => Outcome::Committed(Keep),
            (true, Effect::Committed)                              => Outcome::Committed(Undo),
            (true, Effect::Refused)                                => Outcome::Refused,
            (true, Effect::Unknown) if is_success || was_overruled => Outcome::RolledBack(Rollback::Unsure),
            (true, Effect::Unknown | Effect::None)                 => Outcome::NoEffect,
        };
        assert_eq!(judge(Mode::Transactional, ending, marks), expected, "{ending:?} {marks:?}");
    }
}

const DONE: Progress = Progress::Finished(bytes::Bytes::from_static(b"1"));
const BEGUN: Progress = Progress::Begun { stopped_at: None };

fn journal(steps: &[(Kind, Progress)]) -> Journal {
    let mut journal = Journal::default();
    for (index, (kind, progress)) in steps.iter().enumerate() {
        journal.put(&index.to_string(), *kind, progress.clone(), 0);
        journal.steps[index].finished_at = (*progress == DONE).then_some(1);
        journal.has_begun |= *kind != Kind::Read;
    }
    journal
}

fn having_reached(journal: &Journal) -> Visits {
    Visits {
        reached: journal.steps.iter().map(|step| step.name.clone()).collect(),
        ..Visits::default()
    }
}

#[test]
fn with_steps_every_ending_has_the_outcome_in_the_table() {
    let stops = STOPS.map(|(stop, _)| Ending::without_status(Exit::Stopped(stop)));
    let stops =
        stops.into_iter().flat_map(|ending| all_marks().into_iter().map(move |it| (ending, it)));
    let endings: Vec<_> =
        all_returns().into_iter().chain(stops).filter(|(_, it)| !it.has_begun).collect();
    let once = Kind::Once { has_look_up: true };
    for steps in [&[][..], &[(Kind::Read, DONE)], &[(once, DONE)], &[(once, BEGUN)]] {
        let journal = journal(steps);
        let (has_effect, is_in_doubt) = (journal.has_begun, steps == [(once, BEGUN)]);
        for (has_reached, has_failed) in [(true, false), (true, true), (false, false)] {
            let mut visits = if has_reached { having_reached(&journal) } else { Visits::default() };
            visits.failures.extend(has_failed.then(|| Name::new("", "1")));
            for &(ending, marks) in &endings {
                let under_lease = judge(Mode::Lease, ending, Marks { reach: Reach::Head, ..marks });
                let says_unknown = ending.stated.or(marks.effect) == Some(Effect::Unknown);
                let is_passed_on =
                    has_failed && ending.exit != Exit::Success && !table(ending, marks).1;
                #[rustfmt::skip]
                let expected = match under_lease.effect() {
                    Effect::Committed if has_effect && !has_reached => Outcome::Interrupted,
                    Effect::Committed if is_in_doubt                => Outcome::Unknown(Doubt::StepInDoubt),
                    Effect::Committed if has_effect && is_passed_on => Outcome::Interrupted,
                    Effect::Committed                               => Outcome::COMMITTED,
                    _ if says_unknown                               => under_lease,
                    _ if has_effect                                 => Outcome::Interrupted,
                    Effect::Refused                                 => Outcome::Refused,
                    _                                               => Outcome::NoEffect,
                };
                let End { outcome, answer, cause } =
                    end(Mode::Resumable, ending, marks, &journal, &visits);
                assert_eq!(
                    outcome, expected,
                    "{steps:?} {has_reached} {has_failed} {ending:?} {marks:?}"
                );
                if outcome == Outcome::Interrupted {
                    assert!(
                        cause.is_some()
                            && (ending.is_inconclusive || matches!(answer, Answer::Instead(_)))
                    );
                }
            }
        }
    }
}

#[test]
fn no_mark_speaks_for_a_handler_that_was_stopped() {
    for ((stop, doubt), marks) in
        STOPS.into_iter().flat_map(|it| all_marks().into_iter().map(move |m| (it, m)))
    {
        let ending = Ending::without_status(Exit::Stopped(stop));
        assert_eq!(judge(Mode::Lease, ending, marks), Outcome::Unknown(doubt));
        let rolled_back = Outcome::RolledBack(Rollback::Stopped(stop));
        assert_eq!(judge(Mode::Transactional, ending, marks), rolled_back);
    }
}

#[test]
fn an_unknown_outcome_names_its_cause() {
    let doubts =
        [Doubt::HandlerFailed, Doubt::HandlerFailed, Doubt::TimedOut, Doubt::ResponseBroken];
    for (exit, doubt) in EXITS.into_iter().zip(doubts) {
        let ending = Ending::without_status(exit);
        assert_eq!(judge(Mode::Lease, ending, Marks::default()), Outcome::Unknown(doubt));
        let (refusal, begun) = (
            Ending { hint: Hint::Refusal, ..ending },
            Marks { has_begun: true, ..Marks::default() },
        );
        let doubt = if exit == Exit::TimeoutStatus { doubt } else { Doubt::WorkHadBegun };
        assert_eq!(judge(Mode::Lease, refusal, begun), Outcome::Unknown(doubt));
    }
}

#[test]
fn an_upload_that_has_not_matched_never_commits_and_frees_no_key_that_had_an_effect() {
    let failed = Upload::Failed { sound_steps: 0 };
    for (ending, marks) in all_returns() {
        let resumed = if marks.has_begun { Outcome::Interrupted } else { Outcome::Refused };
        let unknown = Outcome::Unknown(Doubt::BodyUnverified);
        for (mode, in_place_of_a_commit) in [
            (Mode::Lease, unknown),
            (Mode::Transactional, Outcome::Refused),
            (Mode::Resumable, resumed),
        ] {
            let sound = judge(mode, ending, marks);
            for upload in [Upload::Unread, Upload::Reading { steps_before: 0 }, failed] {
                let expected = match sound {
                    _ if sound.stores_reply() => in_place_of_a_commit,
                    Outcome::NoEffect if upload == failed => Outcome::Refused,
                    Outcome::Unknown(_) if upload == failed && mode == Mode::Lease => unknown,
                    _ => sound,
                };
                let marks = Marks { upload, ..marks };
                assert_eq!(judge(mode, ending, marks), expected, "{mode:?} {ending:?} {marks:?}");
            }
        }
    }
}

#[test]
fn a_step_that_finished_on_a_bad_upload_is_never_resumed_from() {
    use UploadEvent::{Cut, Lent, Matched, Mismatched, Read};
    let unknown = Outcome::Unknown(Doubt::BodyUnverified);
    // Each event comes with the steps that had finished by then. Two have finished in the end.
    let table: [(&[(UploadEvent, u32)], Outcome); 7] = [
        (&[(Read, 0), (Matched, 1)], Outcome::Interrupted),
        (&[(Read, 2), (Mismatched, 2)], Outcome::Interrupted),
        (&[(Read, 1), (Read, 2), (Mismatched, 2)], unknown),
        (&[(Read, 1), (Mismatched, 1)], unknown),
        (&[(Read, 0), (Cut, 2)], Outcome::Interrupted),
        (&[(Read, 0), (Cut, 1)], unknown),
        (&[(Read, 0), (Cut, 1), (Read, 2), (Matched, 2)], unknown),
    ];
    for (events, expected) in table {
        let lent = Upload::default().after(Lent, 0);
        let upload = events.iter().fold(lent, |upload, &(event, steps)| upload.after(event, steps));
        let marks = Marks { uses_mode: true, upload, ..Marks::default() };
        let journal = journal(&[(Kind::Repeatable, DONE), (Kind::Repeatable, DONE)]);
        for exit in [Exit::Failure, Exit::Stopped(Stop::Panicked)] {
            let ending = Ending::without_status(exit);
            let outcome =
                end(Mode::Resumable, ending, marks, &journal, &having_reached(&journal)).outcome;
            assert_eq!(outcome, expected, "{events:?}");
        }
    }
}

#[test]
fn an_answer_does_not_stand_if_its_handler_dropped_a_charge_that_had_finished() {
    let marks = Marks { uses_mode: true, ..Marks::default() };
    for (kind, expected) in [
        (Kind::Once { has_look_up: true }, Outcome::Interrupted),
        (Kind::Transaction, Outcome::Interrupted),
        (Kind::Repeatable, Outcome::COMMITTED),
    ] {
        let journal = journal(&[(kind, DONE)]);
        let visits = Visits { failures: vec![Name::new("", "0")], ..having_reached(&journal) };
        let ending = Ending { stated: Some(Effect::Committed), ..Ending::SUCCESS };
        assert_eq!(end(Mode::Resumable, ending, marks, &journal, &visits).outcome, expected);
    }
}
