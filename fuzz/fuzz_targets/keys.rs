//! Sends any bytes as a key and a scope. They are refused, or name one operation in every spelling.

#![no_main]

use bytes::Bytes;
use http::{HeaderValue, Request};
use libfuzzer_sys::fuzz_target;
use tower_idempotency::{IdempotencyLayer, KeySource, MemoryStore, Scope, headers};
use tower_idempotency_fuzz::{block_on, send};

fuzz_target!(|data: &[u8]| {
    let mut halves = data.splitn(2, |&byte| byte == b'\n');
    let (key, scope) = (halves.next().unwrap(), halves.next().unwrap_or(b"acme"));
    let Ok(scope) = HeaderValue::from_bytes(scope) else { return };
    let request = |key: Option<&HeaderValue>, body: &[u8]| {
        let mut request = Request::post("/").header("x-tenant", &scope);
        request
            .headers_mut()
            .unwrap()
            .extend(key.map(|key| (headers::IDEMPOTENCY_KEY, key.clone())));
        request.body(Bytes::copy_from_slice(body)).unwrap()
    };
    let in_header = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant"));
    let in_body = in_header
        .clone()
        .key_source(KeySource::default().or(KeySource::json_pointer("/k").unwrap()));

    block_on(async {
        let (layer, body, first) = match HeaderValue::from_bytes(key) {
            Ok(value) if !key.starts_with(b"{") => {
                (&in_header, &b""[..], send(&in_header, request(Some(&value), b"")).await)
            }
            _ => (&in_body, key, send(&in_body, request(None, key)).await),
        };
        let text = str::from_utf8(first.body()).unwrap();
        if first.status() != 200 || text.is_empty() {
            assert!(text.is_empty() || first.status() == 400);
            return assert_eq!(layer.store().used_bytes(), 0);
        }
        assert!(
            text.chars().count() <= 255
                && !text.trim().is_empty()
                && !text.contains(char::is_control)
        );
        if let Ok(serde_json::Value::Object(members)) = serde_json::from_slice(body) {
            // `Value` rounds a long integer, so the key is rounded in the same way.
            let number = serde_json::from_str(text).ok().filter(serde_json::Value::is_number);
            assert!(members["k"] == text || number.as_ref() == Some(&members["k"]));
        }

        let quoted = format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#));
        let spellings = [format!("{quoted};v=1"), format!("{quoted}, {quoted}"), quoted]
            .map(|spelling| HeaderValue::from_bytes(spelling.as_bytes()).unwrap());
        for spelling in spellings.iter().chain([&first.headers()[headers::IDEMPOTENCY_KEY]]) {
            let retry = send(layer, request(Some(spelling), body)).await;
            assert!(retry.headers().contains_key(headers::IDEMPOTENT_REPLAYED));
        }
    });
});
