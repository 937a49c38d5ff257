//! What the benchmarks share.

use bytes::Bytes;

/// The body sizes that every benchmark reports, with their labels.
pub(crate) const SIZES: [(&str, usize); 3] =
    [("200 B", 200), ("1 KiB", 1 << 10), ("64 KiB", 64 << 10)];

/// A payment request of exactly `size` bytes (200 or more), the same on every call.
///
/// It is compact JSON with its members in no order. Line items, which vary in their values and a
/// little in their shape, fill the room that the payment leaves.
pub(crate) fn payment_json(size: usize) -> Bytes {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut body = format!(
        r#"{{"currency":"eur","amount":{},"customer":"cus_{}","capture":true,"metadata":{{"order_id":"ord_{}","channel":"web"}},"items":["#,
        rng.u32(1_000..100_000),
        id(&mut rng, 14),
        id(&mut rng, 10),
    );
    let closing = r#"],"description":""#;
    let end = r#""}"#;
    loop {
        let separator = if body.ends_with('[') { "" } else { "," };
        let item = format!("{separator}{}", line_item(&mut rng));
        if body.len() + item.len() + closing.len() + end.len() > size {
            break;
        }
        body.push_str(&item);
    }
    body.push_str(closing);
    body.extend("Thank you for your order. ".chars().cycle().take(size - body.len() - end.len()));
    body.push_str(end);
    body.into()
}

fn line_item(rng: &mut fastrand::Rng) -> String {
    const NAMES: [&str; 6] = [
        "Espresso beans, 1 kg",
        "Café crème cups (set of 6)",
        r#"Monitor arm, 27\" black"#,
        "USB-C cable",
        "Annual support plan with next-day replacement",
        "Notebook A5, dotted",
    ];
    let discount = if rng.u8(..4) == 0 {
        format!(r#"{{"percent":{},"code":"{}"}}"#, rng.u8(5..50), id(rng, 8))
    } else {
        "null".to_owned()
    };
    format!(
        r#"{{"sku":"sku_{}","name":"{}","quantity":{},"unit_amount":{},"tax":{{"rate":0.{:02},"inclusive":{},"country":"DE"}},"discount":{discount}}}"#,
        id(rng, 12),
        NAMES[rng.usize(..NAMES.len())],
        rng.u8(1..13),
        rng.u32(99..50_000),
        rng.u8(5..26),
        rng.bool(),
    )
}

fn id(rng: &mut fastrand::Rng, len: usize) -> String {
    (0..len).map(|_| rng.alphanumeric()).collect()
}
