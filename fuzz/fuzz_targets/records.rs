//! Plants any bytes as a record, or as a record's reply. Nothing panics, an unreadable record runs
//! nothing, and what can be read can be rewritten and read again.

#![no_main]

use bytes::Bytes;
use http::Request;
use libfuzzer_sys::fuzz_target;
use tower::ServiceExt;
use tower_idempotency::{
    IdempotencyLayer, KeyRing, MemoryStore, Record, Resolution, Scope, Store, headers,
    operator::{Filter, State, StepState},
    store::{RecordId, Version, Write},
};
use tower_idempotency_fuzz::{block_on, send};

/// The first byte of the field that lets a corrected request run after a refusal.
const CORRECTABLE: u8 = 30 << 3;

fuzz_target!(|data: &[u8]| {
    let Some((&mode, data)) = data.split_first() else { return };
    let request = || {
        let request = Request::post("/").header(headers::IDEMPOTENCY_KEY, "k");
        match mode & 4 {
            0 => request.body(Bytes::new()),
            _ => request.header("content-type", "application/grpc").body(vec![0; 5].into()),
        }
        .unwrap()
    };
    block_on(async {
        let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant());
        let (store, operator) = (layer.store(), layer.engine().operator());
        let id = RecordId::new("", "", "k").unwrap();
        send(&layer, request()).await;
        let real = store.read(&id).await.unwrap().unwrap();

        // A later field wins, so appending to a real record gets past its fingerprint.
        let reply_header = [13 << 3 | 2, data.len() as u8 | 0x80, (data.len() >> 7) as u8];
        let bytes = match mode & 3 {
            0 => data.to_vec(),
            1 => [real.bytes(), data].concat(),
            _ => [&real.bytes()[..], &reply_header, data].concat(),
        };
        let version = Version::from_bits(1);
        let planted = Write::unsettled(bytes.into(), version);
        let _applied = store.replace(&id, real.version(), &planted).await;

        let read = operator.record("", "k").await;
        let listing = operator.records(Filter::new()).await.unwrap();
        assert_eq!(listing.unreadable().len(), usize::from(read.is_err()));
        let may_run = match &read {
            Ok(Some(record)) if record.state() == State::Committed => data.contains(&CORRECTABLE),
            Ok(Some(record)) => record.state() == State::Failed,
            Ok(None) => true,
            Err(_) => false,
        };
        let answer = send(&layer, request()).await;
        let is_ours =
            [headers::IDEMPOTENCY_ERROR, headers::IDEMPOTENCY_STATE, headers::IDEMPOTENT_REPLAYED];
        assert!(may_run || is_ours.iter().any(|name| answer.headers().contains_key(name)));

        let Ok(Some(before)) = read else { return };
        // A planted outline, caller or reply reaches these. The request may run as a correction and seal its
        // record, so it gets a copy.
        let json = Request::post("/").header(headers::IDEMPOTENCY_KEY, "k");
        let json =
            json.header("content-type", "application/json").body(r#"{"a":[1]}"#.into()).unwrap();
        let copy = MemoryStore::new();
        let _applied = copy.insert(&id, &planted).await;
        let naming = IdempotencyLayer::new(copy, Scope::single_tenant())
            .keyed_fingerprints(KeyRing::new([[7; 32]]).unwrap())
            .name_differing_fields(8);
        send(&naming, json).await;
        let status = Request::get("/k").body(()).unwrap();
        assert!(
            layer
                .key_status()
                .oneshot(status)
                .await
                .unwrap()
                .headers()
                .contains_key("cache-control")
        );
        if operator.resolve("", "k", version, Resolution::NotApplied).await.is_ok() {
            let after = operator.record("", "k").await.unwrap().unwrap();
            assert_eq!(facts(&after), facts(&before));
            // Whatever an operator says, a step that has had its effect stands.
            let has_lost_a_value =
                after.steps().iter().any(|it| it.state() == StepState::ValueLost);
            assert!(
                matches!(after.state(), State::Failed | State::Interrupted) || has_lost_a_value
            );
        } else if before.state() == State::Committed {
            operator.redact("", "k").await.unwrap();
            let after = operator.record("", "k").await.unwrap().unwrap();
            assert_eq!((after.state(), after.is_redacted()), (State::Committed, true));
        }
    });
});

fn facts(record: &Record) -> String {
    let names = (record.method(), record.path(), record.note(), record.reconciler());
    let finished = record.steps().iter().filter(|step| step.state() == StepState::Finished);
    let added = (record.request_id(), finished.map(|step| step.name()).collect::<Vec<_>>());
    format!("{:?}", (names, added, record.fingerprint(), record.recorded_at(), record.attempts()))
}
