//! The schemas of the layer's headers and of its rejections' bodies.

use std::collections::BTreeSet;

use utoipa::openapi::{Header, HeaderBuilder, Object, ObjectBuilder, Type};

use super::codes::MEANINGS;
use crate::{layer::Dialect, rejection::Code};

/// Each dialect has a name of its own, so that descriptions of different layers can be merged.
pub(super) fn rejection_name(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Default => "IdempotencyError",
        Dialect::Ietf => "IdempotencyProblem",
        Dialect::Stripe => "IdempotencyStripeError",
        Dialect::AgenticCommerce => "IdempotencyCommerceError",
    }
}

pub(super) fn rejection(dialect: Dialect) -> Object {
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

pub(super) fn key() -> Object {
    ObjectBuilder::from(text()).min_length(Some(1)).max_length(Some(255)).build()
}

pub(super) fn echo_header() -> Header {
    header(text(), "The request's idempotency key, if it had a valid one.")
}

pub(super) fn replay_header() -> Header {
    header(one_of(["true"]), "Is set if this is the stored response of an earlier request.")
}

pub(super) fn code_header(codes: impl Iterator<Item = Code>) -> Header {
    header(one_of(codes.map(Code::as_str)), "Is set if the idempotency layer gave this response.")
}

pub(super) fn retry_after_header() -> Header {
    header(Object::with_type(Type::Integer), "The seconds to wait, if a retry may succeed.")
}

fn header(schema: Object, description: &str) -> Header {
    HeaderBuilder::new().schema(Some(schema)).description(Some(description)).build()
}

fn text() -> Object {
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
