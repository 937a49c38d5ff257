//! The operator API.

use std::collections::BTreeSet;

use axum::extract::Request;
use http::StatusCode;
use tower_idempotency::{
    Doubt, Effect, IdempotencyLayer, MemoryStore, Reply, Resolution, Store,
    operator::{Filter, Operator, OperatorError, State},
    store::{RecordId, Version, Write},
};

use crate::support::*;

/// Makes a record of each state for `scope`, under the state's name. The gate holds the live one.
pub(crate) async fn populate<S: Store>(layer: &IdempotencyLayer<S>, scope: &str) -> Gate {
    let app = App::with(layer, async |_, request: Request| {
        let effect = match request.headers()["idempotency-key"].as_bytes() {
            b"committed" => Effect::Committed,
            b"unconfirmed" => Effect::Unknown,
            b"failed" => Effect::None,
            _ => Effect::Refused,
        };
        (StatusCode::CREATED, axum::Extension(effect), "a stored body")
    });
    for key in ["committed", "unconfirmed", "failed", "refused"] {
        app.send(keyed(key).with(TENANT, scope)).await;
    }
    let (live, gate) = App::gated(&layer.clone().lease(secs(600)));
    tokio::spawn(live.send(keyed("in_flight").with(TENANT, scope)));
    gate.reached_by(1).await;
    gate
}

async fn version(operator: &Operator, key: &str) -> Version {
    operator.record("acme", key).await.unwrap().unwrap().version()
}

/// Every `scope/key` that matches, read two at a time.
async fn listed(operator: &Operator, filter: Filter) -> Vec<String> {
    let (mut names, mut next) = (BTreeSet::new(), filter.clone().limit(2));
    loop {
        let page = operator.records(next.clone()).await.unwrap();
        assert!(page.records().len() + page.unreadable().len() <= 2);
        for record in page.records() {
            assert!(names.insert(format!("{}/{}", record.scope(), record.key())), "listed twice");
        }
        names.extend(page.unreadable().iter().map(|bad| format!("{}/{}?", bad.scope(), bad.key())));
        match page.next() {
            Some(cursor) => next = next.cursor(cursor),
            None => return names.into_iter().collect(),
        }
    }
}

fn applied() -> Resolution {
    Resolution::Applied(Reply::http(http::Response::new("settled")).resource_id("ch_9"))
}

on_every_store! {
    async fn records_are_listed_by_scope_and_state_in_pages(store) {
        let layer = layer(store);
        let _live = [populate(&layer, "acme").await, populate(&layer, "acme2").await];
        let _elsewhere = populate(&layer.clone().namespace("elsewhere"), "acme").await;
        let operator = layer.engine().operator();
        assert_eq!(listed(&operator, Filter::new()).await.len(), 8);
        assert_eq!(
            listed(&operator, Filter::new().scope("acme")).await,
            ["acme/committed", "acme/failed", "acme/in_flight", "acme/unconfirmed"]
        );
        for (state, key) in [
            (State::InFlight, "in_flight"),
            (State::Committed, "committed"),
            (State::Unconfirmed, "unconfirmed"),
            (State::Failed, "failed"),
        ] {
            assert_eq!(listed(&operator, Filter::new().state(state)).await, [format!("acme/{key}"), format!("acme2/{key}")]);
            let record = operator.record("acme", key).await.unwrap().unwrap();
            assert_eq!((record.state(), record.unknown_for().is_some()), (state, state == State::Unconfirmed));
            assert!(!format!("{record:?}").contains("a stored body"));
        }
        assert!(operator.record("acme", "refused").await.unwrap().is_none());
    }

    async fn only_an_unconfirmed_record_at_the_version_seen_is_resolved(store) {
        let layer = layer(store);
        let (_live, operator) = (populate(&layer, "acme").await, layer.engine().operator());
        let resolve = async |key, version, resolution| operator.resolve("acme", key, version, resolution).await;
        for key in ["committed", "failed", "in_flight"] {
            let refused = resolve(key, version(&operator, key).await, applied()).await;
            assert!(matches!(refused, Err(OperatorError::NotUnconfirmed)), "{key}");
        }
        let (seen, other) = (version(&operator, "unconfirmed").await, Version::from_bits(1));
        assert!(matches!(resolve("absent", seen, applied()).await, Err(OperatorError::NotFound)));
        assert!(matches!(resolve("unconfirmed", other, applied()).await, Err(OperatorError::Changed)));
        let of_a_job = Resolution::Applied(Reply::value(&1).unwrap());
        assert!(matches!(resolve("unconfirmed", seen, of_a_job).await, Err(OperatorError::WrongReply(_))));

        resolve("unconfirmed", seen, applied()).await.unwrap();
        assert!(matches!(resolve("unconfirmed", seen, Resolution::NotApplied).await, Err(OperatorError::Changed)));
        assert_eq!(App::new(&layer).send(keyed("unconfirmed")).await.body, "settled");
        assert_eq!(operator.record("acme", "unconfirmed").await.unwrap().unwrap().resource_id(), Some("ch_9"));
    }

    async fn a_forgotten_key_runs_again_and_a_live_one_is_not_forgotten(store) {
        let layer = layer(store);
        let (_live, operator) = (populate(&layer, "acme").await, layer.engine().operator());
        let live = operator.forget("acme", "in_flight", version(&operator, "in_flight").await).await;
        assert!(matches!(live, Err(OperatorError::InFlight)));
        for key in ["committed", "in_flight"] {
            let stale = operator.forget("acme", key, Version::from_bits(1)).await;
            assert!(matches!(stale, Err(OperatorError::Changed)));
        }
        for key in ["committed", "unconfirmed", "failed"] {
            let seen = version(&operator, key).await;
            operator.forget("acme", key, seen).await.unwrap();
            assert!(matches!(operator.forget("acme", key, seen).await, Err(OperatorError::NotFound)));
            assert_eq!(App::new(&layer).gist(keyed(key).carrying("other")).await, "201 ran");
        }
    }

    async fn erasing_a_scope_spares_live_claims_and_other_scopes(store) {
        let layer = layer(store);
        let _live = [populate(&layer, "acme").await, populate(&layer, "acme2").await];
        let operator = layer.engine().operator();
        let erased = operator.erase_scope("acme").await.unwrap();
        assert_eq!((erased.changed, erased.kept), (3, 1));
        assert_eq!(listed(&operator, Filter::new().scope("acme")).await, ["acme/in_flight"]);
        assert_eq!(listed(&operator, Filter::new().scope("acme2")).await.len(), 4);
    }

    async fn an_unreadable_record_is_reported_and_can_be_forgotten(store) {
        let garbage = Write::settled("garbage".into(), Version::from_bits(7), None);
        let _applied = store.insert(&RecordId::new("", "acme", "bad").unwrap(), &garbage).await.unwrap();
        let layer = layer(store);
        let (app, operator) = (App::new(&layer), layer.engine().operator());
        app.send(keyed("good")).await;
        assert_eq!(listed(&operator, Filter::new()).await, ["acme/bad?", "acme/good"]);
        let Err(OperatorError::Unreadable(bad)) = operator.record("acme", "bad").await else { panic!() };
        operator.forget("acme", "bad", bad.version()).await.unwrap();
        assert_eq!(app.gist(keyed("bad")).await, "201 ran");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lapsed_lease_is_unconfirmed() {
    let store = MemoryStore::new();
    let link = Faulty::new(store.clone());
    let (owner, gate) = App::gated(&layer(link.clone()));
    let _dead = tokio::spawn(owner.send(keyed("k")));
    gate.reached_by(1).await;
    link.always(Fault::Refuse);
    tokio::time::sleep(secs(45)).await;

    let operator = layer(store).engine().operator();
    assert_eq!(listed(&operator, Filter::new().state(State::Unconfirmed)).await, ["acme/k"]);
    let record = operator.record("acme", "k").await.unwrap().unwrap();
    assert_eq!((record.doubt(), record.unknown_for()), (Some(Doubt::LeaseLapsed), Some(secs(15))));
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_claim_is_left_alone_for_as_long_as_it_may_be_live() {
    let store = MemoryStore::new();
    let claim = Write::unsettled("from a later release".into(), Version::from_bits(7));
    let _applied = store.insert(&RecordId::new("", "acme", "k").unwrap(), &claim).await.unwrap();
    let operator = layer(store).engine().operator();
    assert!(matches!(
        operator.forget("acme", "k", claim.version()).await,
        Err(OperatorError::InFlight)
    ));
    tokio::time::sleep(secs(30)).await;
    operator.forget("acme", "k", claim.version()).await.unwrap();
}

#[tokio::test]
async fn unreadable_records_count_towards_a_pages_limit() {
    let layer = layer(MemoryStore::new());
    let garbage = Write::settled("garbage".into(), Version::from_bits(7), None);
    for n in 0..20 {
        let id = RecordId::new("", "acme", &format!("bad{n}")).unwrap();
        let _applied = layer.store().insert(&id, &garbage).await.unwrap();
        App::new(&layer).send(keyed(&format!("good{n}"))).await;
    }
    assert_eq!(listed(&layer.engine().operator(), Filter::new()).await.len(), 40);
}

#[tokio::test]
async fn a_large_scope_is_erased_whole() {
    let layer = layer(MemoryStore::new());
    let app = App::new(&layer);
    for key in 0..1100 {
        app.send(keyed(&key.to_string())).await;
    }
    assert_eq!(layer.engine().operator().erase_scope("acme").await.unwrap().changed, 1100);
    assert_eq!(layer.store().used_bytes(), 0);
}

#[tokio::test]
async fn a_record_that_changes_while_its_scope_is_erased_counts_as_kept() {
    let link = Faulty::new(MemoryStore::new());
    let layer = layer(link.clone());
    let _live = populate(&layer, "acme").await;
    link.next(Call::Remove, Fault::Beaten);
    let erased = layer.engine().operator().erase_scope("acme").await.unwrap();
    assert_eq!((erased.changed, erased.kept), (2, 2));
}

#[tokio::test]
async fn a_cursor_that_is_mangled_or_from_another_listing_is_refused() {
    let layer = layer(MemoryStore::new());
    let (_live, operator) = (populate(&layer, "acme").await, layer.engine().operator());
    let page = operator.records(Filter::new().limit(1)).await.unwrap();
    let cursor = page.next().unwrap();
    for filter in [
        Filter::new().cursor("?"),
        Filter::new().cursor(&cursor[..cursor.len() - 4]),
        Filter::new().cursor(cursor).scope("acme"),
        Filter::new().cursor(cursor).state(State::InFlight),
    ] {
        assert!(matches!(operator.records(filter).await, Err(OperatorError::InvalidCursor)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_purge_counts_what_it_reclaims() {
    let layer = layer(MemoryStore::new()).retention(millis(10));
    let _live = populate(&layer, "acme").await;
    tokio::time::sleep(millis(20)).await;
    assert_eq!(layer.engine().operator().purge().await.unwrap(), 2);
}
