//! Every input of [`judge`], against a table in which the first matching row wins.

use super::*;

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

fn all_marks() -> impl Iterator<Item = Marks> {
    maybe_effects().flat_map(|effect| {
        [(false, false), (true, false), (true, true)].map(|(has_begun, has_step_in_doubt)| Marks {
            effect,
            has_begun,
            has_step_in_doubt,
            ..Marks::default()
        })
    })
}

/// Every way in which a handler can return.
fn all_returns() -> Vec<(Ending, Marks)> {
    let mut all = Vec::new();
    for (exit, inferred) in EXITS.into_iter().flat_map(|exit| EFFECTS.map(|it| (exit, it))) {
        for (stated, is_whole) in maybe_effects().flat_map(|it| [(it, true), (it, false)]) {
            for is_classified in [false, true] {
                let ending = Ending { exit, stated, inferred, is_classified, is_whole };
                all.extend(all_marks().map(|marks| (ending, marks)));
            }
        }
    }
    all
}

/// The effect under a lease, and whether the handler itself gave it.
#[rustfmt::skip]
fn lease_table(ending: Ending, marks: Marks) -> (Effect, bool) {
    use Effect::{Committed, None as Nothing, Refused, Unknown};
    match (ending.stated, marks.effect, ending.exit, ending.inferred, marks.has_begun) {
        // stated      mark                         exit                 inferred           begun
        (Some(stated), _,                           _,                   _,                 _)    => (stated, true),
        (None,         Some(_),                     Exit::TimeoutStatus, _,                 _)    => (Unknown, true),
        (None,         Some(mark),                  Exit::Failure,       _,                 _)    => (mark, true),
        (None,         Some(mark @ (Committed | Unknown)), _,            _,                 _)    => (mark, true),
        (None,         _,                           Exit::TimeoutStatus, Refused | Nothing, _)    => (Unknown, false),
        (None,         _,                           _,                   Refused | Nothing, true) => (Unknown, false),
        (None,         _,                           _,                   inferred,          _)    => (inferred, false),
    }
}

#[test]
fn under_a_lease_every_return_has_the_effect_in_the_table() {
    for (ending, marks) in all_returns() {
        let outcome = judge(Mode::Lease, ending, marks);
        assert_eq!(outcome.effect(), lease_table(ending, marks).0, "{ending:?} {marks:?}");
        assert!(!matches!(
            outcome,
            Outcome::Committed(HandlerWrites::Undo) | Outcome::RolledBack(_)
        ));
    }
}

#[test]
fn in_a_transaction_every_return_has_the_outcome_in_the_table() {
    use HandlerWrites::{Keep, Undo};
    for (ending, marks) in all_returns() {
        let (effect, is_stated) = lease_table(ending, marks);
        let was_overruled =
            !is_stated && effect != ending.inferred && ending.exit != Exit::TimeoutStatus;
        let is_stated = is_stated || ending.is_classified;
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

#[test]
fn with_steps_every_ending_has_the_outcome_in_the_table() {
    let stops = STOPS.map(|(stop, _)| Ending::without_status(Exit::Stopped(stop)));
    let stops = stops.into_iter().flat_map(|ending| all_marks().map(move |marks| (ending, marks)));
    for (ending, marks) in all_returns().into_iter().chain(stops) {
        let under_lease = judge(Mode::Lease, ending, marks);
        let says_unknown = ending.stated.or(marks.effect) == Some(Effect::Unknown);
        #[rustfmt::skip]
        let expected = match (under_lease.effect(), says_unknown, marks.has_begun, marks.has_step_in_doubt) {
            (Effect::Committed, _,    _,     true)  => Outcome::Unknown(Doubt::StepInDoubt),
            (Effect::Committed, _,    _,     false) => Outcome::Committed(HandlerWrites::Keep),
            (_,                 true, _,     _)     => under_lease,
            (_,                 _,    true,  _)     => Outcome::Interrupted,
            (Effect::Refused,   _,    false, _)     => Outcome::Refused,
            (_,                 _,    false, _)     => Outcome::NoEffect,
        };
        assert_eq!(judge(Mode::Resumable, ending, marks), expected, "{ending:?} {marks:?}");
    }
}

#[test]
fn no_mark_speaks_for_a_handler_that_was_stopped() {
    for ((stop, doubt), marks) in STOPS.into_iter().flat_map(|it| all_marks().map(move |m| (it, m)))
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
            Ending { inferred: Effect::Refused, ..ending },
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
                    Outcome::Committed(_) => in_place_of_a_commit,
                    Outcome::NoEffect if upload == failed => Outcome::Refused,
                    Outcome::Unknown(_) if upload == failed && mode == Mode::Lease => unknown,
                    _ => sound,
                };
                let marks = Marks { upload, ..marks };
                assert_eq!(judge(mode, ending, marks), expected, "{mode:?} {ending:?} {marks:?}");
                assert_eq!(would_commit(mode, ending, marks), sound.effect() == Effect::Committed);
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
        let marks = Marks { has_begun: true, finished_steps: 2, upload, ..Marks::default() };
        for exit in [Exit::Failure, Exit::Stopped(Stop::Panicked)] {
            let outcome = judge(Mode::Resumable, Ending::without_status(exit), marks);
            assert_eq!(outcome, expected, "{events:?}");
        }
    }
}
