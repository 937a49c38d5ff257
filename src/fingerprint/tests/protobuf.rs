use prost::{Message, encoding::encode_varint};
use prost_reflect::prost_types::FileDescriptorSet;

use super::*;
use crate::key::Problem;

const SCHEMA: &str = "
    syntax = 'proto3';
    package p;
    message M {
        int64 amount = 1;
        string id = 2;
        repeated int32 numbers = 3;
        map<string, int32> by_name = 4;
        map<int32, int32> by_number = 5;
        map<bool, int32> by_flag = 6;
        M inner = 7;
        oneof choice { int32 left = 8; int32 right = 10; }
        repeated fixed32 words = 9;
        repeated M list = 11;
        optional string maybe = 12;
        repeated string names = 13;
        map<int64, int32> by_long = 14;
    }
    message Reply { string id = 1; }
    service S {
        rpc Unary(M) returns (Reply);
        rpc Up(stream M) returns (Reply);
        rpc Down(M) returns (stream Reply);
    }
";

fn compile(source: &str) -> Result<Descriptors, InvalidDescriptors> {
    let file = protox::file::File::from_source("p.proto", source).unwrap();
    let file = vec![file.file_descriptor_proto().clone()];
    Descriptors::decode(&FileDescriptorSet { file }.encode_to_vec())
}

pub(super) fn with_schema(excluded: &[&str]) -> Fingerprinter {
    let descriptors =
        excluded.iter().try_fold(compile(SCHEMA).unwrap(), |it, name| it.exclude(name));
    Fingerprinter::new().descriptors(descriptors.unwrap())
}

fn bytes(hex: &str) -> Vec<u8> {
    hex::decode(hex.replace(' ', "")).unwrap()
}

fn of(fingerprinter: &Fingerprinter, message: &[u8]) -> Result<Fingerprint, ContentError> {
    post(fingerprinter, &[("content-type", GRPC)], frame(0, message))
}

/// Messages are written in hex, with a space between occurrences.
#[track_caller]
fn assert_messages(excluded: &[&str], classes: &[&[&str]]) {
    let fingerprinter = with_schema(excluded);
    assert_classes(classes, |hex| of(&fingerprinter, &bytes(hex)).unwrap());
}

#[test]
fn field_order_and_packing_make_no_difference() {
    assert_messages(
        &[],
        &[
            &["0801 120161", "120161 0801", "120161 088100"],
            &["0801 120162"],
            &["1a020102", "1801 1802", "1a0101 1a00 1802"],
            &["1a020201"],
            &["4a080100000000000002", "4d01000000 4d00000002"],
            &["4d01000000 4d02000000"],
            &["3a05 0801 120161", "3a05 120161 0801"],
            &["3a02 0801 120161"],
            &["3a00"],
            &["", "1a00"],
        ],
    );
}

#[test]
fn map_entries_are_sorted_but_those_of_one_key_keep_their_order() {
    assert_messages(
        &[],
        &[
            &["22050a01611001 22050a01621002", "220510020a0162 22050a01611001"],
            &["22050a01611001 22050a01611002"],
            &["22050a01611002 22050a01611001"],
            // The empty key, left out and spelled out.
            &["22021001 22040a001002"],
            &["22040a001002 22021001"],
            &["2a0408011001 2a0408021002", "2a0408021002 2a0408011001"],
            // 1 and 2^32 + 1 are one `int32`, and two `int64`s.
            &["2a0408011001 2a080881808080101002"],
            &["2a080881808080101002 2a0408011001"],
            &["720408011001 72080881808080101002", "72080881808080101002 720408011001"],
            // 1 and 2 are both true.
            &["320408011001 320408021002"],
            &["320408021002 320408011001"],
            &["320408011001 320408001002", "320408001002 320408011001"],
            // The last key of an entry is its key.
            &["2a06080108021001 2a0408021002"],
            &["2a0408021002 2a06080108021001"],
        ],
    );
}

#[test]
fn occurrences_that_override_or_extend_each_other_keep_their_order() {
    assert_messages(
        &[],
        &[
            &["0801 0802"],
            &["0802 0801"],
            &["4001 5002 4d00000000", "4d00000000 4001 5002"],
            &["5002 4001 4d00000000"],
            &["3a020801 3a020802"],
            &["3a020802 3a020801"],
            &["5a020801 5a020802"],
            &["5a020802 5a020801"],
            &["5a0408010802"],
        ],
    );
}

#[test]
fn every_bit_of_a_fixed_width_number_is_hashed_in_its_place() {
    let fingerprinter = with_schema(&[]);
    for (key, width) in [(0x7d, 4), (0x79, 8)] {
        for number in (0..8 * width).map(|bit| 1_u64 << bit) {
            let message = [&[key], &number.to_le_bytes()[..width]].concat();
            let mut fields = vec![key];
            encode_varint(number, &mut fields);
            fields.push(0);
            let canonical = [&b"p"[..], &Sha256::digest(fields)].concat();
            assert_eq!(of(&fingerprinter, &message), Ok(specified(b'g', canonical)));
        }
    }
}

#[test]
fn unknown_fields_count() {
    assert_messages(
        &[],
        &[
            &["0801"],
            &["0801 7801", "7801 0801"],
            &["0801 7802"],
            &["0801 7d01000000"],
            &["0801 790100000000000000", "790100000000000000 0801"],
            &["0801 7a0101"],
            &["0801 7b7b08017c7c", "7b7b08017c7c 0801"],
            &["0801 7b7b08027c7c"],
        ],
    );
}

#[test]
fn excluded_fields_do_not_count_at_any_level() {
    assert_messages(
        &["p.M.id", "p.M.right", "p.M.list", "p.M.maybe"],
        &[
            &["0801", "120161 0801", "0801 5a020801", "0801 620161"],
            &["3a020801", "3a05 0801 120161"],
            &["4001"],
            &["4001 5001", "4001 5002"],
        ],
    );
}

#[test]
fn a_message_that_does_not_fit_its_schema_is_hashed_as_bytes() {
    let fingerprinter = with_schema(&[]);
    for hex in [
        "08",
        "1205",
        "0a0101",
        "1001",
        "6801",
        "1d01000000",
        "4a0101",
        "3a0108",
        "3b3c",
        "7b",
        "7c",
        "00",
    ] {
        let expected = of(&Fingerprinter::new(), &bytes(hex));
        assert_eq!(of(&fingerprinter, &bytes(hex)), expected, "{hex}");
    }
}

#[test]
fn the_schema_applies_to_protobuf_sent_to_a_known_method_under_any_prefix() {
    let fingerprinter = with_schema(&[]);
    for (path, content_type, applies) in [
        ("/api/v1/p.S/Unary", "application/grpc+proto", true),
        ("/p.S/Unary", "application/grpc+json", false),
        ("/p.S/Other", GRPC, false),
        ("/xp.S/Unary", GRPC, false),
        ("Unary", GRPC, false),
    ] {
        let headers = headers(&[("content-type", content_type)]);
        let [a, b] = ["0801 1801", "1801 0801"].map(|hex| {
            let body = frame(0, &bytes(hex)).into();
            fingerprinter.fingerprint(Content::new("POST", path, &body).headers(&headers))
        });
        assert_eq!(a == b, applies, "{path} {content_type}");
    }
}

#[test]
fn nesting_is_limited_exactly_and_the_deepest_allowed_fits_a_small_stack() {
    let nested = |levels| {
        (1..levels).fold(Vec::new(), |inner, _| {
            let mut outer = vec![0x3a];
            encode_varint(inner.len() as u64, &mut outer);
            [outer, inner].concat()
        })
    };
    let fingerprinter = with_schema(&[]);
    on_a_small_stack(move || {
        for limit in [1, 512] {
            let fingerprinter = fingerprinter.clone().max_depth(limit);
            assert!(of(&fingerprinter, &nested(limit)).is_ok());
            assert_eq!(
                of(&fingerprinter, &nested(limit + 1)),
                Err(ContentError::TooDeep { limit })
            );
        }
        assert!(of(&fingerprinter, &[[0x7b; 50_000], [0x7c; 50_000]].concat()).is_ok());
    });
}

#[test]
fn the_key_is_read_from_a_field() {
    let fingerprinter = with_schema(&["p.M.id"]);
    let key_in = |field, encoding, body: Vec<u8>| {
        let headers = headers(&[("content-type", GRPC), ("grpc-encoding", encoding)]);
        fingerprinter
            .protobuf_key(Content::new("POST", PATH, &body.into()).headers(&headers), field)
    };
    for (field, hex, expected) in [
        ("id", "0801 7b1201627c 120161", Ok(Some("a"))),
        ("id", "120161 120161", Ok(Some("a"))),
        ("id", "120161 08", Ok(Some("a"))),
        ("inner.id", "120162 3a020801 3a03120161", Ok(Some("a"))),
        ("id", "0801", Ok(None)),
        ("id", "1200", Ok(None)),
        ("id", "1314", Ok(None)),
        ("other", "120161", Ok(None)),
        ("maybe", "6200", Ok(None)),
        ("id", "120161 120162", Err(Problem::Ambiguous)),
        ("id", "120161 1200", Err(Problem::Ambiguous)),
        ("id", "1201ff", Err(Problem::NotUtf8)),
    ] {
        let expected = expected.map(|key| key.map(String::from)).map_err(KeyLookupError::from);
        assert_eq!(key_in(field, "", frame(0, &bytes(hex))), expected, "{hex}");
        assert_eq!(key_in(field, "gzip", frame(1, &gzip(&bytes(hex)))), expected, "{hex}");
    }
    for body in [frame(1, b"a"), vec![0]] {
        let error = key_in("id", "zstd", body);
        assert!(matches!(error, Err(KeyLookupError::Content(ContentError::Unreadable { .. }))));
    }
}

#[test]
fn descriptors_describe_their_methods_and_fields() {
    let fingerprinter = with_schema(&["p.M.maybe", "p.M.id", "p.M.amount"]);
    let descriptors = fingerprinter.get_descriptors().unwrap();
    assert_eq!(descriptors.excluded(), ["p.M.amount", "p.M.id", "p.M.maybe"]);
    assert!(format!("{descriptors:?}").contains("p.S/Unary"));
    assert_eq!(
        [PATH, "/p.S/Up", "/v1/p.S/Down", "/p.S/Other"].map(|path| descriptors.streams(path)),
        [Some((false, false)), Some((true, false)), Some((false, true)), None]
    );
    for field in ["id", "maybe", "inner.inner.id"] {
        assert!(descriptors.has_key_field(field), "{field}");
    }
    for field in ["", "amount", "names", "inner", "list.id", "id.id", "by_name.key"] {
        assert!(!descriptors.has_key_field(field), "{field}");
    }
    assert_eq!(
        [(PATH, "id"), (PATH, "amount"), ("/p.S/Other", "id")]
            .map(|(path, field)| descriptors.method_has_key_field(path, field)),
        [true, false, false]
    );
}

#[test]
fn descriptors_that_cannot_work_are_refused_with_their_cause() {
    let excluding = |field| compile(SCHEMA).unwrap().exclude(field);
    for (result, cause) in [
        (Descriptors::decode(b"\xff"), "cannot be read"),
        (compile("import 'other.proto';"), "other.proto"),
        (Descriptors::decode(b""), "declares no service"),
        (excluding("id"), r#"no request has a field "id""#),
        (excluding("p.M.other"), "no request has"),
        (excluding("p.Reply.id"), "no request has"),
        (excluding("p.M.ByNameEntry.key"), "no request has"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_settings_digest_changes_with_what_matters_in_a_schema() {
    let edits: &[&[(&str, &str)]] = &[
        &[("", ""), ("message M", "// Money.\nmessage M"), ("amount", "sum"), ("id = 1", "id = 5")],
        &[("amount = 1", "amount = 15")],
        &[("int64 amount", "repeated int64 amount")],
        &[("int64 amount", "fixed64 amount")],
        &[("map<int32", "map<bool")],
        &[("map<int32", "map<int64")],
        &[("M inner", "bytes inner")],
        &[("M inner", "Reply inner")],
        &[("int32 right = 10; }", "} int32 right = 10;")],
        &[("Unary(M)", "Other(M)")],
        &[("Unary(M)", "Unary(Reply)")],
    ];
    assert_classes(edits, |(from, to)| {
        Fingerprinter::new().descriptors(compile(&SCHEMA.replace(from, to)).unwrap()).settings()
    });
    assert_classes(
        &[
            &[Fingerprinter::new()],
            &[with_schema(&[])],
            &[with_schema(&["p.M.id"])],
            &[with_schema(&["p.M.id", "p.M.left"]), with_schema(&["p.M.left", "p.M.id"])],
        ],
        Fingerprinter::settings,
    );
}
