//! Sorts members without moving their bytes.
//!
//! The output is cut into pieces where a member starts and where an object ends, and the pieces
//! form a linked list. Sorting an object links its members anew, whatever they hold.

use std::{iter, ops::Range};

use super::tag;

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
pub(super) struct Member {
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

    pub(super) fn start(&mut self) {
        self.pieces.clear();
        self.members.clear();
        self.cut(0);
    }

    pub(super) fn finish(&mut self, written: usize) {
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
    pub(super) fn open_member(&mut self, start: usize, prefix: u64) -> Member {
        let piece = self.cut(start);
        Member { prefix, first_piece: piece, last_piece: piece }
    }

    #[inline]
    pub(super) fn close_member(&mut self, member: Member) {
        self.members.push(Member { last_piece: self.pieces.len() as u32 - 1, ..member });
    }

    /// Links the members since `opened` in order of name, and then whatever follows `written`.
    #[inline]
    pub(super) fn close_object(&mut self, opened: Mark, output: &[u8], written: usize) {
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
pub(super) fn prefix(bytes: &[u8], len: usize) -> u64 {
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
