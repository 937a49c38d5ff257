//! The canonical form of JSON, made in one pass and without a tree.
//!
//! The [`parser`] writes each token in its canonical form, in the order of the input. [`order`]
//! notes in which order the written pieces are to be hashed. So each byte is copied twice, however
//! deeply it is nested.

mod key;
mod number;
mod order;
mod outline;
mod parser;
mod search;
mod select;
mod string;

use std::cell::RefCell;

pub(crate) use self::outline::Outline;
pub(super) use self::{key::key, search::find};
use self::{order::Order, parser::Parser};
use super::{
    error::Stop,
    hasher::{Hasher, SHORT_SPAN},
    selection::Node,
};

/// Each token starts with one of these. None occurs in UTF-8, so text needs no escapes or lengths.
mod tag {
    /// An element that the selection leaves out.
    pub(super) const HOLE: u8 = 0xf5;
    pub(super) const NULL: u8 = 0xf6;
    pub(super) const FALSE: u8 = 0xf7;
    pub(super) const TRUE: u8 = 0xf8;
    pub(super) const NUMBER: u8 = 0xf9;
    pub(super) const STRING: u8 = 0xfa;
    pub(super) const NAME: u8 = 0xfb;
    pub(super) const ARRAY: u8 = 0xfc;
    pub(super) const OBJECT: u8 = 0xfd;
    pub(super) const END: u8 = 0xfe;
}

/// Keeps offsets into the output within 32 bits. A longer body is hashed as bytes.
const MAX_LEN: usize = 512 << 20;

/// The longest body that uses its thread's buffers, which bounds what a thread holds on to.
const MAX_REUSING_LEN: usize = 128 << 10;

thread_local! {
    static REUSED: RefCell<Document> = const { RefCell::new(Document::new()) };
}

/// How far the input has been read, and the output written.
///
/// With 32 bits each, the compiler knows that adding to them cannot overflow a `usize`.
#[derive(Clone, Copy, Default)]
struct Cursor {
    read: u32,
    written: u32,
}

impl Cursor {
    #[inline(always)]
    fn read(self) -> usize {
        self.read as usize
    }

    #[inline(always)]
    fn written(self) -> usize {
        self.written as usize
    }

    #[inline(always)]
    fn advance(self, read: usize, written: usize) -> Self {
        Self { read: self.read + read as u32, written: self.written + written as u32 }
    }
}

/// A document in canonical form.
pub(super) struct Document {
    /// Longer than the output can get, so that writers may store whole words past its end.
    output: Vec<u8>,
    order: Order,
}

impl Document {
    const fn new() -> Self {
        Self { output: Vec::new(), order: Order::new() }
    }

    pub(super) fn write(&self, hasher: &mut Hasher) {
        hasher.spans(&self.output, self.order.spans());
    }

    fn fill(&mut self, input: &[u8], selection: &Node, max_depth: usize) -> Result<(), Stop> {
        // Only numbers grow: at worst, the four bytes of `1e14` become a tag and fifteen digits.
        // No fixed-size copy reaches further past the end than the hasher's.
        let room = 4 * input.len() + SHORT_SPAN;
        if self.output.len() < room {
            self.output = vec![0; room.next_multiple_of(4096)];
        }
        let mut parser = Parser { input, output: &mut self.output, order: &mut self.order };
        select::document(&mut parser, selection, max_depth)
    }
}

/// Lends `then` the canonical form of what is selected in `body`.
pub(super) fn parse(
    body: &[u8],
    selection: &Node,
    max_depth: usize,
    then: impl FnOnce(&Document),
) -> Result<(), Stop> {
    if body.len() > MAX_LEN || str::from_utf8(body).is_err() {
        return Err(Stop::Malformed);
    }
    let run = |document: &mut Document| {
        document.fill(without_bom(body), selection, max_depth).map(|()| then(document))
    };
    if body.len() <= MAX_REUSING_LEN {
        REUSED.with_borrow_mut(run)
    } else {
        run(&mut Document::new())
    }
}

fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}
