use std::{collections::HashSet, future::pending, panic::catch_unwind, time::SystemTime};

use tower::service_fn;
use tower_idempotency::client::ErrorKind;

use super::*;
use crate::support::{millis, secs};

/// The wait that follows `answer`; `None` if it is not retried.
async fn wait_after(answer: &str) -> Option<Duration> {
    let script =
        Script::new(&[&answer.replace("code: ", "idempotency-error: IDEMPOTENCY_"), "201"]);
    script.run(&RetryLayer::new(), charge(&[])).await.unwrap();
    script.waits().pop()
}

#[tokio::test(start_paused = true)]
async fn what_may_pass_is_retried() {
    for answer in [
        "reset",
        "500",
        "502",
        "504",
        "429",
        "409 | code: IN_FLIGHT",
        "425 | code: IN_FLIGHT",
        "429 | code: LIMIT_REACHED",
        "503 | code: STORE_UNAVAILABLE",
        "503 | code: OVERLOADED",
        "500 | code: RECONCILE_REQUIRED | retry-after: 1",
        "408 | code: BODY_STALLED | retry-after: 1",
        "408 | code: BODY_STALLED | retry-after: 1 | stripe-should-retry: true",
        "409 | stripe-should-retry: true",
        "409 | retry-after: 1",
        "423 | retry-after: 1",
        "425 | retry-after: 1",
        "503 | idempotent-replayed: false",
    ] {
        assert!(wait_after(answer).await.is_some(), "{answer}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_final_is_not_retried() {
    for answer in [
        "200",
        "303",
        "400",
        "402",
        "408",
        "409",
        "403 | retry-after: 1",
        "409 | code: KEY_REUSED",
        "409 | retry-after: 1 | idempotent-replayed: true",
        "409 | retry-after: 1 | stripe-should-retry: false",
        "503 | code: KEY_REUSED | retry-after: 1 | stripe-should-retry: true",
        "500 | code: RECONCILE_REQUIRED",
        "503 | code: RECONCILE_REQUIRED",
        "500 | code: RESPONSE_NOT_STORED",
        "500 | code: FINGERPRINT_CHANGED",
        "500 | code: OF_A_LATER_VERSION",
        "500 | stripe-should-retry: False",
        "400 | stripe-should-retry: true",
        "500 | idempotent-replayed: true",
    ] {
        assert_eq!(wait_after(answer).await, None, "{answer}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_backoff_doubles_from_200_ms_to_its_cap_with_jitter() {
    let mut schedules = HashSet::new();
    for _ in 0..20 {
        let script = Script::new(&["503"]);
        let response = script.run(&RetryLayer::new().max_attempts(9), charge(&[])).await.unwrap();
        assert_eq!((response.status().as_u16(), receipt(&response).attempts()), (503, 9));
        let backoffs = [200, 400, 800, 1600, 3200, 6400, 10_000, 10_000].map(millis);
        for (wait, backoff) in script.waits().into_iter().zip(backoffs) {
            assert!((backoff..=backoff * 3 / 2).contains(&wait), "{wait:?} for {backoff:?}");
        }
        schedules.insert(script.waits());
    }
    assert_eq!(schedules.len(), 20);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_the_least_wait() {
    for (value, least) in [
        ("7", secs(7)),
        (" 60 ", secs(60)),
        ("1.5", millis(1500)),
        ("Sun, 06 Nov 1994 08:49:37 GMT | date: Sun, 06 Nov 1994 08:49:07 GMT", secs(30)),
        ("Sun, 06 Nov 1994 08:49:37 GMT", millis(200)),
        ("0", millis(200)),
        ("-5", millis(200)),
        ("NaN", millis(200)),
        ("soon", millis(200)),
    ] {
        let wait = wait_after(&format!("429 | retry-after: {value}")).await.unwrap();
        assert!((least..=least + millis(100)).contains(&wait), "{wait:?} for {value}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_very_long_retry_after_goes_to_the_caller() {
    let tomorrow = httpdate::fmt_http_date(SystemTime::now() + secs(86_400));
    for value in ["61", &"9".repeat(400), &tomorrow] {
        assert_eq!(wait_after(&format!("503 | retry-after: {value}")).await, None, "{value}");
    }
    let script = Script::new(&["503 | retry-after: 61", "201"]);
    let patient = RetryLayer::new().max_retry_after(Duration::MAX);
    assert_eq!(script.run(&patient, charge(&[])).await.unwrap().status(), 201);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_hangs_is_timed_out_and_retried() {
    let hangs = service_fn(|_| pending::<Result<Response<()>, &'static str>>());
    let client = RetryLayer::new().attempt_timeout(secs(3)).max_attempts(2).layer(hangs);
    let error = client.oneshot(charge(&[b"k"])).await.unwrap_err();
    assert_eq!((error.kind(), error.attempts(), error.key()), (ErrorKind::TimedOut, 2, Some("k")));
}

#[tokio::test(start_paused = true)]
async fn clones_share_a_budget_that_requests_and_time_refill() {
    let attempts = async |layer: &RetryLayer| {
        let result = Script::new(&["reset"]).run(&layer.clone(), charge(&[])).await;
        result.unwrap_err().attempts()
    };
    let quick = RetryLayer::new().backoff(millis(1), millis(1)).max_attempts(100);

    let by_requests = quick.clone().budget(0, 7);
    for request in 1..=14 {
        assert_eq!(attempts(&by_requests).await, if request % 7 == 0 { 2 } else { 1 });
    }

    let by_time = quick.budget(1, 1000);
    assert_eq!([attempts(&by_time).await, attempts(&by_time).await], [11, 1]);
    tokio::time::sleep(secs(12)).await;
    assert_eq!(attempts(&by_time).await, 11);
}

#[test]
fn a_nonsensical_setting_is_refused_when_it_is_set() {
    let settings: [fn(RetryLayer) -> RetryLayer; 8] = [
        |layer| layer.key_header("not a name"),
        |layer| layer.max_attempts(0),
        |layer| layer.attempt_timeout(secs(0)),
        |layer| layer.backoff(secs(0), secs(1)),
        |layer| layer.backoff(secs(2), secs(1)),
        |layer| layer.max_retry_after(secs(0)),
        |layer| layer.budget(1, 0),
        |layer| layer.budget(1, u32::MAX),
    ];
    for (index, set) in settings.into_iter().enumerate() {
        assert!(catch_unwind(|| set(RetryLayer::new())).is_err(), "setting {index}");
    }
}
