//! JSON's grammar (RFC 8259), and the order of members.
//!
//! The cursor is passed by value, which keeps it in registers. Inlining is forced in optimized
//! builds only: without optimization, it would double the stack that each level takes.

use std::{iter, ops::Range};

use super::token::{Cursor, Stop, is_space, tag, write_number, write_string};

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
            return write_string(self.input, self.output, at);
        }
        // Passing a nested call's result on as it is would send every result through memory.
        let Cursor { read, written } = match first {
            ..=b'9' => write_number(self.input, self.output, at)?,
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
        at = write_string(self.input, self.output, at)?;
        let name = start as usize + 1..at.written();
        let prefix =
            prefix(&self.output[name.start..name.start + 8], (at.written - start - 1) as usize);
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

/// Sorts members without moving their bytes.
///
/// The output is cut into pieces where a member starts and where an object ends, and the pieces
/// form a linked list. Sorting an object links its members anew, whatever they hold.
pub(super) struct Order {
    /// In the order of the output: each ends where the one after it starts.
    pieces: Vec<Piece>,
    /// The members of every object that is still open, outermost first.
    members: Vec<Member>,
}

#[derive(Clone, Copy)]
struct Piece {
    start: u32,
    /// The piece that is hashed after this one.
    next: u32,
}

#[derive(Clone, Copy)]
struct Member {
    prefix: u64,
    first_piece: u32,
    last_piece: u32,
}

/// The state of an [`Order`] at one point of the output.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pieces: usize,
    members: usize,
}

impl Order {
    pub(super) const fn new() -> Self {
        Self { pieces: Vec::new(), members: Vec::new() }
    }

    fn start(&mut self) {
        self.pieces.clear();
        self.members.clear();
        self.cut(0);
    }

    fn finish(&mut self, written: usize) {
        let end = self.cut(written);
        self.pieces[end as usize - 1].next = end;
    }

    #[inline]
    pub(super) fn mark(&self) -> Mark {
        Mark { pieces: self.pieces.len(), members: self.members.len() }
    }

    /// Forgets the whole values that were written since `mark`.
    #[inline]
    pub(super) fn rewind(&mut self, mark: Mark) {
        self.pieces.truncate(mark.pieces);
    }

    /// Starts a member at `start`, given the [`prefix`] of its name.
    #[inline]
    fn open_member(&mut self, start: usize, prefix: u64) -> Member {
        let piece = self.cut(start);
        Member { prefix, first_piece: piece, last_piece: piece }
    }

    #[inline]
    fn close_member(&mut self, member: Member) {
        self.members.push(Member { last_piece: self.pieces.len() as u32 - 1, ..member });
    }

    /// Links the members since `opened` in order of name, and then whatever follows `written`.
    #[inline]
    fn close_object(&mut self, opened: Mark, output: &[u8], written: usize) {
        let after = self.cut(written);
        let members = &mut self.members[opened.members..];
        if !sort_few(members) {
            sort(members, &self.pieces, output);
        }
        let pieces = &mut self.pieces[..];
        let mut previous = opened.pieces - 1;
        for member in members {
            pieces[previous].next = member.first_piece;
            previous = member.last_piece as usize;
        }
        pieces[previous].next = after;
        self.members.truncate(opened.members);
    }

    /// The spans of the output, in canonical order.
    #[inline]
    pub(super) fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        let mut index = 0;
        iter::from_fn(move || {
            let [piece, following] = self.pieces.get(index..)?.first_chunk()?;
            index = piece.next as usize;
            Some(piece.start as usize..following.start as usize)
        })
    }

    #[inline]
    fn cut(&mut self, start: usize) -> u32 {
        let index = self.pieces.len() as u32;
        self.pieces.push(Piece { start: start as u32, next: 0 });
        index
    }
}

/// The first eight bytes of a name, padded with zeros. They decide most comparisons.
///
/// The name is the first `len` of `bytes`, which has at least eight.
#[inline]
fn prefix(bytes: &[u8], len: usize) -> u64 {
    let word = bytes.first_chunk().map_or(0, |word| u64::from_be_bytes(*word));
    const MASKS: [u64; 9] =
        [0, !0 << 56, !0 << 48, !0 << 40, !0 << 32, !0 << 24, !0 << 16, !0 << 8, !0];
    word & MASKS[len.min(8)]
}

/// Sorts by insertion, if the members are few and their prefixes differ. Returns whether it did.
#[inline]
fn sort_few(members: &mut [Member]) -> bool {
    if members.len() > 16 {
        return false;
    }
    for mut place in 1..members.len() {
        let member = members[place];
        while place > 0 && members[place - 1].prefix > member.prefix {
            members[place] = members[place - 1];
            place -= 1;
        }
        members[place] = member;
        if place > 0 && members[place - 1].prefix == member.prefix {
            return false;
        }
    }
    true
}

/// Members of one name keep their order, since parsers differ in which one they take.
#[inline(never)]
fn sort(members: &mut [Member], pieces: &[Piece], output: &[u8]) {
    members.sort_unstable_by_key(|member| member.prefix);
    let name = |member: &Member| {
        let rest = &output[pieces[member.first_piece as usize].start as usize + 1..];
        rest.split(|&byte| byte >= tag::HOLE).next()
    };
    for tied in members.chunk_by_mut(|a, b| a.prefix == b.prefix) {
        tied.sort_by_cached_key(|member| (name(member), member.first_piece));
    }
}
