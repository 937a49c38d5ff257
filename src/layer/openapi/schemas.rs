//! The schemas of the layer's headers and of its rejections' bodies.

use std::collections::BTreeSet;

use utoipa::openapi::{Header, HeaderBuilder, Object, ObjectBuilder, Type};

use crate::{layer::Dialect, rejection::Code};

/// Makes the table, and a `match` from the same rows, which does not compile if a code lacks one.
macro_rules! meanings {
    ($($code:ident => $meaning:literal,)*) => {
        pub(crate) const MEANINGS: &[(Code, &str)] = &[$((Code::$code, $meaning)),*];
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
    CredentialsChanged => "The key was used with other credentials. Do not use a new key.",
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
    Waiting => "The operation has begun, and is waiting. Retry with the same key.",
    Cancelled => "The key has been cancelled, and nothing runs under it.",
    Misconfigured => "The server is set up wrongly. This request did not run.",
    StreamUnsupported => "A streaming call of this kind cannot have a key.",
}

/// Each dialect has a name of its own, so that descriptions of different layers can be merged.
pub(crate) fn rejection_name(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Default => "IdempotencyError",
        Dialect::Ietf => "IdempotencyProblem",
        Dialect::Stripe => "IdempotencyStripeError",
        Dialect::AgenticCommerce => "IdempotencyCommerceError",
    }
}

pub(crate) fn rejection(dialect: Dialect) -> Object {
    let codes = || MEANINGS.iter().map(|&(code, _)| code);
    let code = ("code", one_of(codes().map(|code| dialect.code(code))));
    let kind = ("type", one_of(codes().filter_map(|code| dialect.error_type(code))));
    let [message, title, detail] = ["message", "title", "detail"].map(|name| (name, text()));
    let details = ("details", Object::with_type(Type::Object));
    let status = ("status", Object::with_type(Type::Integer));
    match dialect {
        Dialect::Default => object([("error", object([code, message, details]))]),
        Dialect::Ietf => object([kind, title, status, detail, code]),
        Dialect::Stripe => object([("error", object([kind, code, message, details]))]),
        Dialect::AgenticCommerce => object([kind, code, message]),
    }
}

pub(crate) fn key() -> Object {
    ObjectBuilder::from(text()).min_length(Some(1)).max_length(Some(255)).build()
}

pub(crate) fn echo_header() -> Header {
    header(text(), "The request's idempotency key, if it had a valid one.")
}

pub(crate) fn replay_header() -> Header {
    header(one_of(["true"]), "Is set if this is the stored response of an earlier request.")
}

pub(crate) fn state_header() -> Header {
    let states = one_of(["in_flight", "waiting", "interrupted"]);
    header(states, "Is set if the operation has not ended, so that this is not its result.")
}

pub(crate) fn location_header() -> Header {
    header(text(), "Where the key's state can be read, and in the end its response.")
}

pub(crate) fn preference_header() -> Header {
    header(one_of(["respond-async"]), "Is set if the request has asked for this 202.")
}

pub(crate) const ACCEPTED: &str = "IdempotencyAccepted";

pub(crate) fn accepted() -> Object {
    object([("key", text()), ("state", text()), ("message", text())])
}

pub(crate) fn code_header(codes: impl Iterator<Item = Code>) -> Header {
    header(one_of(codes.map(Code::as_str)), "Is set if the idempotency layer gave this response.")
}

pub(crate) fn retry_after_header() -> Header {
    header(Object::with_type(Type::Integer), "The seconds to wait, if a retry may succeed.")
}

fn header(schema: Object, description: &str) -> Header {
    HeaderBuilder::new().schema(Some(schema)).description(Some(description)).build()
}

pub(crate) fn text() -> Object {
    Object::with_type(Type::String)
}

fn one_of(values: impl IntoIterator<Item: Into<String>>) -> Object {
    let values: BTreeSet<String> = values.into_iter().map(Into::into).collect();
    ObjectBuilder::from(text()).enum_values(Some(values)).build()
}

/// An object that always has these members.
fn object<const N: usize>(members: [(&str, Object); N]) -> Object {
    let add = |object: ObjectBuilder, (name, schema)| object.property(name, schema).required(name);
    members.into_iter().fold(ObjectBuilder::new(), add).build()
}
