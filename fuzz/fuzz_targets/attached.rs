//! Plants any bytes in an operation that waits: in its record, in its signal's slot, or in a part of its
//! journal. Whatever is then done with the operation, nothing panics or hangs, and nothing runs without
//! the parts that it needs.

#![no_main]

use std::{
    convert::Infallible,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use libfuzzer_sys::fuzz_target;
use prost_reflect::prost::encoding::{
    WireType, decode_key, decode_varint, encode_key, encode_varint,
};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    Attempt, IdempotencyLayer, KeepRequests, MemoryStore, Reply, Resolution, Steps, Store,
    operator::{Filter, State},
    store::{Query, RecordId, Version, Write},
};
use tower_idempotency_fuzz::{keyed, layer};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);

/// The field of a record, and of a part, that holds a journal.
const JOURNAL: u32 = 19;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    SmallRecord,
    RecordWithParts,
    Slot,
    FirstStep,
    KeptRequest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Damage {
    Replace,
    Append,
    /// Adds fields to the journal, where the frame around it would hide them.
    ExtendJournal,
    CutShort,
    Remove,
}

fuzz_target!(|input: &[u8]| {
    use {Damage::*, Place::*};

    let Some((&[place, damage, a, b, c, d], data)) = input.split_first_chunk() else { return };
    let place =
        [SmallRecord, RecordWithParts, Slot, FirstStep, KeptRequest][usize::from(place % 5)];
    let damage = [Replace, Append, ExtendJournal, CutShort, Remove][usize::from(damage % 5)];
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        timeout(HOUR, run(place, damage, data, [a, b, c, d])).await.expect("nothing hangs");
    });
});

async fn run(place: Place, damage: Damage, data: &[u8], actions: [u8; 4]) {
    let app = App::new(!matches!(place, Place::SmallRecord | Place::Slot));
    let operator = app.layer.engine().operator();
    app.send().await;
    let record = operator.record("", "k").await.unwrap().unwrap();
    assert_eq!((record.state(), app.runs()), (State::Waiting, 1));

    let is_spoilt = plant(app.layer.store(), place, damage, data).await;
    // An operator sees the steps of all parts or of none, and "charge" is in one that is intact.
    let lacks_steps = place == Place::FirstStep && {
        let record = operator.record("", "k").await.unwrap().unwrap();
        let lacks_steps = record.steps().iter().all(|step| step.name() != "charge");
        assert!(lacks_steps || !is_spoilt);
        lacks_steps
    };

    let _finisher = app.spawn_finisher();
    let mut has_retried = false;
    for action in actions.into_iter().flat_map(|byte| [byte >> 4, byte & 15]) {
        if action < 3 {
            has_retried = true;
            app.send().await;
        } else {
            app.act(action).await;
        }
        // A client brings its own request.
        let lacks_request = place == Place::KeptRequest && is_spoilt && !has_retried;
        assert!(app.runs() == 1 || !(lacks_steps || lacks_request));
    }
    if let Ok(Some(record)) = operator.record("", "k").await {
        _ = operator.forget("", "k", record.version()).await;
    }
}

/// Gives whether a part that has been damaged in this way is sure to be missing or unreadable.
async fn plant(store: &MemoryStore, place: Place, damage: Damage, data: &[u8]) -> bool {
    let is_there = |id: &RecordId| match (place, id.attachment()) {
        (Place::SmallRecord | Place::RecordWithParts, None) | (Place::Slot, Some("signal")) => true,
        (Place::FirstStep, Some(name)) => name.ends_with("-1"),
        (Place::KeptRequest, Some(name)) => name.ends_with("-0"),
        _ => false,
    };
    let all =
        store.list(&Query::new("", None, NonZeroUsize::new(16).unwrap()).unwrap()).await.unwrap();
    let (id, entry) = all.entries().iter().find(|(id, _)| is_there(id)).expect("it was written");
    let real = &entry.bytes()[..];
    let (bytes, is_spoilt) = match damage {
        Damage::Replace => (data.to_vec(), data.first() != real.first()),
        Damage::Append => ([real, data].concat(), !data.is_empty()),
        Damage::ExtendJournal => (with_longer_journal(real, data), false),
        Damage::CutShort => (real[..real.len().saturating_sub(data.len() + 1)].to_vec(), true),
        Damage::Remove => {
            _ = store.remove(id, entry.version()).await.unwrap();
            return true;
        }
    };
    let write = Write::unsettled(bytes.into(), Version::from_bits(1));
    _ = store.replace(id, entry.version(), &write).await.unwrap();
    is_spoilt
}

fn with_longer_journal(real: &[u8], more: &[u8]) -> Vec<u8> {
    let (mut out, mut input) = (real[..1].to_vec(), &real[1..]);
    while !input.is_empty() {
        let ((field, kind), number) =
            (decode_key(&mut input).unwrap(), decode_varint(&mut input).unwrap());
        let length = if kind == WireType::LengthDelimited { number as usize } else { 0 };
        let more = if field == JOURNAL { more } else { &[] };
        encode_key(field, kind, &mut out);
        encode_varint(number + more.len() as u64, &mut out);
        out.extend_from_slice(input.split_off(..length).unwrap());
        out.extend_from_slice(more);
    }
    out
}

#[derive(Clone)]
struct App {
    layer: IdempotencyLayer<MemoryStore>,
    /// Whether its request and its first two steps each take a part.
    is_large: bool,
    runs: Arc<AtomicUsize>,
}

impl App {
    fn new(is_large: bool) -> Self {
        let layer =
            layer().resumable().takes_steps("POST /p.S/M").keep_requests(KeepRequests::new());
        Self { layer, is_large, runs: Arc::default() }
    }

    fn runs(&self) -> usize {
        self.runs.load(Relaxed)
    }

    async fn send(&self) {
        let request = keyed("text/plain", &vec![b'x'; if self.is_large { 33_000 } else { 1 }]);
        let app = self.clone();
        let handler = service_fn(move |request| app.handle(request));
        self.layer.layer(handler).oneshot(request.map(Full::new)).await.unwrap();
    }

    fn spawn_finisher(&self) -> tokio::task::JoinHandle<()> {
        let app = self.clone();
        let handler = service_fn(move |request| app.handle(request));
        tokio::spawn(self.layer.finisher(self.layer.layer(handler), SECOND))
    }

    fn handle<B>(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<Full<Bytes>>, Infallible>> + use<B> {
        self.runs.fetch_add(1, Relaxed);
        let steps = request.extensions().get::<Attempt>().expect("a keyed request").steps();
        pay(steps, if self.is_large { 8_200 } else { 1 })
    }

    /// Any of these may be refused.
    async fn act(&self, action: u8) {
        let engine = self.layer.engine();
        let operator = engine.operator();
        let record = operator.record("", "k").await.ok().flatten();
        let version = record.map_or(Version::from_bits(1), |record| record.version());
        match action {
            3 | 4 => _ = engine.signal("", "confirm", "t", &action).await,
            5 => _ = engine.cancel("", "k").await,
            6 => _ = operator.cancel("", "k", version).await,
            7 => _ = operator.resume("", "k").await,
            8 => _ = operator.resolve("", "k", version, Resolution::NotApplied).await,
            9 => {
                let applied = Resolution::Applied(Reply::value(&"x").unwrap());
                _ = operator.resolve_step("", "k", version, "reserve", applied).await;
            }
            10 => {
                for signal in operator.late_signals(8).await.unwrap() {
                    _ = operator.dismiss(&signal).await;
                }
            }
            11 => _ = operator.redact_scope("").await,
            12 => _ = operator.records(Filter::new()).await.unwrap(),
            // The finisher's turn. The longer one takes in a repair.
            13 | 14 => sleep(3 * SECOND).await,
            _ => sleep(70 * SECOND).await,
        }
    }
}

async fn pay(steps: Steps, size: usize) -> Result<Response<Full<Bytes>>, Infallible> {
    for (name, size) in [("reserve", size), ("charge", size), ("notify", 1)] {
        steps.once(name, async move |_| Ok::<_, Infallible>("x".repeat(size))).await?;
        steps.needs_no_undo(name);
    }
    steps.wait::<u8>("confirm", "t", HOUR).await;
    Ok(Response::default())
}
