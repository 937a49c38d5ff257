//! Digests of a document's values by JSON pointer, from which a conflict can say where two differ.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::token::tag;
use crate::wire::{Field, Writer};

/// An outline is stored with its record. A value whose parts would pass a limit is taken whole.
const MAX_VALUES: usize = 256;
const MAX_POINTER_BYTES: usize = 8 << 10;
const MAX_DEPTH: usize = 8;

const DIGEST_LEN: usize = 8;

/// The only field: a value's digest, and then its pointer.
const VALUE: u64 = 1;

/// The outer values of a document, in stored form. Whoever has it can guess them, so it is stored sealed.
#[derive(Clone, Debug)]
pub(crate) struct Outline(pub(crate) Bytes);

impl Outline {
    pub(super) fn of(canonical: &[u8]) -> Self {
        let (mut values_left, mut bytes_left) = (MAX_VALUES - 1, MAX_POINTER_BYTES);
        let mut out = Writer::with_capacity(256);
        // Breadth first, so that the limits cut off the deepest values.
        let mut queue = VecDeque::from([(String::new(), canonical, 0)]);
        while let Some((pointer, value, depth)) = queue.pop_front() {
            out.joined(VALUE, &[&Sha256::digest(value)[..DIGEST_LEN], pointer.as_bytes()]);
            if depth < MAX_DEPTH
                && let Some((parts, bytes)) = parts_of(&pointer, value, values_left, bytes_left)
            {
                (values_left, bytes_left) = (values_left - parts.len(), bytes_left - bytes);
                queue.extend(parts.into_iter().map(|(pointer, part)| (pointer, part, depth + 1)));
            }
        }
        Self(out.finish())
    }

    /// The deepest pointers at which the two are known to differ, in order. The root is never one.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let (ours, theirs) = (self.digests(), other.digests());
        let parents = |digests: &BTreeMap<&'a str, _>| -> BTreeSet<&'a str> {
            digests.keys().copied().filter_map(parent).collect()
        };
        let opened_in_both = &parents(&ours) & &parents(&theirs);
        let pointers: BTreeSet<_> = ours.keys().chain(theirs.keys()).copied().collect();
        pointers.into_iter().filter(move |pointer| {
            ours.get(pointer) != theirs.get(pointer)
                && !opened_in_both.contains(pointer)
                && parent(pointer).is_some_and(|parent| opened_in_both.contains(parent))
        })
    }

    fn digests(&self) -> BTreeMap<&str, &[u8; DIGEST_LEN]> {
        let mut input = &self.0[..];
        std::iter::from_fn(|| Field::next(&mut input).ok()?)
            .filter(|field| field.number == VALUE)
            .filter_map(|field| field.as_bytes().ok()?.split_first_chunk())
            .filter_map(|(digest, pointer)| Some((str::from_utf8(pointer).ok()?, digest)))
            .collect()
    }
}

fn parent(pointer: &str) -> Option<&str> {
    pointer.rsplit_once('/').map(|(parent, _)| parent)
}

type Parts<'a> = Vec<(String, &'a [u8])>;

/// The members or elements of `value` by pointer, and the size of those pointers. `None` if it has no
/// parts, if they pass a limit, or if a pointer would not name exactly one of them.
fn parts_of<'a>(
    pointer: &str,
    value: &'a [u8],
    max_parts: usize,
    max_bytes: usize,
) -> Option<(Parts<'a>, usize)> {
    let [tag::OBJECT | tag::ARRAY, rest @ .., tag::END] = value else { return None };
    let (mut rest, mut parts, mut bytes) = (rest, Parts::new(), 0);
    while !rest.is_empty() {
        let token = if rest[0] == tag::NAME {
            let name = str::from_utf8(&take_value(&mut rest)[1..]).ok()?;
            (name.len() <= max_bytes).then(|| name.replace('~', "~0").replace('/', "~1"))?
        } else {
            parts.len().to_string()
        };
        let pointer = format!("{pointer}/{token}");
        bytes += pointer.len();
        let is_repeated = parts.last().is_some_and(|(last, _)| *last == pointer);
        if parts.len() == max_parts || bytes > max_bytes || is_repeated {
            return None;
        }
        parts.push((pointer, take_value(&mut rest)));
    }
    Some((parts, bytes))
}

/// Takes a name or a whole value off the front of `canonical`. Either ends at the next tag outside it.
fn take_value<'a>(canonical: &mut &'a [u8]) -> &'a [u8] {
    let mut depth = 0;
    let end = canonical.iter().enumerate().position(|(at, &byte)| {
        let is_next = at > 0 && depth == 0 && byte >= tag::HOLE;
        depth += i32::from(matches!(byte, tag::OBJECT | tag::ARRAY)) - i32::from(byte == tag::END);
        is_next
    });
    let (value, rest) = canonical.split_at(end.unwrap_or(canonical.len()));
    *canonical = rest;
    value
}
