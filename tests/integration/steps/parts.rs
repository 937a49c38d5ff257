//! A large journal is written once, and its parts live and end with their record.

use std::num::NonZeroUsize;

use futures_util::FutureExt;
use tokio::time::sleep;
use tower_idempotency::{
    KeepRequests, Reply, Resolution, async_trait,
    store::{Entry, Page, Query, RecordId, StoreError, Version, Write, Written},
};

use super::{
    many_items::{assert_each_once, pay, sellers},
    *,
};

/// Enough for a few parts.
const SELLERS: u32 = 400;

fn keeping<S: Store>(store: S) -> IdempotencyLayer<S> {
    layer(store).resumable().keep_requests(KeepRequests::new())
}

/// A request that is too large to stay in its record.
fn large() -> Request {
    keyed("k").carrying(format!("{:?}", "secret".repeat(20_000)))
}

/// Pays everyone, and then fails in its first `failures` runs.
fn payout<S: Store>(layer: &IdempotencyLayer<S>, calls: &Calls, failures: usize) -> App {
    app(layer, calls, move |run, steps, calls| async move {
        let item = async |steps, (seller, ())| pay(&steps, &calls, seller, true).await;
        let paid = steps.each("pay", sellers(0..SELLERS), 50, item).await?;
        fail_if(run <= failures).map(|()| format!("{} {}", paid[0], paid.len()))
    })
}

async fn parts(store: &impl Store) -> Vec<(RecordId, Entry)> {
    let (mut parts, mut cursor) = (Vec::new(), None);
    loop {
        let query = Query::new("", None, NonZeroUsize::new(100).unwrap()).unwrap();
        let page = store.list(&query.with_cursor(cursor)).await.unwrap();
        parts.extend(page.entries().iter().filter(|(id, _)| id.attachment().is_some()).cloned());
        cursor = page.next().map(Vec::from);
        if cursor.is_none() {
            return parts;
        }
    }
}

async fn version<S: Store>(layer: &IdempotencyLayer<S>) -> Version {
    layer.engine().operator().record("acme", "k").await.unwrap().unwrap().version()
}

/// An operation that has stopped with all its parts in the store.
async fn interrupted<S: Store>(layer: &IdempotencyLayer<S>, calls: &Calls) -> App {
    let app = payout(layer, calls, 1);
    assert_eq!(app.send(large()).await.status, 500);
    assert!(parts(layer.store()).await.len() >= 3);
    app
}

on_every_store! {
    async fn the_finisher_reads_the_parts_and_none_is_left_at_the_end(store) {
        let (layer, calls) = (keeping(store), Calls::default());
        let app = interrupted(&layer, &calls).await;
        let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
        assert_eq!((record.steps().len(), record.steps()[0].name()), (1 + SELLERS as usize, "pay"));

        let _finisher = tokio::spawn(layer.finisher(app.router.clone(), millis(50)));
        eventually("the end", async || parts(layer.store()).await.is_empty().then_some(())).await;
        assert_eq!((app.gist(large()).await.as_str(), app.runs()), ("200 replay", 2));
        assert_each_once(&calls, SELLERS as usize);
    }

    async fn whatever_an_operator_ends_takes_its_parts_along(store) {
        let layer = keeping(store);
        let operator = layer.engine().operator();
        for way in ["forget", "erase", "resolve"] {
            interrupted(&layer, &Calls::default()).await;
            let version = version(&layer).await;
            let applied = Resolution::Applied(Reply::json(StatusCode::OK, &1).unwrap());
            match way {
                "forget" => operator.forget("acme", "k", version).await.unwrap(),
                "erase" => assert_eq!(operator.erase_scope("acme").await.unwrap().changed, 1),
                _ => operator.resolve("acme", "k", version, applied).await.unwrap(),
            }
            assert_eq!(parts(layer.store()).await.len(), 0, "{way}");
        }
    }

    async fn a_missing_or_damaged_part_runs_nothing(store) {
        let (layer, calls) = (keeping(store.clone()), Calls::default());
        let app = interrupted(&layer, &calls).await;
        let is_of_steps = |(id, _): &(RecordId, Entry)| id.as_str().ends_with("-2");
        let (id, entry) = parts(&store).await.into_iter().find(is_of_steps).unwrap();
        let whole = Write::unsettled(entry.bytes().clone(), Version::from_bits(1));
        let cut = Write::unsettled(entry.bytes().slice(..1000), Version::from_bits(2));

        let _ = store.replace(&id, entry.version(), &cut).await.unwrap();
        assert!(app.send(large()).await.message().contains("unreadable"));
        let _ = store.remove(&id, cut.version()).await.unwrap();
        assert!(app.send(large()).await.message().contains("unreadable"));
        assert_eq!((app.runs(), state(&layer).await), (1, Some(State::Interrupted)));

        let _ = store.insert(&id, &whole).await.unwrap();
        assert_eq!(app.gist(large()).await, "200 ran");
        assert_each_once(&calls, SELLERS as usize);
    }
}

#[cfg(feature = "sealing")]
on_every_store! {
    async fn parts_are_sealed_and_resealed(store) {
        let ring = |keys: &[u8]| tower_idempotency::KeyRing::new(keys.iter().map(|&it| [it; 32])).unwrap();
        let under = |keys: &[u8]| keeping(store.clone()).seal(ring(keys));
        let calls = Calls::default();
        interrupted(&under(&[1]), &calls).await;
        let sealed = parts(&store).await;
        for (_, entry) in &sealed {
            let text = String::from_utf8_lossy(entry.bytes());
            assert!(!text.contains("secret") && !text.contains("transfer"));
        }
        let tally = under(&[2, 1]).engine().operator().reseal().await.unwrap();
        assert_eq!((tally.changed, tally.kept), (sealed.len() as u64 + 1, 0));

        let layer = under(&[2]);
        let _finisher = tokio::spawn(layer.finisher(payout(&layer, &calls, 0).router, millis(50)));
        eventually("the end", async || parts(&store).await.is_empty().then_some(())).await;
        assert_eq!(state(&layer).await, Some(State::Committed));
        assert_each_once(&calls, SELLERS as usize);
    }
}

#[tokio::test(start_paused = true)]
async fn parts_that_could_not_be_removed_go_with_a_redaction_or_by_recovery() {
    for way in ["redact", "redact_scope", "recovery", "recovery after expiry"] {
        let store = Faulty::new(MemoryStore::new());
        let layer = keeping(store.clone()).retention(secs(10));
        store.next(Call::Remove, Fault::Refuse);
        assert_eq!(payout(&layer, &Calls::default(), 0).gist(large()).await, "200 ran");
        sleep(secs(if way.ends_with("expiry") { 60 } else { 1 })).await;
        assert!(!parts(&store).await.is_empty());
        match way {
            "redact" => layer.engine().operator().redact("acme", "k").await.unwrap(),
            "redact_scope" => drop(layer.engine().operator().redact_scope("acme").await.unwrap()),
            _ => drop(tokio::time::timeout(secs(120), layer.engine().sweep(secs(1))).await),
        }
        assert_eq!(parts(&store).await.len(), 0, "{way}");
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_removes_a_part_that_no_record_points_to_and_no_other() {
    let (layer, calls) = (keeping(MemoryStore::new()), Calls::default());
    let app = interrupted(&layer, &calls).await;
    let needed = parts(layer.store()).await;
    for key in ["k", "never-claimed"] {
        let id = RecordId::new("", "acme", key).unwrap().attached("part-00000000000000aa-0");
        let write = Write::scheduled("x".into(), Version::from_bits(1), Default::default(), None);
        let _ = layer.store().insert(&id.unwrap(), &write).await.unwrap();
    }
    let _ = tokio::time::timeout(secs(300), layer.engine().sweep(secs(1))).await;
    assert_eq!(parts(layer.store()).await.len(), needed.len());
    assert_eq!(app.gist(large()).await, "200 ran");
}

#[tokio::test]
async fn erasing_a_scope_leaves_a_live_claim_its_parts() {
    let (layer, gate) = (keeping(MemoryStore::new()), Gate::new());
    let held = gate.clone();
    let app = app(&layer, &Calls::default(), move |_, steps, _| {
        let passed = held.pass();
        async move { steps.repeatable("wait", async |_| passed.map(Outcome::Ok).await).await }
    });
    let _running = tokio::spawn(app.send(large()));
    gate.reached_by(1).await;
    assert_eq!(layer.engine().operator().erase_scope("acme").await.unwrap().kept, 1);
    assert_eq!(parts(layer.store()).await.len(), 1);
}

#[tokio::test]
async fn an_operator_gives_another_value_to_a_step_in_a_part() {
    let (layer, calls) = (keeping(MemoryStore::new()), Calls::default());
    let app = app(&layer, &calls, async |run, steps, calls| {
        let mut values = Vec::new();
        for step in 0..300 * run.min(2) {
            values.push(once(&steps, &calls, &step.to_string()).await?);
        }
        fail_if(run < 3).map(|()| format!("{:?}", &values[..3]))
    });
    app.send(keyed("k")).await;
    let (operator, version) = (layer.engine().operator(), version(&layer).await);
    let refused = operator.resolve_step("acme", "k", version, "1", Resolution::NotApplied).await;
    assert!(refused.is_err());
    let applied = Resolution::Applied(Reply::value(&77).unwrap());
    operator.resolve_step("acme", "k", version, "1", applied).await.unwrap();
    app.send(keyed("k")).await;
    assert_eq!(app.send(keyed("k")).await.body, "[1, 77, 3]");
    assert_each_once(&calls, 600);
}

#[tokio::test(start_paused = true)]
async fn a_part_whose_write_goes_unanswered_is_sent_again_as_it_was() {
    for fault in [Fault::LoseReply, Fault::Delay, Fault::Refuse] {
        let (store, calls) = (Faulty::new(MemoryStore::new()), Calls::default());
        let faulty = store.clone();
        let app = app(&keeping(store.clone()), &calls, move |run, steps, calls| {
            (0..3).filter(|_| run == 1).for_each(|_| faulty.next(Call::Insert, fault));
            async move {
                let item = async |steps: Steps, (seller, ())| {
                    pay(&steps, &calls, seller, true).await?;
                    // These go on finishing while the part waits.
                    sleep(millis(u64::from(seller) * 10)).await;
                    steps.read("fee", async || Outcome::Ok(seller)).await
                };
                steps.each("pay", sellers(0..SELLERS), 200, item).await.and(fail_if(run == 1))
            }
        });
        app.send(keyed("k")).await;
        store.deliver_late_writes().await;
        assert_eq!((app.gist(keyed("k")).await.as_str(), store.has_struck()), ("200 ran", true));
        assert_each_once(&calls, SELLERS as usize);
    }
}

#[tokio::test]
async fn an_owner_puts_back_the_steps_that_its_store_has_lost() {
    let (layer, calls) = (keeping(MemoryStore::new()), Calls::default());
    let store = layer.store().clone();
    let app = app(&layer, &calls, move |run, steps, calls| {
        let store = store.clone();
        async move {
            let item = async |steps, (seller, ())| pay(&steps, &calls, seller, true).await;
            steps.each("first", sellers(0..SELLERS), 50, item).await?;
            let id = RecordId::new("", "acme", "k").unwrap();
            let record = (id.clone(), store.read(&id).await.unwrap().unwrap());
            for (id, entry) in parts(&store).await.into_iter().chain([record]).filter(|_| run == 1)
            {
                let _ = store.remove(&id, entry.version()).await.unwrap();
            }
            steps.each("then", sellers(SELLERS..2 * SELLERS), 50, item).await.and(fail_if(run == 1))
        }
    });
    assert_eq!([app.gist(large()).await, app.gist(large()).await], ["500 ran", "200 ran"]);
    assert_each_once(&calls, 2 * SELLERS as usize);
    assert_eq!(parts(layer.store()).await.len(), 0);
}

#[tokio::test]
async fn a_claim_that_loses_takes_its_part_away() {
    let (layer, gate) = (keeping(Faulty::new(MemoryStore::new())), Gate::new());
    let layer = layer.takes_steps("POST /v1/charges");
    let held = gate.clone();
    let app = app(&layer, &Calls::default(), move |_, _, _| held.pass());
    // Its headers make it large, so it is claimed without a reading.
    let request = || keyed("k").with("x-memo", "x".repeat(40_000));
    let _running = tokio::spawn(app.send(request()));
    gate.reached_by(1).await;
    layer.store().calls();
    assert_eq!(app.gist(request()).await, "429 IN_FLIGHT");
    eventually("one part", async || (parts(layer.store()).await.len() == 1).then_some(())).await;
    assert!(layer.store().calls().contains(&Call::Remove));
}

/// Counts the bytes that are written.
#[derive(Clone, Default)]
struct Metered(MemoryStore, Arc<Mutex<usize>>);

#[async_trait]
impl Store for Metered {
    async fn read(&self, id: &RecordId) -> Result<Option<Entry>, StoreError> {
        self.0.read(id).await
    }

    async fn insert(&self, id: &RecordId, write: &Write) -> Result<Written, StoreError> {
        *self.1.lock().unwrap() += write.bytes().len();
        self.0.insert(id, write).await
    }

    async fn replace(
        &self,
        id: &RecordId,
        at: Version,
        write: &Write,
    ) -> Result<Written, StoreError> {
        *self.1.lock().unwrap() += write.bytes().len();
        self.0.replace(id, at, write).await
    }

    async fn remove(&self, id: &RecordId, at: Version) -> Result<Written, StoreError> {
        self.0.remove(id, at).await
    }

    async fn list(&self, query: &Query) -> Result<Page, StoreError> {
        self.0.list(query).await
    }

    async fn purge(&self) -> Result<u64, StoreError> {
        self.0.purge().await
    }
}

#[tokio::test]
async fn the_bytes_written_grow_with_the_items_and_a_request_is_written_once() {
    let written = async |items: u32, at_once: usize, request: fn() -> Request| {
        let store = Metered::default();
        let app = app(&keeping(store.clone()), &Calls::default(), move |_, steps, _| async move {
            let item = async |steps: Steps, _| steps.once("pay", async |_| Outcome::Ok(1)).await;
            steps.each("all", sellers(10_000..10_000 + items), at_once, item).await.map(drop)
        });
        assert_eq!(
            [app.gist(request()).await, app.gist(request()).await],
            ["200 ran", "200 replay"]
        );
        *store.1.lock().unwrap()
    };
    let small = || keyed("k");
    let (many, few) = (written(10_000, 32, small).await, written(1_000, 32, small).await);
    assert!(many <= 12 * few, "{many} and {few}");
    let more = written(20, 1, large).await - written(20, 1, small).await;
    assert!((110_000..125_000).contains(&more), "{more}");
}

#[tokio::test]
async fn a_retry_of_a_large_body_only_reads_and_a_small_first_run_does_not() {
    let store = Faulty::new(MemoryStore::new());
    let app = App::new(&layer(store.clone()));
    app.send(keyed("small")).await;
    assert_eq!(store.calls(), [Call::Insert, Call::Settle]);
    app.send(large()).await;
    store.calls();
    assert_eq!((app.gist(large()).await.as_str(), store.calls()), ("201 replay", vec![Call::Read]));
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn transaction_steps_move_to_parts_too() {
    use tower_idempotency::store::sqlx::{self, PgConnection};
    let store = crate::servers::postgres_store().await;
    sqlx::raw_sql("CREATE TABLE credits ()").execute(store.pool()).await.unwrap();
    let app = app(&keeping(store.clone()), &Calls::default(), async |run, steps, _| {
        let credit = async |open: &mut PgConnection| {
            let inserted = sqlx::raw_sql("INSERT INTO credits DEFAULT VALUES").execute(open).await;
            inserted.map(|_| "x".repeat(1000)).map_err(|_| FAILED)
        };
        let item = async |steps: Steps, _| steps.transaction("credit", credit).await;
        steps.each("all", sellers(0..30), 4, item).await.and(fail_if(run == 1))
    });
    app.send(keyed("k")).await;
    assert!(parts(&store).await.len() >= 3);
    assert_eq!(app.gist(keyed("k")).await, "200 ran");
    let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM credits");
    assert_eq!(count.fetch_one(store.pool()).await.unwrap(), 30);
}

#[cfg(feature = "testing")]
#[tokio::test]
async fn the_harness_crashes_around_each_part() {
    let points_with = async |value_size: usize| {
        tower_idempotency::testing::crash_at_every_point(async |run| {
            let (layer, calls) = (keeping(run.store(MemoryStore::new())), Calls::default());
            let app = app(&layer, &calls, move |_, steps, calls| async move {
                let item = async |steps: Steps, (seller, ())| {
                    steps.read("details", async || Outcome::Ok("x".repeat(value_size))).await?;
                    pay(&steps, &calls, seller, true).await
                };
                steps.each("pay", sellers(0..3), 1, item).await.map(drop)
            });
            assert_eq!(run.send(app.router, keyed("k").map(|_| String::new())).await.status(), 200);
            assert_each_once(&calls, 3);
        })
        .await
    };
    assert_eq!(points_with(10_000).await - points_with(1).await, 2 * 3);
}
