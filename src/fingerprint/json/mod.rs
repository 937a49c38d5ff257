//! The canonical form of what is selected in a JSON body, made in one pass and without a tree.
//!
//! The [`Parser`] writes each token in its canonical form, in the order of the input. [`Order`]
//! notes in which order the written pieces are to be hashed. So each byte is copied twice, however
//! deeply it is nested.

mod outline;
mod parser;
mod search;
mod token;

use std::{cell::RefCell, ptr};

pub(crate) use self::outline::Outline;
use self::{
    parser::{Fate, Order, Parser},
    token::{Cursor, tag, without_bom},
};
pub(super) use self::{
    search::{find, key},
    token::Stop,
};
use super::{
    hasher::{Hasher, SHORT_SPAN},
    selection::Node,
};

/// Keeps offsets into the output within 32 bits. A longer body is hashed as bytes.
const MAX_LEN: usize = 512 << 20;

/// The longest body that uses its thread's buffers, which bounds what a thread holds on to.
const MAX_REUSING_LEN: usize = 128 << 10;

thread_local! {
    static REUSED: RefCell<Document> = const { RefCell::new(Document::new()) };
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
        select(&mut parser, selection, max_depth)
    }
}

/// Lends `then` the canonical form of what is selected in `body`.
pub(super) fn parse<T>(
    body: &[u8],
    selection: &Node,
    max_depth: usize,
    then: impl FnOnce(&Document) -> T,
) -> Result<T, Stop> {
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

/// The outline of what is selected in `body`, if that is well formed.
pub(super) fn outline(body: &[u8], selection: &Node, max_depth: usize) -> Option<Outline> {
    let canonical = |document: &Document| {
        document.order.spans().map(|span| &document.output[span]).collect::<Vec<_>>().concat()
    };
    Some(Outline::of(&parse(body, selection, max_depth, canonical).ok()?))
}

/// Writes what `root` selects of a document, or more if that would be unsafe.
fn select(parser: &mut Parser<'_>, root: &Node, levels: usize) -> Result<(), Stop> {
    let whole = |parser: &mut Parser<'_>| parser.document(|parser, at| parser.value(at, levels));
    let mut covered = root.covered || !root.covers_below;
    loop {
        if covered && !root.excludes_below {
            return whole(parser);
        }
        let mut walk = Walk::default();
        parser.document(|parser, at| Ok(walk.value(parser, root, covered, at, levels)?.0))?;
        if walk.ambiguous {
            return whole(parser);
        }
        if covered || walk.found {
            return Ok(());
        }
        // Or else all bodies that lack the covered pointers would be one request.
        covered = true;
    }
}

/// Applies a selection while parsing. What it leaves out is still parsed, and then taken back.
#[derive(Default)]
struct Walk<'s> {
    /// Whether anything covered was kept.
    found: bool,
    /// Whether a member on the way to a pointer came twice. Dropping one of the two for being
    /// empty would hide that it overrides the other.
    ambiguous: bool,
    /// Each node at most once.
    entered: Vec<&'s Node>,
}

impl<'s> Walk<'s> {
    /// Writes the value at `node`. `covered` says whether it is within a covered pointer.
    fn value(
        &mut self,
        parser: &mut Parser<'_>,
        node: &'s Node,
        covered: bool,
        mut at: Cursor,
        levels: usize,
    ) -> Result<(Cursor, Fate), Stop> {
        let has_index = || node.children.iter().any(|(token, _)| token.index.is_some());
        match parser.peek(&mut at)? {
            b'{' => self.object(parser, node, covered, at, levels),
            b'[' if has_index() => self.array(parser, node, covered, at, levels),
            b'n' if !covered => Ok((parser.value(at, levels)?, Fate::Dropped)),
            // No pointer can enter this, yet the handler may read it: serde takes an array for a
            // struct.
            _ => {
                self.found |= covered;
                Ok((parser.value(at, levels)?, Fate::Kept))
            }
        }
    }

    fn object(
        &mut self,
        parser: &mut Parser<'_>,
        node: &'s Node,
        covered: bool,
        at: Cursor,
        levels: usize,
    ) -> Result<(Cursor, Fate), Stop> {
        let end = parser.object(at, levels, |parser, at, levels| {
            parser.member(at, |parser, name, at| {
                let name = &parser.output[name];
                if node.excluded_prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes())) {
                    return Ok((parser.value(at, levels)?, Fate::Dropped));
                }
                let child = node.children.iter().find(|(token, _)| token.name.as_bytes() == name);
                self.child(parser, child.map(|(_, child)| child), covered, at, levels)
            })
        })?;
        let is_empty = parser.output[at.written() + 1] == tag::END;
        Ok((end, if is_empty { Fate::Dropped } else { Fate::Kept }))
    }

    /// An element that is left out leaves a hole, so that the others keep their places.
    fn array(
        &mut self,
        parser: &mut Parser<'_>,
        node: &'s Node,
        covered: bool,
        at: Cursor,
        levels: usize,
    ) -> Result<(Cursor, Fate), Stop> {
        let mut index = 0;
        let mut kept_until = None;
        let end = parser.array(at, levels, |parser, at, levels| {
            let child = node.children.iter().find(|(token, _)| token.index == Some(index));
            index += 1;
            let before = parser.order.mark();
            let (end, fate) =
                self.child(parser, child.map(|(_, child)| child), covered, at, levels)?;
            if fate == Fate::Kept {
                kept_until = Some(end.written);
                return Ok(end);
            }
            parser.order.rewind(before);
            parser.output[at.written()] = tag::HOLE;
            Ok(Cursor { written: at.written + 1, ..end })
        })?;
        if covered {
            self.found = true;
            return Ok((end, Fate::Kept));
        }
        // Only elements are covered here, so the array's length does not count.
        let Some(written) = kept_until else { return Ok((end, Fate::Dropped)) };
        parser.output[written as usize] = tag::END;
        Ok((Cursor { written: written + 1, ..end }, Fate::Kept))
    }

    /// Writes a member's value or an element, at `node` if a pointer leads there.
    fn child(
        &mut self,
        parser: &mut Parser<'_>,
        node: Option<&'s Node>,
        covered: bool,
        at: Cursor,
        levels: usize,
    ) -> Result<(Cursor, Fate), Stop> {
        let covered = covered || node.is_some_and(|node| node.covered);
        let fate = match node {
            Some(node) if node.excluded => Fate::Dropped,
            Some(node) if (if covered { node.excludes_below } else { node.covers_below }) => {
                if self.entered.iter().any(|entered| ptr::eq(*entered, node)) {
                    self.ambiguous = true;
                } else {
                    self.entered.push(node);
                }
                return self.value(parser, node, covered, at, levels);
            }
            _ if covered => Fate::Kept,
            _ => Fate::Dropped,
        };
        self.found |= fate == Fate::Kept;
        Ok((parser.value(at, levels)?, fate))
    }
}
