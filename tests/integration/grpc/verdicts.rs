//! Every verdict, and what each `grpc-status` says about the effect.

use tonic::Code;
use tower_idempotency::{Dialect, Record, Reply, Resolution};

use super::*;
use crate::support::{App, for_everything, serve};

fn pushback(status: &Status) -> Option<u64> {
    Some(status.metadata().get("grpc-retry-pushback-ms")?.to_str().unwrap().parse().unwrap())
}

#[tokio::test]
async fn a_call_runs_once_and_its_retry_is_a_replay() {
    let (bank, caller) = start(&layer()).await;
    assert_eq!(caller.gist(charge("a")).await, "ch_1 ran");
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
    assert_eq!(caller.gist(charge("b")).await, "ch_2 ran");
    assert_eq!(bank.runs(), 2);
}

#[tokio::test]
async fn calls_without_a_key_all_run_unless_a_key_is_required() {
    let (_, caller) = start(&layer()).await;
    assert_eq!(caller.gist(Request::new(amount(1))).await, "ch_1 ran");
    assert_eq!(caller.gist(Request::new(amount(1))).await, "ch_2 ran");

    let (_, strict) = start(&layer().require_key()).await;
    assert_eq!(strict.gist(Request::new(amount(1))).await, "InvalidArgument KEY_MISSING");
}

#[tokio::test]
async fn a_racing_duplicate_is_braked_with_pushback() {
    let (bank, caller) = start(&layer()).await;
    let first = tokio::spawn(caller.charge(charge("a").with("x-hold", 1)));
    bank.gate.reached_by(1).await;

    let brake = caller.charge(charge("a")).await.unwrap_err();
    assert_eq!(failure(&brake), "Unavailable IN_FLIGHT");
    assert_eq!(pushback(&brake), Some(1000));
    let on_the_wire = caller.raw(raw_charge("a", framed(&amount(100)))).await;
    assert_eq!(failure(&trailers_only(&on_the_wire)), "Unavailable IN_FLIGHT");

    bank.gate.open();
    assert_eq!(gist(first.await.unwrap()), "ch_1 ran");
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
}

#[tokio::test]
async fn a_conflict_has_its_details_in_error_info_and_no_pushback() {
    let (bank, caller) = start(&layer()).await;
    caller.charge(charge("a")).await.unwrap();

    let conflict = caller.charge(keyed("a", amount(999))).await.unwrap_err();
    assert_eq!(failure(&conflict), "InvalidArgument KEY_REUSED");
    assert_eq!(pushback(&conflict), None);
    assert!(conflict.message().starts_with("This request did not run"), "{conflict:?}");
    let info = conflict.get_details_error_info().unwrap();
    assert_eq!(info.domain, "tower-idempotency");
    let [submitted, recorded] =
        ["submitted", "recorded"].map(|it| &info.metadata[&format!("{it}_request_fingerprint")]);
    assert!(submitted != recorded && submitted.len() == 64 && recorded.len() == 64, "{info:?}");
    assert_eq!(bank.runs(), 1);
}

#[tokio::test]
async fn a_handler_that_panics_leaves_an_unknown_outcome() {
    let (bank, caller) = start(&layer()).await;
    assert_eq!(caller.gist(charge("a").with("x-panic", 1)).await, "Unknown RECONCILE_REQUIRED");
    let unknown = caller.charge(charge("a")).await.unwrap_err();
    assert_eq!(failure(&unknown), "Unknown RECONCILE_REQUIRED");
    assert_eq!(pushback(&unknown), None);
    assert_eq!(bank.runs(), 1);
}

#[tokio::test]
async fn a_call_whose_deadline_fires_mid_handler_runs_once_and_its_retry_gets_the_response() {
    let layer = layer();
    let (bank, caller) = start(&layer).await;
    // On a loaded machine a deadline can also fire before the handler has started.
    eventually("a deadline in the handler", async || {
        let mut hurried = charge("a").with("x-hold", 1);
        hurried.set_timeout(millis(200));
        let status = caller.charge(hurried).await.unwrap_err();
        assert!(matches!(status.code(), Code::Cancelled | Code::Unavailable), "{status:?}");
        (bank.runs() > 0).then_some(())
    })
    .await;
    assert_eq!(caller.gist(charge("a")).await, "Unavailable IN_FLIGHT");

    bank.gate.open();
    soon(layer.drain()).await;
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
    assert_eq!((bank.runs(), bank.gate.passed()), (1, 1));
}

/// What becomes of the key after a status, as told by another request and then by the same one.
async fn fate(caller: &Caller, code: Code) -> &'static str {
    let (key, other_key) = (format!("{code:?}"), format!("{code:?} too"));
    for key in [&key, &other_key] {
        let first = caller.gist(charge(key).with("x-fail", code as i32)).await;
        assert_eq!(first, format!("{code:?} ran"));
    }
    let same = caller.gist(charge(&key)).await;
    let other = caller.gist(keyed(&other_key, amount(7))).await;
    match (same.split_once(' ').unwrap(), other.split_once(' ').unwrap().1) {
        ((status, "replay"), "KEY_REUSED") if status == key => "committed",
        ((status, "replay"), "ran") if status == key => "correctable",
        ((_, "ran"), "KEY_REUSED") => "none",
        ((_, "RECONCILE_REQUIRED"), "KEY_REUSED") => "unknown",
        _ => panic!("after {code:?}: {same}, {other}"),
    }
}

#[tokio::test]
async fn every_error_status_has_the_effect_of_the_table() {
    use Code::*;
    let (_, caller) = start(&layer()).await;
    let (_, rolling_back) = start(&layer().server_errors_have_no_effect()).await;
    for code in (1..=16).map(Code::from_i32) {
        let expected = match code {
            AlreadyExists | FailedPrecondition | OutOfRange => ["committed"; 2],
            InvalidArgument | NotFound | Unauthenticated | PermissionDenied => ["correctable"; 2],
            Unimplemented => ["correctable"; 2],
            ResourceExhausted | Aborted => ["unknown"; 2],
            Unknown | Internal | Unavailable | DataLoss => ["unknown", "none"],
            Cancelled | DeadlineExceeded => ["unknown"; 2],
            Ok => unreachable!(),
        };
        let fates = [fate(&caller, code).await, fate(&rolling_back, code).await];
        assert_eq!(fates, expected, "{code:?}");
    }
}

#[tokio::test]
async fn a_200_without_a_grpc_status_is_not_a_success() {
    let app = App::with(&layer(), |_, _| async { framed(&amount(1)) });
    let caller = Caller::new(serve(app.router.clone()).await);
    caller.raw(raw_charge("a", framed(&amount(100)))).await;
    assert_eq!(caller.gist(charge("a")).await, "Unknown RECONCILE_REQUIRED");
}

#[tokio::test]
async fn a_handler_can_say_that_a_failure_had_no_effect_up_to_the_failure_limit() {
    let (_, caller) = start(&layer().failure_limit(2, secs(600))).await;
    let failing = || charge("a").with("x-fail", Code::Unavailable as i32).with("x-no-effect", 1);
    assert_eq!(caller.gist(failing()).await, "Unavailable ran");
    assert_eq!(caller.gist(failing()).await, "Unavailable ran");
    let brake = caller.charge(failing()).await.unwrap_err();
    assert_eq!(failure(&brake), "ResourceExhausted LIMIT_REACHED");
    assert!(pushback(&brake).is_some_and(|wait| (1001..=600_000).contains(&wait)), "{brake:?}");
}

#[tokio::test]
async fn a_reconciler_answers_with_a_message() {
    let layer = layer().reconciler(
        "charges",
        secs(0),
        for_everything(|record: Record| async move {
            let found = ChargeResponse { id: format!("found_{}", record.key()) };
            Ok(Resolution::Applied(Reply::grpc(found.encode_to_vec())))
        }),
    );
    let (bank, caller) = start(&layer).await;
    assert_eq!(
        caller.gist(charge("a").with("x-fail", Code::Internal as i32)).await,
        "Internal ran"
    );
    assert_eq!(caller.gist(charge("a")).await, "found_a replay");
    assert_eq!(bank.runs(), 1);
}

#[tokio::test]
async fn rejections_are_grpc_in_every_dialect_and_for_every_grpc_content_type() {
    for dialect in [Dialect::default(), Dialect::Ietf, Dialect::Stripe] {
        let (_, caller) = start(&layer().dialect(dialect)).await;
        for media in ["application/grpc+proto", "application/grpc+json", "Application/GRPC; a=b"] {
            let request = raw_charge(&"k".repeat(256), framed(&amount(1)));
            let answer = caller.raw(request.with("content-type", media)).await;
            assert_eq!(failure(&trailers_only(&answer)), "InvalidArgument KEY_INVALID");
            assert_eq!(answer.header("content-type"), Some("application/grpc"));
        }
    }
}
