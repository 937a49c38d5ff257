//! Which parts of a JSON body count, and the pointers that name them.

use std::{collections::BTreeSet, fmt};

use super::hasher::Hasher;

/// The parts of a JSON body that count in its fingerprint, as JSON pointers. By default, all do.
///
/// A body that is not JSON, is malformed, or has none of the covered pointers counts whole.
///
/// ```
/// use bytes::Bytes;
/// use tower_idempotency::fingerprint::{Content, Fingerprinter, Selection};
///
/// let selection = Selection::new()
///     .covers(["/order"])?
///     .excludes(["/order/metadata/trace_*"])?
///     .ignores(["/sent_at"])?;
/// let fingerprinter = Fingerprinter::new().selection(selection);
/// let of = |body: &'static str| {
///     fingerprinter.fingerprint(Content::new("POST", "/orders", &Bytes::from(body)).json())
/// };
///
/// assert_eq!(
///     of(r#"{"order": {"total": 5}, "sent_at": 1}"#)?,
///     of(r#"{"order": {"total": 5, "metadata": {"trace_id": "a"}}, "sent_at": 2}"#)?,
/// );
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Selection {
    covers: Vec<String>,
    excludes: Vec<String>,
    ignores: Vec<String>,
    root: Node,
}

/// A place in a document that a covered or excluded pointer names, or passes through.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub(super) covered: bool,
    pub(super) excluded: bool,
    /// Whether a covered pointer goes further than this.
    pub(super) covers_below: bool,
    /// Whether an excluded pointer goes further than this.
    pub(super) excludes_below: bool,
    pub(super) excluded_prefixes: Vec<String>,
    pub(super) children: Vec<(Token, Node)>,
}

/// A covered pointer that an excluded one hides from the fingerprint.
#[derive(Clone, Debug)]
pub(super) struct Shadowed {
    pub(super) pointer: Pointer,
    /// The selection from there down.
    pub(super) node: Node,
}

impl Selection {
    /// A selection in which everything counts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds pointers that count. Once there is one, whatever no such pointer covers is left out.
    ///
    /// # Errors
    ///
    /// If a pointer is malformed, or has a step that ends in `*`.
    pub fn covers(
        mut self,
        pointers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, InvalidPointer> {
        for text in pointers {
            let text = text.as_ref();
            let pointer = parse(text)?;
            if text.ends_with('*') {
                return Err(InvalidPointer::new(text, Flaw::Wildcard));
            }
            self.root.reach(pointer.tokens(), |node| node.covers_below = true).covered = true;
            self.covers.push(text.to_owned());
        }
        Ok(self)
    }

    /// Adds pointers that do not count although they are covered. A trailing `*` matches every
    /// member whose name starts with what precedes it.
    ///
    /// An object on the way to an excluded pointer equals an absent one if nothing else is in it.
    ///
    /// The layer and jobs still compare a covered pointer that lies within an excluded one, though
    /// it is not part of the [`Fingerprint`](super::Fingerprint).
    ///
    /// # Errors
    ///
    /// If a pointer is malformed, has a step before its last that ends in `*`, or would exclude
    /// the whole body.
    pub fn excludes(
        mut self,
        pointers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, InvalidPointer> {
        for text in pointers {
            let text = text.as_ref();
            let pointer = parse(text)?;
            let Some((last, way)) = pointer.tokens().split_last().filter(|_| text != "/*") else {
                return Err(InvalidPointer::new(text, Flaw::Everything));
            };
            let parent = self.root.reach(way, |node| node.excludes_below = true);
            parent.excludes_below = true;
            match last.name.strip_suffix('*') {
                Some(prefix) => parent.excluded_prefixes.push(prefix.to_owned()),
                None => parent.child(last).excluded = true,
            }
            self.excludes.push(text.to_owned());
        }
        Ok(self)
    }

    /// Names inputs that are left out on purpose, for a conflict's details to list.
    ///
    /// This changes no fingerprint: it is [`covers`](Self::covers) and
    /// [`excludes`](Self::excludes) that leave things out.
    ///
    /// # Errors
    ///
    /// If a pointer is malformed, or has a step before its last that ends in `*`.
    pub fn ignores(
        mut self,
        pointers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, InvalidPointer> {
        for text in pointers {
            self.ignores.push(parse(text.as_ref())?.to_string());
        }
        Ok(self)
    }

    /// The covered, excluded and ignored pointers, as they were written.
    pub(crate) fn published(&self) -> [Vec<String>; 3] {
        let covers = if self.covers.is_empty() { vec![String::new()] } else { self.covers.clone() };
        [covers, self.excludes.clone(), self.ignores.clone()]
    }

    pub(super) fn root(&self) -> &Node {
        &self.root
    }

    /// In order of pointer.
    pub(super) fn shadowed(&self) -> Vec<Shadowed> {
        let shadowed = |text: &String| {
            let pointer = Pointer::parse(text).ok()?;
            let (mut node, mut is_excluded) = (&self.root, false);
            for token in pointer.tokens() {
                is_excluded |= node.excluded_prefixes.iter().any(|it| token.name.starts_with(it));
                node = &node.children.iter().find(|(known, _)| known == token)?.1;
                is_excluded |= node.excluded;
            }
            is_excluded.then(|| Shadowed { pointer, node: node.clone() })
        };
        BTreeSet::from_iter(&self.covers).into_iter().filter_map(shadowed).collect()
    }

    pub(super) fn write_settings(&self, hasher: &mut Hasher) {
        let [covers, excludes, _] = self.published();
        hasher.list(BTreeSet::from_iter(covers));
        hasher.list(BTreeSet::from_iter(excludes));
    }
}

/// Refuses `/items/*/id`, which looks like a wildcard and would silently match nothing.
fn parse(text: &str) -> Result<Pointer, InvalidPointer> {
    if text.contains("*/") {
        return Err(InvalidPointer::new(text, Flaw::Wildcard));
    }
    Pointer::parse(text)
}

impl Node {
    /// Makes the node at `tokens`, and calls `mark` on each one before it.
    fn reach(&mut self, tokens: &[Token], mark: impl Fn(&mut Self)) -> &mut Self {
        tokens.iter().fold(self, |node, token| {
            mark(node);
            node.child(token)
        })
    }

    fn child(&mut self, token: &Token) -> &mut Self {
        let known = self.children.iter().position(|(known, _)| known == token);
        let position = known.unwrap_or_else(|| {
            self.children.push((token.clone(), Self::default()));
            self.children.len() - 1
        });
        &mut self.children[position].1
    }
}

/// Bounds the recursion of whatever follows a pointer.
const MAX_TOKENS: usize = 128;

/// A JSON pointer (RFC 6901).
#[derive(Clone, Debug)]
pub(crate) struct Pointer {
    text: String,
    tokens: Vec<Token>,
}

/// One step of a pointer, which names a member of an object and may name an element of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Token {
    pub(super) name: String,
    pub(super) index: Option<usize>,
}

impl Pointer {
    pub(crate) fn parse(text: &str) -> Result<Self, InvalidPointer> {
        let invalid = |flaw| InvalidPointer::new(text, flaw);
        let mut steps = text.split('/');
        if steps.next() != Some("") {
            return Err(invalid(Flaw::NoSlash));
        }
        let tokens: Vec<_> =
            steps.map(Token::parse).collect::<Option<_>>().ok_or_else(|| invalid(Flaw::Escape))?;
        if tokens.len() > MAX_TOKENS {
            return Err(invalid(Flaw::TooLong));
        }
        Ok(Self { text: text.to_owned(), tokens })
    }

    pub(super) fn tokens(&self) -> &[Token] {
        &self.tokens
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Token {
    fn parse(step: &str) -> Option<Self> {
        if !step.split('~').skip(1).all(|escaped| escaped.starts_with(['0', '1'])) {
            return None;
        }
        // `01` and `+1` are names only.
        let index = step.parse().ok().filter(|index: &usize| index.to_string() == step);
        Some(Self { name: step.replace("~1", "/").replace("~0", "~"), index })
    }
}

/// A JSON pointer that cannot be used. The message names it and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the JSON pointer {pointer:?} {flaw}")]
pub struct InvalidPointer {
    pointer: String,
    flaw: Flaw,
}

impl InvalidPointer {
    fn new(pointer: &str, flaw: Flaw) -> Self {
        Self { pointer: pointer.to_owned(), flaw }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Flaw {
    #[error("does not start with a slash, as in \"/options/key\"")]
    NoSlash,
    #[error("has a ~ that is not part of ~0 (a tilde) or ~1 (a slash)")]
    Escape,
    #[error("has more than {MAX_TOKENS} steps")]
    TooLong,
    #[error("has a * that would match nothing: only an excluded or ignored pointer may end in one")]
    Wildcard,
    #[error("would exclude the whole body")]
    Everything,
}
