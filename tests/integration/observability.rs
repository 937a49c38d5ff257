//! Spans and metrics.

use tower_idempotency::{Attempt, MemoryStore};
use tracing::Instrument;

use crate::support::*;

#[tokio::test]
async fn each_keyed_request_has_a_span_with_its_verdict_inside_the_callers() {
    let logs = Logs::capture();
    let app = App::with(&layer(MemoryStore::new()), async |_, _| tracing::info!("charging"));
    for request in [keyed("k\"=1"), keyed("k\"=1"), keyed("k\"=1").carrying("other"), post("/", "")]
    {
        app.send(request).instrument(tracing::info_span!("caller")).await;
    }
    let span = |verdict, reason| {
        format!(
            r#"caller:idempotency{{scope="acme" key="k\"=1" verdict="{verdict}" reason="{reason}"}}"#
        )
    };
    assert_eq!(logs.lines_with(&[&span("replay_safe", "no_record"), "charging"]).len(), 1);
    assert_eq!(logs.lines_with(&[&span("replay_stored", "committed"), "decided"]).len(), 1);
    assert_eq!(
        logs.lines_with(&[&span("reject_conflict", "key_reused"), "IDEMPOTENCY_KEY_REUSED"]).len(),
        1
    );
    assert_eq!(logs.lines_with(&["caller: ", "charging"]).len(), 1);
}

/// A layer and a handler whose second step fails in its first attempt.
fn orders() -> App {
    App::with(&layer(MemoryStore::new()).resumable(), async |_, request: axum::extract::Request| {
        let attempt = request.extensions().get::<Attempt>().cloned().unwrap();
        let steps = attempt.steps();
        let ship = async |_: &str| {
            tracing::info!("shipping");
            if attempt.number() == 1 { Err(http::StatusCode::BAD_GATEWAY) } else { Ok(()) }
        };
        steps.repeatable("reserve item-17", async |_| Ok::<_, http::StatusCode>(())).await?;
        steps.repeatable("ship", ship).await.map(|()| http::StatusCode::CREATED)
    })
}

#[tokio::test]
async fn a_resumed_attempt_names_the_first_requests_trace() {
    let (logs, app) = (Logs::capture(), orders());
    let [first, second] =
        ["a1", "b2"].map(|it| format!("00-{}-{}-01", it.repeat(16), it.repeat(8)));
    assert_eq!(app.gist(keyed("k").with("traceparent", &first)).await, "502 ran");
    assert_eq!(app.gist(keyed("k").with("traceparent", &second)).await, "201 ran");
    for attempt in ["number=1".to_owned(), format!("number=2 first_traceparent={first}")] {
        let spans = format!(r#"attempt{{{attempt}}}:step{{name="ship" kind="repeatable"}}"#);
        assert_eq!(logs.lines_with(&[&spans, "shipping"]).len(), 1, "{spans}");
    }
}

#[cfg(feature = "metrics")]
mod metrics_feature {
    use tower_idempotency::{
        Record, Reply, Resolution, Store,
        store::{RecordId, Version, Write},
    };

    use super::*;
    use crate::series::Series;

    #[tokio::test]
    async fn steps_are_timed_by_route_under_labels_that_cannot_grow_without_bound() {
        let series = Series::default();
        let _recording = metrics::set_default_local_recorder(&series);
        let app = orders();
        for number in 0..200 {
            for _ in 0..2 {
                app.send(keyed(&number.to_string()).at(&format!("/orders/{number}"))).await;
            }
        }
        let count = |rest| series.get(&format!("step_seconds route=POST /orders/0 {rest}"));
        let rests =
            ["step=reserve state=finished", "step=ship state=begun", "step=ship state=finished"];
        assert_eq!(rests.map(count), [1; 3]);
        assert_eq!(series.get("step_seconds route=other step=other state=begun"), 200 - 64);
        let names = series.0.lock().unwrap();
        assert_eq!(names.keys().filter(|name| name.contains("step_seconds")).count(), 64 * 3 + 2);
    }

    #[test]
    fn the_alert_rules_name_only_metrics_that_the_crate_reports() {
        let source = include_str!("../../src/engine/telemetry/mod.rs");
        let rules = include_str!("../../prometheus/alerts.yml");
        let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let names: Vec<_> = words.filter(|word| word.starts_with("idempotency_")).collect();
        assert!(!names.is_empty());
        for name in names {
            assert!(source.contains(&format!("\"{name}\"")), "{name}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn verdicts_store_calls_lost_leases_and_the_backlog_are_counted() {
        let series = Series::default();
        let _recording = metrics::set_default_local_recorder(&series);
        let link = Faulty::new(MemoryStore::new());
        let layer = layer(link.clone()).reconciler(
            "r",
            secs(0),
            for_everything(async |record: Record| match record.key() {
                "secret-applied" => Ok(Resolution::Applied(Reply::http(http::Response::new("")))),
                "secret-not" | "secret-not-either" => Ok(Resolution::NotApplied),
                _ => Ok(Resolution::StillUnknown),
            }),
        );
        let app = App::new(&layer);
        for request in
            [keyed("secret"), keyed("secret"), keyed("secret"), keyed("secret").carrying("1")]
        {
            app.send(request).await;
        }
        assert_eq!(series.get("store_seconds operation=insert"), 4);
        let failing = App::with(&layer, async |_, _| http::StatusCode::BAD_GATEWAY);
        for key in ["secret-applied", "secret-not", "secret-not-either", "secret-open"] {
            failing.send(keyed(key)).await;
        }
        let garbage = Write::unsettled("garbage".into(), Version::from_bits(1));
        let _applied =
            link.insert(&RecordId::new("", "acme", "secret-bad").unwrap(), &garbage).await;

        let (cut_off, gate) = App::gated(&layer);
        let stopped = tokio::spawn(cut_off.send(keyed("secret-lost")));
        gate.reached_by(1).await;
        link.always(Fault::Refuse);
        stopped.await.unwrap();
        link.always(None);
        layer.drain().await;
        tokio::spawn(layer.engine().sweep(secs(10)));
        tokio::time::sleep(secs(1)).await;

        for (name, expected) in [
            ("decisions_total verdict=replay_safe reason=no_record", 6),
            ("decisions_total verdict=replay_stored reason=committed", 2),
            ("decisions_total verdict=reject_conflict reason=key_reused", 1),
            ("rejections_total code=IDEMPOTENCY_RECONCILE_REQUIRED", 1),
            ("attempts_total effect=committed", 1),
            ("attempts_total effect=unknown", 5),
            ("lost_leases_total", 1),
            ("reconciliations_total answer=applied", 1),
            ("reconciliations_total answer=not_applied", 2),
            ("reconciliations_total answer=still_unknown", 2),
            ("unreadable_records_total", 1),
            ("unknown_records namespace=", 2f64.to_bits()),
        ] {
            assert_eq!(series.get(name), expected, "{name}");
        }
        assert!(series.get("store_errors_total operation=replace") > 0);
        assert!(
            series
                .0
                .lock()
                .unwrap()
                .keys()
                .all(|name| !name.contains("secret") && !name.contains("acme"))
        );
    }
}
