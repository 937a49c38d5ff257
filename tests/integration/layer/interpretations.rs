//! Requests with one fingerprint that a handler could read differently.

use tower_idempotency::{MemoryStore, fingerprint::Selection};

use crate::support::*;

const FORM: &str = "application/x-www-form-urlencoded";

on_every_store! {
    async fn one_body_under_another_media_type_is_a_conflict(store) {
        let app = App::new(&layer(store));
        for (key, first, second) in [
            ("a", "application/json", "application/merge-patch+json"),
            ("b", "application/vnd.acme.v1+json", "application/vnd.acme.v2+json"),
            ("c", "application/json; version=1", "application/json; version=2"),
            ("d", "text/csv", "text/tab-separated-values"),
            ("e", "text/plain; charset=utf-8", "text/plain; charset=utf-16"),
        ] {
            let typed = |content_type| keyed(key).with("content-type", content_type);
            assert_eq!(app.gist(typed(first)).await, "201 ran");
            assert_eq!(app.gist(typed(second)).await, "409 KEY_REUSED", "{second}");
            assert_eq!(app.gist(typed(&first.replace("; ", ";"))).await, "201 replay");
        }
    }
}

#[tokio::test]
async fn bracketed_fields_keep_the_order_that_parsers_go_by() {
    let in_body = |form: &'static str| keyed("k").with("content-type", FORM).carrying(form);
    let in_query = |form: &'static str| keyed("k").at(&format!("/?{form}"));
    for request in [&in_body as &dyn Fn(_) -> _, &in_query] {
        for (first, second, expected) in [
            ("a[][sku]=x&a[][n]=5&a[][sku]=y", "a[][sku]=x&a[][sku]=y&a[][n]=5", "409 KEY_REUSED"),
            ("a=1&a[b]=2", "a[b]=2&a=1", "409 KEY_REUSED"),
            ("a[][sku]=x&a[][n]=5&z=1", "z=1&a%5B%5D%5Bsku%5D=x&a%5b%5d%5bn%5d=5", "201 replay"),
            ("m[a]=1&m[b]=2&m[c][]=3", "m[c][]=3&m[b]=2&m[a]=1", "201 replay"),
        ] {
            let app = App::new(&layer(MemoryStore::new()));
            assert_eq!(app.gist(request(first)).await, "201 ran");
            assert_eq!(app.gist(request(second)).await, expected, "{second}");
        }
    }
}

#[tokio::test]
async fn a_listed_host_counts_over_http2() {
    let app = App::new(&layer(MemoryStore::new()).fingerprint_header("host"));
    // Two ports make two authorities.
    let [one, other] = [serve(app.router.clone()).await, serve(app.router.clone()).await];
    for (address, expected) in [(one, "201 ran"), (other, "409 KEY_REUSED"), (one, "201 replay")] {
        assert_eq!(Client::http2(address).send(keyed("k")).await.gist(), expected);
    }
}

#[tokio::test]
async fn a_covered_pointer_counts_within_an_excluded_one() {
    for excluded in ["/meta/*", "/meta/ord*", "/meta"] {
        let selection = Selection::new().covers(["/meta/order"]).unwrap();
        let selection = selection.excludes([excluded, "/meta/order/seen"]).unwrap();
        let app = App::new(&layer(MemoryStore::new()).selection(selection));
        for (meta, expected) in [
            (r#"{"order": {"id": 1, "n": 2}, "ordinal": 1}"#, "201 ran"),
            (r#"{"ordinal": 2, "order": {"seen": true, "n": 2.0, "id": 1}}"#, "201 replay"),
            (r#"{"order": {"id": 2, "n": 2}, "ordinal": 1}"#, "409 KEY_REUSED"),
            (r#"{"ordinal": 1}"#, "409 KEY_REUSED"),
        ] {
            let request = keyed("k").carrying(format!(r#"{{"meta": {meta}}}"#));
            assert_eq!(app.gist(request).await, expected, "{excluded} in {meta}");
        }
    }
}
