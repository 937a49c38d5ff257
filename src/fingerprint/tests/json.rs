//! JSON: fixed cases, keys in a body, and properties over generated documents.

use fastrand::Rng;
use proptest::{collection, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;
use crate::key::Problem;

fn of(body: impl AsRef<[u8]>) -> Fingerprint {
    typed(JSON, body)
}

fn nested(open: &str, close: &str, levels: usize) -> String {
    format!("{}1{}", open.repeat(levels), close.repeat(levels))
}

#[test]
fn documents_are_equal_exactly_when_their_values_are() {
    assert_classes(
        &[
            &[r#"{"a":1,"b":2}"#, "\u{feff} {\r\n\t\"b\" : 2.0 , \"\\u0061\" : 1 } \n"],
            &[r#"{"a":2,"b":1}"#],
            &[r#"{"a":1}"#],
            &[r#"{"a":"1"}"#],
            &[r#"{"a":1,"b":null}"#],
            &[r#"{"a":1,"a":1}"#],
            &[r#"{"a":1,"a":2,"b":3}"#, r#"{"a":1,"b":3,"a":2}"#],
            &[r#"{"a":2,"a":1,"b":3}"#],
            &[r#"{"a":{"b":1},"c":2}"#, r#"{"c":2,"a":{"b":1}}"#],
            &[r#"{"a":{"b":1,"c":2}}"#],
            &[r#"{"a":1,"a\u0000":2}"#, r#"{"a\u0000":2,"a":1}"#],
            &["[1,2]", "[ 1 , 2 ]"],
            &["[2,1]"],
            &["[12]"],
            &["[[1],2]"],
            &["[[1,2]]"],
            &[r#"["a","b"]"#],
            &[r#"["ab"]"#],
            &["[]", "[ ]"],
            &["{}", "{ }"],
            &[r#""""#],
            &["null"],
            &["true"],
            &["false"],
            &["9007199254740992"],
            &["9007199254740993"],
            &[r#""é""#, r#""\u00E9""#],
            &[r#""e\u0301""#],
        ],
        |body| of(body),
    );
}

#[test]
fn a_number_has_one_exact_spelling() {
    for (canonical, spellings) in [
        ("0", "0 -0 0.000 -0.0e-5 0e99999999999999999999999"),
        ("1", "1 1.0 1e0 1E+00 0.1e1 10e-1 1e0000000000000000000000 1.00000000000000000000"),
        ("-12.5", "-12.5 -12.50 -125e-1 -0.0125e3"),
        ("10.05", "10.05 10.0500 1005e-2"),
        ("0.25", "0.25 25e-2"),
        ("0.007", "0.007 7e-3 0.70e-2"),
        ("1200", "1200 1200.0 1.2e3"),
        ("100000000000000", "100000000000000 1e14"),
        ("-100000000000000", "-100000000000000 -1e14"),
        ("1e15", "1000000000000000 1e15"),
        ("0.0000000000001", "0.0000000000001 1e-13"),
        ("1e-14", "0.00000000000001 1e-14"),
        ("1234567.1234567", "1234567.1234567 12345671234567e-7"),
        ("123456712345678e-8", "1234567.12345678"),
        ("1234567890123456e0", "1234567890123456 1234567890123456.0"),
        ("1e256", "1e256"),
        ("1e999999999999999999", "1e999999999999999999 0.1e1000000000000000000"),
        ("1e1000000000000000000", "1e1000000000000000000 10e999999999999999999"),
        ("1e10000000000000000001", "100e9999999999999999999"),
        ("1e-9999999999999999999", "100e-10000000000000000001 0.1e-9999999999999999998"),
    ] {
        let expected = specified(b'j', [b"\xf9", canonical.as_bytes()].concat());
        for spelling in spellings.split(' ') {
            // Near the end of the input, a number takes another path.
            for padding in [0, 40] {
                assert_eq!(of(format!("{spelling}{:padding$}", "")), expected, "{spelling}");
            }
        }
    }
}

#[test]
fn an_exponent_of_any_length_is_exact() {
    let (nines, zeros) = ("9".repeat(100_000), "0".repeat(100_000));
    assert_eq!(of(format!("10e{nines}")), of(format!("1e1{zeros}")));
    assert_ne!(of(format!("1e{nines}")), of(format!("1e1{zeros}")));
    assert_eq!(of(format!("1{zeros}")), of("1e100000"));
}

#[test]
fn the_output_has_room_for_the_numbers_that_grow_most() {
    for count in [1, 200, 30_000] {
        let array = |number| format!("[{}]", vec![number; count].join(","));
        assert_eq!(of(array("1e14")), of(array("100000000000000")));
    }
}

#[test]
fn escapes_are_resolved_wherever_they_fall() {
    for (spelling, bytes) in [
        (r#"\"\\\/\b\f\n\r\t"#, &b"\"\\/\x08\x0c\n\r\t"[..]),
        (r"\u0000\u007f\u0080\u0800\uffff", "\0\x7f\u{80}\u{800}\u{ffff}".as_bytes()),
        (r"\ud83d\uDE00", "😀".as_bytes()),
        (r"\ud83d", b"\xed\xa0\xbd"),
        (r"\ude00\ud83d\u0041", b"\xed\xb8\x80\xed\xa0\xbdA"),
        (" !#[]\x7f¢ܜ", " !#[]\x7f¢ܜ".as_bytes()),
    ] {
        for offset in 0..40 {
            let before = "x".repeat(offset);
            let expected = specified(b'j', [b"\xfa", before.as_bytes(), bytes].concat());
            assert_eq!(of(format!("\"{before}{spelling}\"")), expected, "{spelling}");
        }
    }
}

#[test]
fn members_are_hashed_in_order_of_name_and_then_of_appearance() {
    let mut rng = fastrand::Rng::with_seed(1);
    for count in (1..40).chain([20_000]) {
        for stem in ["", "1234567", "a_long_shared_prefix"] {
            assert_sorted((0..count).map(|_| format!("{stem}{}", rng.u32(..4 * count))));
        }
    }
}

/// A space sorts before the quote that ends a name, and `é` after every ASCII byte.
#[test]
fn names_of_every_length_are_ordered_by_their_bytes() {
    let names: Vec<_> =
        (0..10).flat_map(|len| ["", " ", "a", "z", "é"].map(|end| "m".repeat(len) + end)).collect();
    for first in &names {
        for second in &names {
            assert_sorted([first.clone(), second.clone()]);
        }
    }
    assert_sorted(names);
}

/// Checks the canonical form of an object with these names, whose values are their places.
#[track_caller]
fn assert_sorted(names: impl IntoIterator<Item = String>) {
    let mut members: Vec<_> = names.into_iter().zip(0..).collect();
    let text: Vec<_> = members.iter().map(|(name, it)| format!(r#""{name}":{it}"#)).collect();
    members.sort();
    let mut expected = vec![0xfd];
    for (name, value) in members {
        expected.extend([b"\xfb", name.as_bytes(), b"\xf9"].concat());
        expected.extend(u32::to_string(&value).bytes());
    }
    expected.push(0xfe);
    assert_eq!(of(format!("{{{}}}", text.join(","))), specified(b'j', expected));
}

#[test]
fn malformed_json_is_hashed_as_bytes() {
    let texts = r#"{ [ ] " [1,] [,1] [1} {"a":1] {"a":1,} {"a"} {"a",1} {"a":} {a:1} {1:1} {}{} 1,2
        01 -01 - +1 1. .5 1.e1 1e 1e+ 1e+-1 0x1 NaN tru nul falsy True 'a' "a "\ "\x" "\u12" "\u+123""#;
    let others: [&[u8]; 7] =
        [b" ", b"1 2", b"\"\n\"", b"\"\x1f\"", b"\"\xff\"", b"\x0c1", b" \xef\xbb\xbf1"];
    for body in texts.split_whitespace().map(str::as_bytes).chain(others) {
        for padding in [0, 40] {
            let body = [body, &vec![b' '; padding]].concat();
            assert_eq!(of(&body), specified(b'b', &body), "{}", body.escape_ascii());
        }
    }
}

#[test]
fn another_charset_is_hashed_as_bytes_unless_the_body_is_ascii() {
    for parameters in ["", ";charset=UTF-8", r#" ; a=b; Charset="utf-8""#, "; charset=utf8", ";a=b"]
    {
        assert_eq!(typed(&format!("{JSON}{parameters}"), r#""é""#), of(r#""\u00e9""#));
    }
    let latin1 = "application/json; charset=ISO-8859-1";
    assert_eq!(typed(latin1, r#""\u00e9""#), of(r#""é""#));
    assert_eq!(typed(latin1, r#""é""#), specified(b'b', r#""é""#));
}

#[test]
fn json_can_be_declared_without_headers() {
    let (body, headers) = (Bytes::from(" [] "), headers(&[("content-type", GRPC)]));
    let content = Content::new("POST", PATH, &body).headers(&headers).json();
    assert_eq!(Fingerprinter::new().fingerprint(content), Ok(of("[]")));
}

#[test]
fn nesting_is_limited_exactly_and_the_deepest_allowed_fits_a_small_stack() {
    on_a_small_stack(|| {
        let with = |limit| (limit, Fingerprinter::new().max_depth(limit));
        let deep_pointer = Selection::new().excludes(["/a".repeat(127) + "/b"]).unwrap();
        let selecting = (512, with(512).1.selection(deep_pointer));
        for (limit, fingerprinter) in [(128, Fingerprinter::new()), with(1), with(512), selecting] {
            for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
                let of = |levels| {
                    post(&fingerprinter, &[("content-type", JSON)], nested(open, close, levels))
                };
                assert!(of(limit).is_ok());
                assert_eq!(of(limit + 1), Err(ContentError::TooDeep { limit }));
                assert_eq!(of(100_000), Err(ContentError::TooDeep { limit }));
            }
        }
    });
}

fn key(pointer: &str, body: impl AsRef<[u8]>) -> Result<Option<String>, KeyLookupError> {
    Fingerprinter::new().json_key(body.as_ref(), &Pointer::parse(pointer).unwrap())
}

#[test]
fn the_key_is_found_however_the_body_is_spelled() {
    for (pointer, body) in [
        ("/o/k", r#"{"o":{"k":"é"}}"#),
        ("/o/k", "\u{feff} { \"\\u006f\" :\r\n{ \"n\" : 1 , \"k\" : \"\\u00e9\" } }"),
        ("/k", r#"{"a":{"k":"no","b":[1,{},"]}"]},"c":"\\","d":"\"k\":","e":-1e5,"k":"é"}"#),
        ("/k", r#"{"a":1,"a":2,"k":"é"}"#),
        ("/1/0", r#"[["no"], ["é", "no"], ["no"]]"#),
        ("/1", r#"[7,"é"]"#),
        ("/1", r#"{"1":"é"}"#),
        ("/a~1b/~01/", r#"{"a/b":{"~1":{"":"é"}}}"#),
        ("", r#""é""#),
    ] {
        assert_eq!(key(pointer, body), Ok(Some("é".into())), "{body}");
    }
}

#[test]
fn an_integer_is_the_key_of_its_digits_however_many_they_are() {
    for digits in ["0", "10000", "-7", "123456789012345678901234567890"] {
        assert_eq!(key("/k", format!("{{\"k\": {digits}\r\n}}")), Ok(Some(digits.into())));
    }
}

#[test]
fn a_flaw_elsewhere_in_the_body_does_not_hide_the_key() {
    let deep = format!(r#"{{"a":{}{},"k":"x"}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let bodies: [&[u8]; 5] = [
        br#"{"k":"x""#,
        br#"{"k":"x"} and more"#,
        br#"{"a":NaN,"b":"\ud800","k":"x",}"#,
        b"{\"\xff\":\"\xff\n\",\"k\":\"x\"}",
        deep.as_bytes(),
    ];
    for body in bodies {
        assert_eq!(key("/k", body), Ok(Some("x".into())));
    }
}

#[test]
fn a_body_without_the_member_has_no_key() {
    let bodies = r#"{} [] 1 {"k":"x"} {"o":null} {"o":{"k":null}} {"o":"k"} {"o":["k"]} {"o":{"K":"x"}} {"o":{},"o":{}}
        o=1 {"o":{"k":"x {"o":{"k":"x\ {"o" {"o"{"k":"x"}} {"a":] {"o":[}"#;
    for body in bodies.split_whitespace().chain([""]) {
        assert_eq!(key("/o/k", body), Ok(None), "{body}");
    }
    assert_eq!(key("/01", r#"["a","b"]"#), Ok(None));
}

#[test]
fn a_key_that_is_no_string_or_is_in_doubt_is_refused() {
    for (body, problem) in [
        (r#"{"o":{"k":1.0}}"#, Problem::NotAString),
        (r#"{"o":{"k":1e4}}"#, Problem::NotAString),
        (r#"{"o":{"k":007}}"#, Problem::NotAString),
        (r#"{"o":{"k":-0}}"#, Problem::NotAString),
        (r#"{"o":{"k":true}}"#, Problem::NotAString),
        (r#"{"o":{"k":"x","k":null}}"#, Problem::Repeated),
        (r#"{"o":{"k":["x"]}}"#, Problem::NotAString),
        (r#"{"o":{"k":"\ud800"}}"#, Problem::NotUtf8),
        (r#"{"o":{"k":"x","\u006b":"x"}}"#, Problem::Repeated),
        (r#"{"o":{"k":null,"k":"x"}}"#, Problem::Repeated),
        (r#"{"o":{"k":"x"},"o":{}}"#, Problem::Repeated),
        (r#"{"o":[],"o":{"k":"x"}}"#, Problem::Repeated),
    ] {
        assert_eq!(key("/o/k", body), Err(problem.into()), "{body}");
    }
    assert_eq!(key("", b"\"\xff\""), Err(Problem::NotUtf8.into()));
}

/// Two of these are equal exactly when the JSON values are.
#[derive(Clone, Debug, PartialEq)]
enum Value {
    Literal(&'static str),
    /// Digits that do not end with a zero, and a power of ten.
    Number(i128, i32),
    Text(String),
    Array(Vec<Value>),
    Object(std::collections::BTreeMap<String, Value>),
}

fn text() -> impl Strategy<Value = String> {
    "(shipping_)?[ab \"\\\\/\n\\x00é😀]{0,4}"
}

fn value() -> impl Strategy<Value = Value> {
    let digits = prop_oneof![-999..999_i128, any::<i128>()].prop_filter("zero", |it| it % 10 != 0);
    let scalar = prop_oneof![
        proptest::sample::select(&["null", "true", "false", "0"]).prop_map(Value::Literal),
        (digits, -20..20).prop_map(|(digits, power)| Value::Number(digits, power)),
        text().prop_map(Value::Text),
    ];
    scalar.prop_recursive(4, 40, 6, |inner| {
        prop_oneof![
            collection::vec(inner.clone(), 0..5).prop_map(Value::Array),
            collection::btree_map(text(), inner, 0..8).prop_map(Value::Object),
        ]
    })
}

impl Value {
    fn spell(&self, rng: &mut Rng) -> String {
        let spelled = match self {
            Self::Literal(text) => (*text).to_owned(),
            Self::Number(digits, power) => spell_number(*digits, *power, rng),
            Self::Text(text) => spell_text(text, rng),
            Self::Array(elements) => {
                let elements: Vec<_> = elements.iter().map(|element| element.spell(rng)).collect();
                format!("[{}]", elements.join(","))
            }
            Self::Object(members) => {
                let mut spelled = Vec::new();
                for (name, value) in members {
                    spelled.push(format!("{}:{}", spell_text(name, rng), value.spell(rng)));
                }
                rng.shuffle(&mut spelled);
                format!("{{{}}}", spelled.join(","))
            }
        };
        spaced(&spelled, rng)
    }

    /// Puts `new` in place of this value or of one within it.
    fn replace_somewhere(&mut self, new: Self, rng: &mut Rng) {
        let within: Vec<_> = match self {
            Self::Array(elements) => elements.iter_mut().collect(),
            Self::Object(members) => members.values_mut().collect(),
            _ => Vec::new(),
        };
        match rng.choice(within).filter(|_| rng.u8(..8) > 0) {
            Some(inner) => inner.replace_somewhere(new, rng),
            None => *self = new,
        }
    }
}

fn spaced(text: &str, rng: &mut Rng) -> String {
    let mut space = || rng.choice(["", "", "", " ", "\r\n\t"]).unwrap();
    format!("{}{text}{}", space(), space())
}

fn spell_text(text: &str, rng: &mut Rng) -> String {
    let mut spelled = String::new();
    for character in text.chars() {
        if rng.u8(..4) == 0 {
            let mut units = [0; 2];
            let units = character.encode_utf16(&mut units);
            spelled.extend(units.iter().map(|unit| format!("\\u{unit:04X}")));
        } else {
            let quoted = serde_json::to_string(&character).unwrap();
            spelled.push_str(&quoted[1..quoted.len() - 1]);
        }
    }
    spaced(&format!("\"{spelled}\""), rng)
}

fn spell_number(digits: i128, power: i32, rng: &mut Rng) -> String {
    let exponent = if rng.bool() { 0 } else { rng.i32(-25..25) };
    let places = (exponent - power).max(0) + rng.i32(..).rem_euclid(3);
    let zeros = "0".repeat((power - exponent + places) as usize);
    let all = format!("{}{zeros}", digits.unsigned_abs());
    let all = format!("{all:0>width$}", width = places as usize + 1);
    let (whole, fraction) = all.split_at(all.len() - places as usize);
    let sign = if digits < 0 { "-" } else { "" };
    let point = if fraction.is_empty() { "" } else { "." };
    let exponent = if exponent == 0 { String::new() } else { format!("E{exponent:+03}") };
    format!("{sign}{whole}{point}{fraction}{exponent}")
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn respelling_a_document_never_changes_its_fingerprint(value in value(), seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        prop_assert_eq!(typed(JSON, value.spell(rng)), typed(JSON, value.spell(rng)));
    }

    #[test]
    fn changing_a_value_always_changes_the_fingerprint(old in value(), new in value(), seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let mut changed = old.clone();
        changed.replace_somewhere(new, rng);
        let same = typed(JSON, old.spell(rng)) == typed(JSON, changed.spell(rng));
        prop_assert_eq!(same, old == changed);
    }

    #[test]
    fn what_is_valid_is_what_serde_json_can_pass_over(
        value in value(),
        seed: u64,
        place: Index,
        edit in r#"[\[\]{}",:\\ue.+\-019 \n]{0,2}"#,
        removed in 0..2_usize,
    ) {
        let mut body = value.spell(&mut Rng::with_seed(seed)).into_bytes();
        let place = place.index(body.len());
        body.splice(place..place + removed, edit.bytes());
        let valid = str::from_utf8(&body)
            .is_ok_and(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok());
        prop_assert_eq!(typed(JSON, &body) != specified(b'b', &body), valid);
    }
}
