//! What a descriptor set adds: canonical messages, excluded fields and keys in fields.

use std::collections::HashSet;

use protox::prost_reflect::prost_types::{FileDescriptorProto, FileDescriptorSet};
use tower_idempotency::{
    KeySource,
    fingerprint::{Descriptors, InvalidDescriptors},
};

use super::*;

fn keys_in_fields() -> Layer {
    let source = KeySource::default().or(KeySource::protobuf_field("request_id"));
    layer().descriptors(schema()).key_source(source)
}

fn decode(file: FileDescriptorProto) -> Result<Descriptors, InvalidDescriptors> {
    Descriptors::decode(&FileDescriptorSet { file: vec![file] }.encode_to_vec())
}

/// A file in which the request of [`CHARGE`] has these fields.
fn file_with(fields: &str) -> FileDescriptorProto {
    let source = format!(
        "syntax = 'proto3'; package payments.v1; message M {{ {fields} }}
         service Payments {{ rpc Charge(M) returns (M); }}"
    );
    protox::file::File::from_source("m.proto", &source).unwrap().into()
}

fn answering_ok(layer: &Layer) -> crate::support::App {
    crate::support::App::with(layer, |_, _| async { [("grpc-status", "0")] })
}

fn with_id(id: &str) -> ChargeRequest {
    ChargeRequest { request_id: id.to_owned(), ..amount(100) }
}

fn labelled() -> ChargeRequest {
    let labels = (0..50).map(|n| (format!("name {n}"), format!("value {n}"))).collect();
    ChargeRequest { labels, ..amount(100) }
}

#[tokio::test]
async fn a_map_of_50_entries_rebuilt_for_each_of_100_retries_always_replays() {
    let (bank, caller) = start(&layer().descriptors(schema())).await;
    assert_eq!(caller.gist(keyed("a", labelled())).await, "ch_1 ran");
    let mut encodings = HashSet::new();
    for _ in 0..100 {
        let message = labelled();
        encodings.insert(message.encode_to_vec());
        assert_eq!(caller.gist(keyed("a", message)).await, "ch_1 replay");
    }
    assert!(encodings.len() > 1, "the retries must differ on the wire");

    let mut changed = labelled();
    changed.labels.insert("name 7".to_owned(), "value 8".to_owned());
    assert_eq!(caller.gist(keyed("a", changed)).await, "InvalidArgument KEY_REUSED");
    assert_eq!(bank.runs(), 1);
}

#[tokio::test]
async fn the_order_of_fields_makes_no_difference_and_an_unknown_field_does() {
    let (_, caller) = start(&layer().descriptors(schema())).await;
    caller.charge(keyed("a", with_id("r"))).await.unwrap();
    let reversed = b"\x1a\x01r\x08\x64";
    assert_eq!(caller.raw(raw_charge("a", frame(0, reversed))).await.gist(), "200 replay");
    let extended = frame(0, &[&reversed[..], b"\x78\x01"].concat());
    assert_eq!(caller.raw(raw_charge("a", extended)).await.gist(), "200 KEY_REUSED");
}

#[tokio::test]
async fn an_excluded_field_makes_no_difference_and_a_conflict_lists_it() {
    const FIELD: &str = "payments.v1.ChargeRequest.trace_id";
    let (_, caller) = start(&layer().descriptors(schema().exclude(FIELD).unwrap())).await;
    let traced = |id: &str| keyed("a", ChargeRequest { trace_id: id.to_owned(), ..amount(100) });
    assert_eq!(caller.gist(traced("first")).await, "ch_1 ran");
    assert_eq!(caller.gist(traced("second")).await, "ch_1 replay");
    assert_eq!(caller.gist(traced("")).await, "ch_1 replay");

    let conflict = caller.charge(keyed("a", amount(7))).await.unwrap_err();
    let details = conflict.get_details_error_info().unwrap().metadata;
    assert_eq!(details["fingerprint_excludes"], format!(r#"["{FIELD}"]"#));
}

#[tokio::test]
async fn the_key_is_in_the_field_in_the_metadata_or_the_same_in_both() {
    let (_, caller) = start(&keys_in_fields()).await;
    assert_eq!(caller.gist(Request::new(with_id("a"))).await, "ch_1 ran");
    assert_eq!(caller.gist(Request::new(with_id("a"))).await, "ch_1 replay");
    assert_eq!(caller.gist(keyed("a", with_id("a"))).await, "ch_1 replay");
    let mut zipping = caller.stub().send_compressed(tonic::codec::CompressionEncoding::Gzip);
    assert_eq!(gist(zipping.charge(with_id("a")).await), "ch_1 replay");

    assert_eq!(caller.gist(charge("b")).await, "ch_2 ran");
    assert_eq!(caller.gist(charge("b")).await, "ch_2 replay");
}

#[tokio::test]
async fn two_different_keys_or_an_invalid_one_are_refused() {
    let (bank, caller) = start(&keys_in_fields()).await;
    assert_eq!(caller.gist(keyed("a", with_id("b"))).await, "InvalidArgument KEY_INVALID");
    for id in [" ", "a\nb", &"k".repeat(256)] {
        assert_eq!(caller.gist(Request::new(with_id(id))).await, "InvalidArgument KEY_INVALID");
    }
    assert_eq!(bank.runs(), 0);
}

#[tokio::test]
async fn an_empty_field_is_no_key() {
    let (_, caller) = start(&keys_in_fields()).await;
    assert_eq!(caller.gist(Request::new(with_id(""))).await, "ch_1 ran");
    assert_eq!(caller.gist(Request::new(with_id(""))).await, "ch_2 ran");

    let (_, strict) = start(&keys_in_fields().require_key()).await;
    let missing = strict.charge(Request::new(with_id(""))).await.unwrap_err();
    assert_eq!(failure(&missing), "InvalidArgument KEY_MISSING");
    assert!(missing.message().contains("the message field request_id"), "{missing:?}");
}

#[tokio::test]
async fn a_key_that_metadata_cannot_hold_works_and_is_not_echoed() {
    let (_, caller) = start(&keys_in_fields()).await;
    for expected in ["ch_1 ran", "ch_1 replay"] {
        let response = caller.charge(Request::new(with_id("clé"))).await.unwrap();
        assert_eq!(response.metadata().get("idempotency-key"), None);
        assert_eq!(gist(Ok(response)), expected);
    }
}

#[tokio::test]
async fn a_message_in_another_compression_needs_its_key_in_the_metadata() {
    let app = answering_ok(&keys_in_fields());
    let zstd = || raw_charge("a", frame(1, b"opaque")).with("grpc-encoding", "zstd");
    assert_eq!(app.gist(zstd().without("idempotency-key")).await, "200 BODY_UNREADABLE");
    assert_eq!(app.gist(zstd()).await, "200 ran");
    assert_eq!(app.gist(zstd()).await, "200 replay");
    assert_eq!(app.gist(raw_charge("b", vec![0, 0, 0])).await, "200 BODY_UNREADABLE");
}

#[tokio::test]
async fn streams_without_a_key_are_not_searched_for_one() {
    let (_, caller) = start(&keys_in_fields().read_timeout(secs(3600))).await;
    let mut echoes = soon(caller.stub().echo(left_open([text("hi")]))).await.unwrap().into_inner();
    assert_eq!(soon(echoes.message()).await.unwrap(), Some(text("hi")));
}

#[tokio::test]
async fn an_empty_optional_field_is_no_key() {
    let descriptors = decode(file_with("optional string request_id = 1;")).unwrap();
    let app = answering_ok(&keys_in_fields().descriptors(descriptors));
    let beside_metadata = || raw_charge("a", frame(0, b"\x0a\x00"));
    assert_eq!(app.gist(beside_metadata()).await, "200 ran");
    assert_eq!(app.gist(beside_metadata()).await, "200 replay");
    for _ in 0..2 {
        assert_eq!(app.gist(beside_metadata().without("idempotency-key")).await, "200 ran");
    }
}

#[tokio::test]
async fn a_message_that_does_not_decode_is_refused_and_leaves_its_key_free() {
    let descriptors = schema().exclude("payments.v1.ChargeRequest.trace_id").unwrap();
    let (bank, caller) = start(&layer().descriptors(descriptors)).await;
    let cases: [(&[u8], &str); 8] = [
        (b"\x08", "a payments.v1.ChargeRequest is cut off"),
        (b"{\"amount\":1}", "malformed"),
        (b"\x0a\x01x", "ChargeRequest.amount does not hold its declared type"),
        (b"\x1a\x01\xff", "ChargeRequest.request_id is not valid UTF-8"),
        (b"\x12\x03\x0a\x01\xff", "LabelsEntry.key is not valid UTF-8"),
        (b"\x22\x01\xff", "ChargeRequest.trace_id is not valid UTF-8"),
        (b"\x20\x01", "ChargeRequest.trace_id does not hold its declared type"),
        (b"\x7b\x74", "ChargeRequest.15 is a group that is closed wrongly"),
    ];
    for (message, cause) in cases {
        assert!(ChargeRequest::decode(message).is_err(), "{cause}");
        let refused = trailers_only(&caller.raw(raw_charge("a", frame(0, message))).await);
        assert_eq!(failure(&refused), "InvalidArgument BODY_UNREADABLE");
        assert!(refused.message().contains(cause), "{refused:?}");
    }
    assert_eq!((caller.gist(charge("a")).await.as_str(), bank.runs()), ("ch_1 ran", 1));
}

#[tokio::test]
async fn a_message_that_is_too_deep_for_prost_is_refused_unless_the_limit_is_raised() {
    #[derive(Clone, PartialEq, Message)]
    struct Chain {
        #[prost(message, boxed, tag = "1")]
        next: Option<Box<Chain>>,
    }
    let chain =
        |levels| (1..levels).fold(Chain::default(), |next, _| Chain { next: Some(Box::new(next)) });
    let decodes = |levels| Chain::decode(&chain(levels).encode_to_vec()[..]).is_ok();
    assert_eq!([101, 102].map(decodes), [true, false]);

    let layer = layer().descriptors(decode(file_with("M next = 1;")).unwrap());
    let call = |levels| raw_charge(&format!("{levels}"), framed(&chain(levels)));
    assert_eq!(answering_ok(&layer).gist(call(101)).await, "200 ran");
    assert_eq!(answering_ok(&layer).gist(call(102)).await, "200 BODY_TOO_DEEP");
    assert_eq!(answering_ok(&layer.max_depth(200)).gist(call(102)).await, "200 ran");
}

#[test]
fn an_edition_is_an_error_that_names_the_file_and_the_cause() {
    let file = FileDescriptorProto { syntax: Some("editions".into()), ..file_with("") };
    let message = decode(file).unwrap_err().to_string();
    assert!(message.contains(r#""m.proto" has the syntax "editions""#), "{message}");
}
