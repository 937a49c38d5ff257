//! Every code, and what a description says of it.

use crate::rejection::Code;

/// Makes the table, and a `match` from the same rows, which does not compile if a code lacks one.
macro_rules! meanings {
    ($($code:ident => $meaning:literal,)*) => {
        pub(super) const MEANINGS: &[(Code, &str)] = &[$((Code::$code, $meaning)),*];
        const _: fn(Code) = |code| match code { $(Code::$code)|* => {} };
    };
}

meanings! {
    KeyReused => "The key was used for another request. This one did not run.",
    InFlight => "A request with this key is still running. Retry with the same key.",
    LimitReached => "Too many requests have failed. Retry later with the same key.",
    ReconcileRequired => "An attempt with this key may have had its effect. Do not use a new key.",
    ResponseNotStored => "The operation had its effect, but its response cannot be replayed.",
    FingerprintChanged => "The request cannot be compared with the one that used this key.",
    RolledBack => "The attempt did not finish, and had no effect.",
    KeyMissing => "The request needs a key.",
    KeyInvalid => "The key is empty, blank, too long, not text, or given twice.",
    ScopeInvalid => "The account that the key belongs to is missing or invalid.",
    BodyTooDeep => "The body is nested too deeply.",
    BodyUnreadable => "The body could not be read.",
    BodyTooLarge => "The body is too large.",
    StoreUnavailable => "The server cannot reach its records. Retry with the same key.",
    Overloaded => "The server is too busy. Retry with the same key.",
    BodyStalled => "The body stopped arriving. Retry with the same key.",
    Interrupted => "The operation stopped before its end. Retry with the same key to finish it.",
    Misconfigured => "The server is set up wrongly. This request did not run.",
    StreamUnsupported => "A streaming call of this kind cannot have a key.",
}
