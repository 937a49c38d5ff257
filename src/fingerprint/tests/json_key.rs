use super::*;
use crate::key::Problem;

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
