//! Finds an idempotency key in a protobuf message.

use super::{
    schema::{Field, Holds, MessageType},
    wire::{self, Value},
};
use crate::{
    fingerprint::{
        ContentError, KeyLookupError,
        grpc::{Message, Messages},
    },
    key::Problem,
};

/// The fields along a dotted path, if that leads through singular messages to a singular string.
pub(super) fn resolve<'a>(input: MessageType<'a>, path: &str) -> Option<Vec<&'a Field>> {
    let mut within = Some(input);
    let mut fields = Vec::new();
    for name in path.split('.') {
        let field = within?.field_named(name).filter(|field| !field.repeated)?;
        within = within?.inside(field);
        fields.push(field);
    }
    (fields.last()?.holds == Holds::Text).then_some(fields)
}

pub(in crate::fingerprint) fn key(
    input: MessageType<'_>,
    mut messages: Messages<'_>,
    path: &str,
) -> Result<Option<String>, KeyLookupError> {
    let Some(fields) = resolve(input, path) else { return Ok(None) };
    let mut found = None;
    while let Some(message) = messages.read()? {
        let Message::Plain(message) = message else {
            // It may hold a key, and the call must not run as if it had none.
            let cause =
                "the key cannot be read from a gRPC message in a compression other than gzip";
            return Err(ContentError::Unreadable { cause: cause.to_owned() }.into());
        };
        search(&message, &fields, &mut found)?;
    }
    let key = found.filter(|key| !key.is_empty());
    Ok(key.map(String::from_utf8).transpose().map_err(|_| Problem::NotUtf8)?)
}

/// Reads `bytes` as far as they are well formed. With no field left to enter, they are the key.
fn search(mut bytes: &[u8], fields: &[&Field], found: &mut Option<Vec<u8>>) -> Result<(), Problem> {
    let Some((field, fields)) = fields.split_first() else {
        let first = found.get_or_insert_with(|| bytes.to_vec());
        return if first == bytes { Ok(()) } else { Err(Problem::Ambiguous) };
    };
    while let Some(occurrence) = wire::occurrence(&mut bytes) {
        if (occurrence.number, occurrence.wire_type) == (field.number, field.wire_type)
            && let Value::Bytes(inner) = occurrence.value
        {
            search(inner, fields, found)?;
        }
    }
    Ok(())
}
