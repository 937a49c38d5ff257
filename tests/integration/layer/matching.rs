//! The settings that make more requests match.

use axum::extract::Request;
use tower_idempotency::{KeySource, MemoryStore};

use crate::support::*;

const UUID: &str = "6f9619ff-8b86-d011-b42d-00c04fc964ff";

fn lower_case() -> KeySource {
    KeySource::default().normalize(str::to_ascii_lowercase)
}

fn upload(fields: &[(&str, &str)]) -> Request {
    let part = |(name, value): &(&str, &str)| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let body = fields.iter().map(part).collect::<String>() + "--b--\r\n";
    keyed("k").with("content-type", "multipart/form-data; boundary=b").carrying(body)
}

#[tokio::test]
async fn letter_case_counts_unless_the_key_source_normalizes_it() {
    for (source, expected) in [(KeySource::default(), "201 ran"), (lower_case(), "201 replay")] {
        let app = App::new(&layer(MemoryStore::new()).key_source(source));
        let capitals = UUID.to_uppercase();
        assert_eq!(app.send(keyed(&capitals)).await.header("idempotency-key"), Some(&*capitals));
        assert_eq!(app.gist(keyed(UUID)).await, expected);
    }
}

#[tokio::test]
async fn normalizers_apply_in_turn_to_the_sources_before_them() {
    let source = lower_case()
        .or(KeySource::json_pointer("/id").unwrap())
        .normalize(|key| key.replace('-', ""));
    let app = App::new(&layer(MemoryStore::new()).key_source(source));
    let both = |header, id| keyed(header).carrying(format!(r#"{{"id":"{id}"}}"#));
    assert_eq!(app.gist(both("A-B", "a-b")).await, "201 ran");
    assert_eq!(app.gist(both("ab", "a-b")).await, "201 replay");
    assert_eq!(app.gist(both("A-B", "A-B")).await, "400 KEY_INVALID");
    assert_eq!(app.gist(keyed("-")).await, "400 KEY_INVALID");
}

#[tokio::test]
async fn an_excluded_query_parameter_makes_no_difference() {
    let app = App::new(&layer(MemoryStore::new()).exclude_query_parameter("retry_count"));
    for (uri, expected) in [
        ("/pay?to=a", "201 ran"),
        ("/pay?retry_count=1&to=a", "201 replay"),
        ("/pay?to=a&retry%5Fcount=2", "201 replay"),
        ("/pay?to=b&retry_count=1", "409 KEY_REUSED"),
        ("/pay?to=a&retry_counts=1", "409 KEY_REUSED"),
    ] {
        assert_eq!(app.gist(keyed("k").at(uri)).await, expected, "{uri}");
    }
}

#[tokio::test]
async fn multipart_fields_may_change_places_only_with_the_setting() {
    let plain = || layer(MemoryStore::new());
    for (layer, expected) in
        [(plain(), "409 KEY_REUSED"), (plain().ignore_multipart_order(), "201 replay")]
    {
        let app = App::new(&layer);
        app.send(upload(&[("page", "1"), ("page", "2"), ("title", "x")])).await;
        assert_eq!(
            app.gist(upload(&[("title", "x"), ("page", "1"), ("page", "2")])).await,
            expected
        );
        let pages_swapped = upload(&[("page", "2"), ("page", "1"), ("title", "x")]);
        assert_eq!(app.gist(pages_swapped).await, "409 KEY_REUSED");
    }
}

#[tokio::test]
async fn turning_a_setting_on_keeps_identical_retries_and_blames_no_client_for_others() {
    let before = layer(MemoryStore::new());
    App::new(&before).send(keyed("k").at("/pay?retry_count=0")).await;
    let app = App::new(&before.exclude_query_parameter("retry_count"));
    assert_eq!(app.gist(keyed("k").at("/pay?retry_count=0")).await, "201 replay");
    assert_eq!(app.gist(keyed("k").at("/pay?retry_count=1")).await, "500 FINGERPRINT_CHANGED");
}
