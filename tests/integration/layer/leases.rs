//! Owners that are slow, cut off or dead.

use axum::extract::Request;
use tokio::time::sleep;
use tower_idempotency::{Attempt, Doubt, MemoryStore, NoteError, Resolution, operator::State};

use crate::support::*;

on_every_store! {
    async fn a_handler_that_outlives_its_first_lease_keeps_its_key(store) {
        let layer = layer(store).lease(secs(4));
        let (app, gate) = App::gated(&layer);
        let first = tokio::spawn(app.send(keyed("k")));
        gate.reached_by(1).await;
        sleep(millis(4500)).await;
        assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
        gate.open();
        assert_eq!(first.await.unwrap().gist(), "201 ran");
    }

    async fn a_dead_owners_key_becomes_unknown_and_outlives_the_retention(store) {
        let (link, layer) = (Faulty::new(store.clone()), layer(store).retention(millis(100)));
        let (owner, gate) = App::gated(&crate::support::layer(link.clone()).lease(secs(2)).retention(millis(100)));
        let _first = tokio::spawn(owner.send(keyed("k")));
        gate.reached_by(1).await;
        link.always(Fault::Hang);

        let app = App::new(&layer);
        let after_lease = eventually("the lease lapse", async || {
            Some(app.gist(keyed("k")).await).filter(|gist| gist != "429 IN_FLIGHT")
        });
        assert_eq!(after_lease.await, "500 RECONCILE_REQUIRED");
        sleep(millis(300)).await;
        layer.engine().operator().purge().await.unwrap();
        assert_eq!((app.gist(keyed("k")).await.as_str(), app.runs()), ("500 RECONCILE_REQUIRED", 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_cannot_renew_stops_before_others_see_its_lease_lapse() {
    let store = MemoryStore::new();
    let operator = layer(store.clone()).engine().operator();
    for (key, fault) in [("refused", Fault::Refuse), ("hung", Fault::Hang)] {
        for (opens_at, goes_on) in [(26_900, 1), (27_100, 0)] {
            let (link, key) = (Faulty::new(store.clone()), format!("{key} {opens_at}"));
            let (app, gate) = App::gated(&layer(link.clone()));
            let first = tokio::spawn(app.send(keyed(&key)));
            gate.reached_by(1).await;
            link.always(fault);
            sleep(millis(opens_at)).await;
            assert_eq!(
                operator.record("acme", &key).await.unwrap().unwrap().state(),
                State::InFlight
            );
            gate.open();
            let expected = if goes_on == 1 { "201 ran" } else { "500 RECONCILE_REQUIRED" };
            assert_eq!((first.await.unwrap().gist().as_str(), gate.passed()), (expected, goes_on));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_never_wakes_is_stopped_when_its_lease_lapses() {
    let link = Faulty::new(MemoryStore::new());
    let (app, gate) = App::gated(&layer(link.clone()));
    let first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Refuse);
    sleep(secs(28)).await;
    assert!(first.is_finished());
    let renewals = link.calls().len();
    assert!((10..40).contains(&renewals), "{renewals}");
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_three_times_in_its_length_through_passing_faults() {
    let link = Faulty::new(MemoryStore::new());
    let (app, gate) = App::gated(&layer(link.clone()));
    let first = tokio::spawn(app.send(keyed("k")));
    sleep(secs(95)).await;
    assert_eq!(link.calls().into_iter().filter(|&call| call == Call::Renew).count(), 9);
    for fault in [Fault::Refuse, Fault::LoseReply, Fault::Hang, Fault::Repeat] {
        link.next(Call::Renew, fault);
    }
    sleep(secs(100)).await;
    assert!(link.has_struck());
    assert_eq!(app.gist(keyed("k")).await, "429 IN_FLIGHT");
    gate.open();
    assert_eq!(first.await.unwrap().gist(), "201 ran");
    link.calls();
    sleep(secs(100)).await;
    assert_eq!(link.calls(), []);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_stopped_at_the_run_timeout() {
    let layer = layer(MemoryStore::new());
    let (app, gate) = App::gated(&layer);
    let first = tokio::spawn(app.send(keyed("k")));
    sleep(secs(599)).await;
    assert!(!first.is_finished());
    sleep(secs(2)).await;
    gate.open();
    assert_eq!(
        (first.await.unwrap().gist().as_str(), gate.passed()),
        ("500 RECONCILE_REQUIRED", 0)
    );
    let record = layer.engine().operator().record("acme", "k").await.unwrap().unwrap();
    assert_eq!(record.doubt(), Some(Doubt::TimedOut));
}

/// A handler that holds its thread past its lease, as a pause would, and meanwhile lets others act.
fn frozen(store: &MemoryStore, status: u16, meanwhile: fn(MemoryStore)) -> App {
    let store = store.clone();
    App::with(&layer(store.clone()).lease(secs(1)), move |_, _| {
        std::thread::sleep(millis(1100));
        let store = store.clone();
        std::thread::spawn(move || meanwhile(store)).join().unwrap();
        std::future::ready(http::StatusCode::from_u16(status).unwrap())
    })
}

#[tokio::test]
async fn a_late_owner_commits_if_nobody_has_touched_its_record() {
    let store = MemoryStore::new();
    assert_eq!(frozen(&store, 202, drop).gist(keyed("k")).await, "202 ran");
    assert_eq!(App::new(&layer(store)).gist(keyed("k")).await, "202 replay");
}

#[tokio::test]
async fn a_stale_owner_can_neither_commit_nor_free_the_key() {
    #[tokio::main(flavor = "current_thread")]
    async fn rerun(store: MemoryStore) {
        let layer = layer(store);
        let operator = layer.engine().operator();
        let version = operator.record("acme", "k").await.unwrap().unwrap().version();
        operator.resolve("acme", "k", version, Resolution::NotApplied).await.unwrap();
        assert_eq!(App::new(&layer).gist(keyed("k")).await, "201 ran");
    }

    for late_status in [202, 400] {
        let store = MemoryStore::new();
        assert_eq!(
            frozen(&store, late_status, rerun).gist(keyed("k")).await,
            "500 RECONCILE_REQUIRED"
        );
        assert_eq!(App::new(&layer(store)).gist(keyed("k")).await, "201 replay");
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_whose_record_is_taken_learns_of_it_and_stops() {
    use tower_idempotency::{
        Store,
        store::{RecordId, Version, Write},
    };
    let store = MemoryStore::new();
    let (id, gate) = (RecordId::new("", "acme", "k").unwrap(), Gate::new());
    let (sender, mut attempts) = tokio::sync::mpsc::unbounded_channel();
    let held = gate.clone();
    let app = App::with(&layer(store.clone()), move |_, request: Request| {
        sender.send(request.extensions().get::<Attempt>().unwrap().clone()).unwrap();
        held.pass()
    });
    let first = tokio::spawn(app.send(keyed("k")));
    let attempt = attempts.recv().await.unwrap();
    let version = store.read(&id).await.unwrap().unwrap().version();
    let theirs = Write::unsettled("another's".into(), Version::from_bits(1));
    let _applied = store.replace(&id, version, &theirs).await.unwrap();

    assert!(matches!(attempt.save_note("mine").await, Err(NoteError::AttemptOver)));
    gate.open();
    assert_eq!(
        (first.await.unwrap().gist().as_str(), gate.passed()),
        ("500 RECONCILE_REQUIRED", 0)
    );
    assert_eq!(store.read(&id).await.unwrap().unwrap().bytes(), "another's");
}
