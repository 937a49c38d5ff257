//! JSON's grammar (RFC 8259).
//!
//! The cursor is passed by value, which keeps it in registers. Inlining is forced in optimized
//! builds only: without optimization, it would double the stack that each level takes.

use std::ops::Range;

use super::{
    Cursor, Stop, is_space, number,
    order::{self, Order},
    string, tag,
};

pub(super) struct Parser<'a> {
    /// Valid UTF-8.
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
    pub(super) order: &'a mut Order,
}

/// Whether a value that was written stays in the output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Kept,
    Dropped,
}

impl Parser<'_> {
    /// Writes a whole input, whose one value `value` writes.
    pub(super) fn document(
        &mut self,
        value: impl FnOnce(&mut Self, Cursor) -> Result<Cursor, Stop>,
    ) -> Result<(), Stop> {
        self.order.start();
        let end = value(self, Cursor::default())?;
        if !self.input[end.read()..].iter().copied().all(is_space) {
            return Err(Stop::Malformed);
        }
        self.order.finish(end.written());
        Ok(())
    }

    /// Writes all of a value, which may nest `levels` deep.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn value(&mut self, mut at: Cursor, levels: usize) -> Result<Cursor, Stop> {
        let first = self.peek(&mut at)?;
        if first == b'"' {
            let at = self.enter(at, tag::STRING);
            return string::write(self.input, self.output, at);
        }
        // Passing a nested call's result on as it is would send every result through memory.
        let Cursor { read, written } = match first {
            ..=b'9' => number::write(self.input, self.output, at)?,
            b'{' => self.whole_object(at, levels)?,
            b'[' => self.whole_array(at, levels)?,
            b't' => self.literal(at, b"true", tag::TRUE)?,
            b'f' => self.literal(at, b"false", tag::FALSE)?,
            _ => self.literal(at, b"null", tag::NULL)?,
        };
        Ok(Cursor { read, written })
    }

    #[inline(never)]
    fn whole_object(&mut self, at: Cursor, levels: usize) -> Result<Cursor, Stop> {
        self.object(at, levels, |parser, at, levels| {
            parser.member(at, |parser, _, at| Ok((parser.value(at, levels)?, Fate::Kept)))
        })
    }

    #[inline(never)]
    fn whole_array(&mut self, at: Cursor, levels: usize) -> Result<Cursor, Stop> {
        self.array(at, levels, Self::value)
    }

    /// Writes the object at `at`. Each call of `members` writes one member or more.
    #[inline]
    pub(super) fn object(
        &mut self,
        at: Cursor,
        levels: usize,
        mut members: impl FnMut(&mut Self, Cursor, usize) -> Result<Cursor, Stop>,
    ) -> Result<Cursor, Stop> {
        let levels = levels.checked_sub(1).ok_or(Stop::TooDeep)?;
        let mut at = self.enter(at, tag::OBJECT);
        let opened = self.order.mark();
        let mut more = self.peek(&mut at)? != b'}';
        while more {
            at = members(self, at, levels)?;
            more = self.has_more(&mut at, b'}')?;
        }
        self.order.close_object(opened, self.output, at.written());
        Ok(self.enter(at, tag::END))
    }

    /// Writes the member at `at`. `value` writes its value, given where in the output its name is.
    #[inline]
    pub(super) fn member(
        &mut self,
        mut at: Cursor,
        value: impl FnOnce(&mut Self, Range<usize>, Cursor) -> Result<(Cursor, Fate), Stop>,
    ) -> Result<Cursor, Stop> {
        let (start, before) = (at.written, self.order.mark());
        self.expect(&mut at, b'"')?;
        at = self.enter(at, tag::NAME);
        at = string::write(self.input, self.output, at)?;
        let name = start as usize + 1..at.written();
        let prefix = order::prefix(
            &self.output[name.start..name.start + 8],
            (at.written - start - 1) as usize,
        );
        let member = self.order.open_member(start as usize, prefix);
        self.expect(&mut at, b':')?;
        at.read += 1;

        let (end, fate) = value(self, name, at)?;
        if fate == Fate::Dropped {
            self.order.rewind(before);
            return Ok(Cursor { written: start, ..end });
        }
        self.order.close_member(member);
        Ok(end)
    }

    /// Writes the array at `at`. `element` writes each element.
    #[inline]
    pub(super) fn array(
        &mut self,
        at: Cursor,
        levels: usize,
        mut element: impl FnMut(&mut Self, Cursor, usize) -> Result<Cursor, Stop>,
    ) -> Result<Cursor, Stop> {
        let levels = levels.checked_sub(1).ok_or(Stop::TooDeep)?;
        let mut at = self.enter(at, tag::ARRAY);
        let mut more = self.peek(&mut at)? != b']';
        while more {
            at = element(self, at, levels)?;
            more = self.has_more(&mut at, b']')?;
        }
        Ok(self.enter(at, tag::END))
    }

    /// Moves to the next byte that is not whitespace, and returns it.
    #[inline]
    pub(super) fn peek(&self, at: &mut Cursor) -> Result<u8, Stop> {
        loop {
            let byte = *self.input.get(at.read()).ok_or(Stop::Malformed)?;
            if byte > b' ' || !is_space(byte) {
                return Ok(byte);
            }
            at.read += 1;
        }
    }

    #[inline]
    fn expect(&self, at: &mut Cursor, byte: u8) -> Result<(), Stop> {
        if self.peek(at)? == byte { Ok(()) } else { Err(Stop::Malformed) }
    }

    /// Moves past a comma, or up to the `closing` bracket.
    #[inline]
    fn has_more(&self, at: &mut Cursor, closing: u8) -> Result<bool, Stop> {
        if self.peek(at)? == b',' {
            at.read += 1;
            return Ok(true);
        }
        self.expect(at, closing).map(|()| false)
    }

    /// Writes a tag in place of the quote or bracket at `at`.
    #[inline]
    fn enter(&mut self, at: Cursor, tag: u8) -> Cursor {
        self.output[at.written()] = tag;
        at.advance(1, 1)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn literal(&mut self, at: Cursor, text: &[u8], tag: u8) -> Result<Cursor, Stop> {
        if !self.input[at.read()..].starts_with(text) {
            return Err(Stop::Malformed);
        }
        Ok(self.enter(at, tag).advance(text.len() - 1, 0))
    }
}
