//! A store that a release has written opens whole after an upgrade.
//!
//! Version 0.1.1 wrote `data/entries-0.1.json`, apart from the entries that the tests credit to the
//! first release, 0.1.0. Never edit that file.

/// Makes one test for each durable store out of `async fn name(layout)`.
macro_rules! on_every_layout {
    ($(async fn $name:ident($layout:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($layout: Layout) $body

            #[tokio::test]
            async fn postgres() {
                run(Layout::Postgres).await;
            }

            #[tokio::test]
            async fn redis() {
                run(Layout::Redis).await;
            }

            #[tokio::test]
            async fn sqlite() {
                run(Layout::Sqlite).await;
            }
        }
    )*};
}

mod layouts;
mod operations;

use std::num::NonZeroUsize;

use axum::extract::Request;
use tower_idempotency::{IdempotencyLayer, KeyRing, Record, Scope, job::Job, store::Query};

use self::layouts::{Layout, golden};
use crate::support::*;

type Layer = IdempotencyLayer<AnyStore>;

async fn upgraded(layout: Layout, prefixes: &[&str]) -> Layer {
    layer(layout.upgrade(&golden(prefixes)).await).store_timeout(PATIENCE)
}

fn with_keys(layer: Layer) -> Layer {
    let ring = |byte| KeyRing::new([[byte; 32]]).unwrap();
    layer.seal(ring(7)).keyed_fingerprints(ring(8))
}

async fn record(layer: &Layer, key: &str) -> Record {
    layer.engine().operator().record("acme", key).await.unwrap().unwrap()
}

/// The request that left each settled entry, in another spelling.
fn charge(key: &str) -> Request {
    let request = keyed(key).with("x-user", "ann").with("authorization", "Bearer ann");
    request.carrying(r#"{ "currency": "eur", "amount": 1e2 }"#)
}

on_every_layout! {
    async fn every_entry_is_listed_and_erased(layout) {
        let entries = golden(&[""]);
        let layer = with_keys(layer(layout.upgrade(&entries).await).store_timeout(PATIENCE));
        let count = async |unsettled_only| {
            let first = Query::new("", Some("acme"), NonZeroUsize::new(1000).unwrap()).unwrap();
            let (mut count, mut cursor) = (0, None);
            loop {
                let query = first.clone().with_unsettled_only(unsettled_only).with_cursor(cursor);
                let page = layer.store().list(&query).await.unwrap();
                (count, cursor) = (count + page.entries().len(), page.next().map(Vec::from));
                if cursor.is_none() {
                    return count;
                }
            }
        };
        assert_eq!(count(false).await, entries.len());
        assert_eq!(count(true).await, entries.values().filter(|entry| entry.unsettled).count());

        let operator = layer.engine().operator();
        operator.erase_scope("acme").await.unwrap();
        assert_eq!(count(true).await, 0);
        for key in entries.keys() {
            assert!(operator.record("acme", key).await.unwrap().is_none(), "{key}");
        }
    }

    async fn responses_are_replayed_until_they_expire(layout) {
        let layer = upgraded(layout, &["plain", "expiring"]).await;
        let app = App::new(&layer);
        for (key, retention) in [("plain", None), ("expiring", Some(secs(7 * 24 * 3600)))] {
            let answer = app.send(charge(key)).await;
            assert_eq!((answer.gist().as_str(), &answer.body[..]), ("201 replay", &b"stored"[..]));
            assert_eq!(app.gist(charge(key).carrying("{}")).await, "409 KEY_REUSED");
            let record = record(&layer, key).await;
            let kept_for = record.expires_at().map(|at| at.duration_since(record.updated_at()).unwrap());
            assert_eq!(kept_for, retention);
        }
    }

    async fn sealed_records_open_with_their_keys_alone(layout) {
        let layer = upgraded(layout, &["sealed", "keyed"]).await;
        let (without_keys, app) = (App::new(&layer), App::new(&with_keys(layer)));
        for key in ["sealed", "keyed", "sealed and keyed"] {
            assert_eq!(without_keys.gist(charge(key)).await, "503 STORE_UNAVAILABLE", "{key}");
            assert_eq!(app.send(charge(key)).await.body, "stored", "{key}");
            assert_eq!(app.gist(charge(key).carrying("{}")).await, "409 KEY_REUSED", "{key}");
        }
    }

    async fn a_bound_record_is_replayed_to_its_caller_alone(layout) {
        let app = App::new(&upgraded(layout, &["bound"]).await.bind_caller(Scope::header("x-user")));
        assert_eq!(app.gist(charge("bound")).await, "201 replay");
        assert_eq!(app.gist(charge("bound").with("x-user", "bob")).await, "409 KEY_REUSED");
    }

    async fn joined_header_lines_find_their_record_under_either_spelling(layout) {
        // `joined, joined` has a barrier. The first release took `whole, whole` for the key.
        let app = App::new(&upgraded(layout, &["joined", "whole"]).await);
        for key in ["joined", "joined, joined", "whole, whole"] {
            assert_eq!(app.gist(charge(key)).await, "201 replay", "{key}");
        }
        assert_eq!(app.gist(charge("\"joined, joined\"")).await, "201 ran");
    }

    async fn a_job_without_a_name_is_replayed(layout) {
        let layer = upgraded(layout, &["unnamed job"]).await;
        let job = Job::json("acme", "unnamed job", "[1]").name("pay");
        let done = layer.engine().run(job, async |_| Err::<String, _>("it ran")).await.unwrap();
        assert_eq!(done.into_value(), "sent");
    }
}
