//! Properties over generated documents.

use fastrand::Rng;
use proptest::{collection, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;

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
