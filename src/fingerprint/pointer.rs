//! JSON pointers (RFC 6901).

use std::fmt;

/// Bounds the recursion of whatever follows a pointer.
const MAX_TOKENS: usize = 128;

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
    pub(super) fn new(pointer: &str, flaw: Flaw) -> Self {
        Self { pointer: pointer.to_owned(), flaw }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Flaw {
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
