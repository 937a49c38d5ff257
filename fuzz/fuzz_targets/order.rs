//! Swaps two neighbouring fields of a form and of a multipart body. The retry is replayed unless the
//! two are in one group of bracketed names, which is worked out here in the slow and plain way.

#![no_main]

use libfuzzer_sys::fuzz_target;
use tower_idempotency::headers::IDEMPOTENT_REPLAYED;
use tower_idempotency_fuzz::{block_on, keyed, layer, send};

const PIECES: [&str; 8] = ["a", "b", "[]", "[a]", "[b]", "[", "]", "&"];

fuzz_target!(|data: &[u8]| {
    let [place, data @ ..] = data else { return };
    let text: String = data.iter().map(|byte| PIECES[usize::from(byte % 8)]).collect();
    let fields: Vec<(usize, &str)> = text.split('&').enumerate().collect();
    let place = usize::from(*place) % fields.len();
    let [(_, left), (_, right), ..] = fields[place..] else { return };
    let mut swapped = fields.clone();
    swapped.swap(place, place + 1);

    let are_bound = fields.iter().any(|(_, name)| {
        let stem = name.split("[]").next().unwrap();
        [left, right].iter().all(|name| *name == stem || name.starts_with(&format!("{stem}[")))
    });
    let form = |fields: &[(usize, &str)]| {
        let body: String = fields.iter().map(|(value, name)| format!("{name}={value}&")).collect();
        keyed("application/x-www-form-urlencoded", body.as_bytes())
    };
    let multipart = |fields: &[(usize, &str)]| {
        let part = |(value, name): &(usize, &str)| {
            format!("--x\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
        };
        let body = fields.iter().map(part).collect::<String>() + "--x--";
        keyed("multipart/form-data; boundary=x", body.as_bytes())
    };
    block_on(async {
        for [first, retry] in
            [[&fields[..], &swapped].map(form), [&fields[..], &swapped].map(multipart)]
        {
            let layer = layer().ignore_multipart_order();
            assert_eq!(send(&layer, first).await.status(), 200);
            let is_replayed = send(&layer, retry).await.headers().contains_key(IDEMPOTENT_REPLAYED);
            assert_eq!(is_replayed, !are_bound, "{left} and {right} in {text}");
        }
    });
});
