//! Sorts members without moving their bytes.
//!
//! The output is cut into pieces where a member starts and where an object ends, and the pieces
//! form a linked list. Sorting an object links its members anew, whatever they hold.

use std::{cmp::Ordering, iter, ops::Range};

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
    /// The name's first eight bytes, padded with zeros. They decide most comparisons.
    prefix: u64,
    name_len: u32,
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

    /// Starts a member whose name is `output[name]`, after a tag.
    #[inline]
    pub(super) fn open_member(&mut self, output: &[u8], name: Range<usize>) -> Member {
        let name_len = name.end - name.start;
        let word = output[name.start..].first_chunk().map_or(0, |word| u64::from_be_bytes(*word));
        let prefix = if name_len < 8 { word & !(u64::MAX >> (8 * name_len)) } else { word };
        let piece = self.cut(name.start - 1);
        Member { prefix, name_len: name_len as u32, first_piece: piece, last_piece: piece }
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
        members.sort_unstable_by(|a, b| {
            a.prefix.cmp(&b.prefix).then_with(|| break_tie(a, b, &self.pieces, output))
        });
        let mut previous = opened.pieces - 1;
        for member in members {
            self.pieces[previous].next = member.first_piece;
            previous = member.last_piece as usize;
        }
        self.pieces[previous].next = after;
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

/// Members of one name keep their order, since parsers differ in which one they take.
#[cold]
fn break_tie(a: &Member, b: &Member, pieces: &[Piece], output: &[u8]) -> Ordering {
    let key = |member: &Member| {
        let start = pieces[member.first_piece as usize].start as usize + 1;
        (&output[start..][..member.name_len as usize], member.first_piece)
    };
    key(a).cmp(&key(b))
}
