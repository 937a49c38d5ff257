//! Re-spells forms, queries and multipart bodies, which must keep their fingerprints, and changes
//! them, which must not.

#![no_main]

use std::collections::BTreeMap;

use bytes::Bytes;
use libfuzzer_sys::fuzz_target;
use tower_idempotency::fingerprint::{Content, Fingerprint, Fingerprinter};
use tower_idempotency_fuzz::fingerprint;

fuzz_target!(|data: &[u8]| {
    forms(data);
    multipart(data);

    // Any content type is read without a panic.
    let mut halves = data.splitn(2, |&byte| byte == b'\n');
    let headers = [("content-type", halves.next().unwrap())];
    let _ = fingerprint(&Fingerprinter::new(), &headers, halves.next().unwrap_or(data));
});

fn typed(content_type: &str, body: &[u8]) -> Fingerprint {
    let headers = [("content-type", content_type.as_bytes())];
    fingerprint(&Fingerprinter::new(), &headers, body).unwrap()
}

fn forms(data: &[u8]) {
    let as_form = |body: &[u8]| typed("application/x-www-form-urlencoded", body);
    let as_query = |query: &str| {
        Fingerprinter::new().fingerprint(Content::new("POST", "/", &Bytes::new()).query(query))
    };

    let mut values = BTreeMap::<_, Vec<_>>::new();
    for pair in data.split(|&byte| byte == b'&').filter(|pair| !pair.is_empty()) {
        let mut halves = pair.splitn(2, |&byte| byte == b'=').map(escape_all);
        let name = halves.next().unwrap();
        let value = halves.next().map(|value| format!("={value}")).unwrap_or_default();
        values.entry(name).or_default().push(value);
    }
    let spell = |values: &BTreeMap<String, Vec<String>>| -> String {
        let names = values.iter().rev();
        names.flat_map(|(name, all)| all.iter().map(move |it| format!("{name}{it}&"))).collect()
    };
    let respelled = spell(&values);
    if respelled.is_empty() {
        return;
    }
    assert_eq!(as_form(data), as_form(respelled.as_bytes()));
    if let Ok(query) = str::from_utf8(data) {
        assert_eq!(as_query(query), as_query(&respelled));
    }

    values.values_mut().for_each(|all| all.reverse());
    let reversed = spell(&values);
    assert_eq!(as_form(data) == as_form(reversed.as_bytes()), reversed == respelled);
    assert_ne!(as_form(data), as_form(&[data, b"x"].concat()));
}

/// Spells every byte as an escape.
fn escape_all(mut text: &[u8]) -> String {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let mut escaped = String::new();
    while let [first, rest @ ..] = text {
        let byte;
        (byte, text) = match (first, rest.first().and_then(digit), rest.get(1).and_then(digit)) {
            (b'%', Some(high), Some(low)) => (high * 16 + low, &rest[2..]),
            (b'+', ..) => (0x20, rest),
            _ => (u32::from(*first), rest),
        };
        escaped += &format!("%{byte:02x}");
    }
    escaped
}

fn multipart(data: &[u8]) {
    const OTHER: &str = "----0f6c1d2e9b7a4c58";
    let original = typed("multipart/form-data; boundary=b", data);
    // Latin-1 lets `str::replace` work on bytes.
    let text: String = data.iter().copied().map(char::from).collect();
    if original == typed("text/plain", data) || text.contains(OTHER) {
        return;
    }
    let as_other = |text: &str| {
        let body: Vec<u8> = text.chars().map(|character| character as u8).collect();
        typed(&format!("multipart/form-data; boundary=\"{OTHER}\""), &body)
    };
    let text = format!("\r\n{text}");
    let closing = text.find("\r\n--b--").expect("a well-formed body is closed") + "\r\n--b".len();
    let parts = text[..closing].replace("\r\n--b", &format!("\r\n--{OTHER}"));
    let respelled = format!("{}{}", &parts[2..], &text[closing..]);
    assert_eq!(original, as_other(&respelled));
    assert_ne!(original, as_other(&format!("{respelled}x")));
}
