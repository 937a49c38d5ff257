//! Finds the value at a pointer in a JSON body, such as an idempotency key.
//!
//! This checks as little as it can. A handler's parser may pass over a flaw, such as bad UTF-8 in a
//! member that it has no use for, and missing a key there would run the request unprotected.

use std::borrow::Cow;

use super::token::{is_space, without_bom};
use crate::{
    fingerprint::selection::{Pointer, Token},
    key::Problem,
};

/// The string or the integer at `pointer`. A `null` is no key.
pub(crate) fn key(body: &[u8], pointer: &Pointer) -> Result<Option<String>, Problem> {
    let found = find(body, pointer);
    let Some(value) = found.value else { return Ok(None) };
    if found.is_repeated {
        return Err(Problem::Repeated);
    }
    match value {
        b"null" => Ok(None),
        [b'"', ..] => Ok(Some(text(value).ok_or(Problem::NotUtf8)?.into_owned())),
        _ if is_integer(value) => Ok(Some(value.iter().copied().map(char::from).collect())),
        _ => Err(Problem::NotAString),
    }
}

/// An id with a fraction or an exponent has been a float, which may have rounded it to another id.
fn is_integer(value: &[u8]) -> bool {
    match value {
        [b'1'..=b'9', rest @ ..] | [b'-', b'1'..=b'9', rest @ ..] => {
            rest.iter().all(u8::is_ascii_digit)
        }
        _ => value == b"0",
    }
}

#[derive(Default)]
pub(crate) struct Found<'a> {
    /// As it was sent. A string is closed, but any other value may be cut off or malformed.
    pub(crate) value: Option<&'a [u8]>,
    /// Whether a member that the pointer names or passes through came twice.
    pub(crate) is_repeated: bool,
}

pub(crate) fn find<'a>(body: &'a [u8], pointer: &Pointer) -> Found<'a> {
    let mut search = Search { rest: without_bom(body), found: Found::default() };
    // What was found before a flaw still stands.
    let _ = search.value(pointer.tokens());
    search.found
}

/// Its methods return `None` where the body cannot be followed any further.
struct Search<'a> {
    rest: &'a [u8],
    found: Found<'a>,
}

impl<'a> Search<'a> {
    fn value(&mut self, tokens: &[Token]) -> Option<()> {
        match (tokens.split_first(), self.peek()?) {
            (Some((token, tokens)), b'{') => self.object(token, tokens),
            (Some((token, tokens)), b'[') => self.array(token, tokens),
            (Some(_), _) => self.skip(),
            (None, b'"') => {
                self.found.value = Some(self.string()?);
                Some(())
            }
            (None, _) => {
                let start = self.rest;
                let skipped = self.skip();
                let len = skipped.map_or(start.len(), |()| start.len() - self.rest.len());
                self.found.value = Some(start[..len].trim_ascii_end());
                skipped
            }
        }
    }

    fn object(&mut self, token: &Token, tokens: &[Token]) -> Option<()> {
        self.eat(b'{');
        let mut seen = false;
        while !self.eat(b'}') {
            let name = self.string()?;
            self.eat(b':').then_some(())?;
            if text(name).is_some_and(|name| name == token.name) {
                self.found.is_repeated |= seen;
                seen = true;
                self.value(tokens)?;
            } else {
                self.skip()?;
            }
            self.eat(b',');
        }
        Some(())
    }

    fn array(&mut self, token: &Token, tokens: &[Token]) -> Option<()> {
        self.eat(b'[');
        let mut index = 0;
        while !self.eat(b']') {
            if token.index == Some(index) { self.value(tokens) } else { self.skip() }?;
            self.eat(b',');
            index += 1;
        }
        Some(())
    }

    /// Passes over one value by counting brackets.
    fn skip(&mut self) -> Option<()> {
        let mut depth = 0_usize;
        loop {
            match self.peek()? {
                b'"' => drop(self.string()?),
                b'{' | b'[' => {
                    depth += 1;
                    self.rest = &self.rest[1..];
                }
                b'}' | b']' => {
                    depth = depth.checked_sub(1)?;
                    self.rest = &self.rest[1..];
                }
                _ => {
                    let ends = |byte: &u8| matches!(byte, b'"' | b'{' | b'[' | b'}' | b']' | b',');
                    self.rest = &self.rest[1..];
                    self.rest = &self.rest[self.rest.iter().position(ends)?..];
                }
            }
            if depth == 0 {
                return Some(());
            }
        }
    }

    /// Takes a string, with its quotes.
    fn string(&mut self) -> Option<&'a [u8]> {
        (self.peek()? == b'"').then_some(())?;
        let mut end = 1;
        loop {
            end += memchr::memchr2(b'"', b'\\', self.rest.get(end..)?)?;
            if self.rest[end] == b'"' {
                return self.rest.split_off(..=end);
            }
            end += 2;
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        self.peek() == Some(byte) && self.rest.split_off_first().is_some()
    }

    fn peek(&mut self) -> Option<u8> {
        self.rest = &self.rest[self.rest.iter().position(|&byte| !is_space(byte))?..];
        self.rest.first().copied()
    }
}

/// The text of a string, given with its quotes.
fn text(quoted: &[u8]) -> Option<Cow<'_, str>> {
    if quoted.contains(&b'\\') {
        serde_json::from_slice(quoted).ok().map(Cow::Owned)
    } else {
        str::from_utf8(&quoted[1..quoted.len() - 1]).ok().map(Cow::Borrowed)
    }
}
