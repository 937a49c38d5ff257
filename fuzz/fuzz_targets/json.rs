//! Holds JSON fingerprints against a model that parses with serde_json and works on a tree.

#![no_main]

use std::{fmt, sync::LazyLock};

use libfuzzer_sys::fuzz_target;
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use tower_idempotency::fingerprint::{ContentError, Fingerprinter, Selection};
use tower_idempotency_fuzz::fingerprint;

const MAX_DEPTH: usize = 12;

/// Covered and excluded pointers.
const SELECTIONS: [(&[&str], &[&str]); 4] = [
    (&[""], &[]),
    (&[""], &["/a/b", "/a/x*", "/b/1", "/b/0/c", "/c"]),
    (&["/a/a", "/b/1", "/b/2/a"], &[]),
    (&["/a", "/c/0"], &["/a/b/c", "/a/0", "/c/0/x*", "/b"]),
];

static FINGERPRINTERS: LazyLock<[Fingerprinter; 4]> = LazyLock::new(|| {
    SELECTIONS.map(|(covers, excludes)| {
        let selection = Selection::new().covers(covers).unwrap().excludes(excludes).unwrap();
        Fingerprinter::new().max_depth(MAX_DEPTH).selection(selection)
    })
});

fuzz_target!(|body: &[u8]| {
    let text = str::from_utf8(body).map(|text| text.strip_prefix('\u{feff}').unwrap_or(text));
    let raw = text.ok().and_then(|text| serde_json::from_str::<&RawValue>(text).ok());
    let tree = raw.map(|raw| Tree::parse(raw, MAX_DEPTH));

    for (fingerprinter, (covers, excludes)) in FINGERPRINTERS.iter().zip(SELECTIONS) {
        let actual = fingerprint(fingerprinter, &[("content-type", b"application/json")], body);
        let too_deep = matches!(actual, Err(ContentError::TooDeep { .. }));
        let mut expected = b"\x01\x04POST\x06/p.S/M\0\0".to_vec();
        match &tree {
            Some(Some(tree)) => {
                expected.push(b'j');
                expected.extend(select(tree, covers, excludes));
            }
            Some(None) => return assert!(too_deep),
            None if too_deep => {
                return assert!(
                    body.iter().filter(|byte| b"[{".contains(byte)).count() > MAX_DEPTH
                );
            }
            None => expected.extend([b"b", body].concat()),
        }
        assert_eq!(actual.unwrap().as_bytes()[..], Sha256::digest(expected)[..]);
    }
});

enum Tree {
    /// In canonical form.
    Scalar(Vec<u8>),
    Array(Vec<Tree>),
    Object(Vec<(Vec<u8>, Tree)>),
}

impl Tree {
    /// `None` if it nests more than `levels` deep.
    fn parse(raw: &RawValue, levels: usize) -> Option<Self> {
        let text = raw.get();
        let inner = |raw| Self::parse(raw, levels - 1);
        Some(match text.as_bytes()[0] {
            b'[' | b'{' if levels == 0 => return None,
            b'[' => {
                let elements: Vec<&RawValue> = serde_json::from_str(text).unwrap();
                Self::Array(elements.into_iter().map(inner).collect::<Option<_>>()?)
            }
            b'{' => {
                let members = serde_json::Deserializer::from_str(text).deserialize_map(Members);
                let members = members.unwrap().into_iter();
                let members = members.map(|(name, raw)| Some((name.0, inner(raw)?)));
                Self::Object(members.collect::<Option<_>>()?)
            }
            b'"' => {
                Self::Scalar([vec![0xfa], serde_json::from_str::<Text>(text).unwrap().0].concat())
            }
            b'n' => Self::Scalar(vec![0xf6]),
            b'f' => Self::Scalar(vec![0xf7]),
            b't' => Self::Scalar(vec![0xf8]),
            _ => Self::Scalar([&[0xf9], number(text).as_bytes()].concat()),
        })
    }

    fn write(&self) -> Vec<u8> {
        match self {
            Self::Scalar(bytes) => bytes.clone(),
            Self::Array(elements) => array(elements.iter().map(Self::write).collect()),
            Self::Object(members) => {
                object(members.iter().map(|(name, value)| (&name[..], value.write())).collect())
            }
        }
    }
}

fn array(elements: Vec<Vec<u8>>) -> Vec<u8> {
    [vec![0xfc], elements.concat(), vec![0xfe]].concat()
}

fn object(mut members: Vec<(&[u8], Vec<u8>)>) -> Vec<u8> {
    members.sort_by_key(|(name, _)| *name);
    let members = members.iter().flat_map(|(name, value)| [&[0xfb], *name, value].concat());
    [0xfd].into_iter().chain(members).chain([0xfe]).collect()
}

fn number(text: &str) -> String {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (sign, mantissa) = mantissa.split_at(usize::from(mantissa.starts_with('-')));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = format!("{whole}{fraction}");
    let digits = all.trim_matches('0');
    if digits.is_empty() {
        return "0".into();
    }
    let shift = (all.len() - all.trim_end_matches('0').len()) as i32 - fraction.len() as i32;
    let power = (exponent.parse::<num_bigint::BigInt>().unwrap() + shift).to_string();
    let plain = power.parse::<i8>().ok().map(|power| {
        let places = usize::from(power.unsigned_abs());
        if power >= 0 {
            return format!("{digits}{}", "0".repeat(places));
        }
        let mut padded = "0".repeat((places + 1).saturating_sub(digits.len())) + digits;
        padded.insert(padded.len() - places, '.');
        padded
    });
    let unsigned = plain.filter(|plain| plain.len() <= 15).unwrap_or(format!("{digits}e{power}"));
    format!("{sign}{unsigned}")
}

fn select(tree: &Tree, covers: &[&str], excludes: &[&str]) -> Vec<u8> {
    let mut model = Model { covers, excludes, found: false, entered: Vec::new() };
    let kept = model.enter(tree, "");
    model.entered.sort();
    if model.entered.windows(2).any(|pair| pair[0] == pair[1]) {
        tree.write()
    } else if model.found || covers == [""] {
        kept.unwrap_or(object(Vec::new()))
    } else {
        select(tree, &[""], excludes)
    }
}

/// Selects by comparing paths as text.
struct Model<'a> {
    covers: &'a [&'a str],
    excludes: &'a [&'a str],
    found: bool,
    entered: Vec<String>,
}

impl Model<'_> {
    fn is_covered(&self, path: &str) -> bool {
        self.covers.iter().any(|cover| *cover == path || leads_to(cover, path))
    }

    fn enter(&mut self, tree: &Tree, path: &str) -> Option<Vec<u8>> {
        let covered = self.is_covered(path);
        let onward = if covered { self.excludes } else { self.covers };
        if !onward.iter().any(|pointer| leads_to(path, pointer)) {
            self.found |= covered;
            return covered.then(|| tree.write());
        }
        self.entered.push(path.to_owned());
        let has_index = self.covers.iter().chain(self.excludes).any(|pointer| {
            leads_to(path, pointer) && pointer.as_bytes()[path.len() + 1].is_ascii_digit()
        });
        match tree {
            Tree::Object(members) => {
                let kept = members.iter().filter_map(|(name, value)| {
                    let step = String::from_utf8_lossy(name).replace('/', "~1");
                    Some((&name[..], self.step(value, path, &step)?))
                });
                let kept: Vec<_> = kept.collect();
                (!kept.is_empty()).then(|| object(kept))
            }
            Tree::Array(elements) if has_index => {
                let kept = (0..).zip(elements).map(|(i, it)| self.step(it, path, &i.to_string()));
                let mut kept: Vec<_> = kept.collect();
                while !covered && kept.pop_if(|last| last.is_none()).is_some() {}
                self.found |= covered;
                (covered || !kept.is_empty())
                    .then(|| array(kept.into_iter().map(|it| it.unwrap_or(vec![0xf5])).collect()))
            }
            _ => {
                self.found |= covered;
                Some(tree.write()).filter(|bytes| covered || bytes != &[0xf6])
            }
        }
    }

    fn step(&mut self, tree: &Tree, parent: &str, step: &str) -> Option<Vec<u8>> {
        let path = format!("{parent}/{step}");
        let excluded = self.excludes.iter().any(|pointer| match pointer.strip_suffix('*') {
            Some(prefix) => path.starts_with(prefix),
            None => *pointer == path,
        });
        if excluded { None } else { self.enter(tree, &path) }
    }
}

fn leads_to(path: &str, longer: &str) -> bool {
    longer.strip_prefix(path).is_some_and(|rest| rest.starts_with('/'))
}

/// A string read as bytes, in which serde_json lets lone surrogates through.
struct Text(Vec<u8>);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(deserializer).map(Self)
    }
}

/// Keeps repeated members, which a map would not.
struct Members;

impl<'de> de::Visitor<'de> for Members {
    type Value = Vec<(Text, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
