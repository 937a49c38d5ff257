//! Protobuf messages, read by their schema.
//!
//! All of this works on the wire bytes. Decoding and encoding again would lose unknown fields, and
//! write maps in hash order.

mod canonical;
mod schema;
mod wire;

use std::{fmt, sync::Arc};

use prost_reflect::{DescriptorPool, prost::Message as _, prost_types::FileDescriptorSet};

pub(super) use self::canonical::Reader;
use self::{
    schema::{Field, Holds, MessageType, Method, Schema},
    wire::Value,
};
use super::{
    content::{Content, KeyLookupError},
    grpc::{Message, Messages, unreadable},
    hasher::Hasher,
    media::Media,
};
use crate::key::Problem;

/// The schema of gRPC services. With it, field order, map-entry order and packing make no
/// difference to a fingerprint, and fields can be excluded.
///
/// ```
/// use tower_idempotency::fingerprint::{Descriptors, Fingerprinter};
/// # use prost::Message;
/// # let file = protox::file::File::from_source("payments.proto", "
/// #     syntax = 'proto3';
/// #     package payments.v1;
/// #     message ChargeRequest { int64 amount = 1; string trace_id = 2; }
/// #     service Payments { rpc Charge(ChargeRequest) returns (ChargeRequest); }
/// # ")?;
/// # let file = vec![file.file_descriptor_proto().clone()];
/// # let file_descriptor_set = prost_reflect::prost_types::FileDescriptorSet { file }.encode_to_vec();
///
/// // The bytes that `protoc --include_imports --descriptor_set_out` or tonic's build script wrote.
/// let descriptors =
///     Descriptors::decode(&file_descriptor_set)?.exclude("payments.v1.ChargeRequest.trace_id")?;
/// let fingerprinter = Fingerprinter::new().descriptors(descriptors);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Descriptors(Arc<Schema>);

impl Descriptors {
    /// Reads an encoded `google.protobuf.FileDescriptorSet`.
    ///
    /// # Errors
    ///
    /// If the bytes are not a descriptor set, or the set lacks an import, declares no method or has
    /// a file that is neither proto2 nor proto3.
    pub fn decode(file_descriptor_set: &[u8]) -> Result<Self, InvalidDescriptors> {
        check_syntax(file_descriptor_set)?;
        let pool = DescriptorPool::decode(file_descriptor_set)
            .map_err(|error| InvalidDescriptors(Flaw::Undecodable(error)))?;
        let schema = Schema::new(&pool);
        if schema.methods.is_empty() {
            return Err(InvalidDescriptors(Flaw::NoMethod));
        }
        Ok(Self(Arc::new(schema)))
    }

    /// Leaves a field out of fingerprints, wherever its message occurs. `field` is a full name, such
    /// as `payments.v1.ChargeRequest.trace_id`.
    ///
    /// Of a field that shares a oneof, only the value is left out: which field is set still counts.
    ///
    /// # Errors
    ///
    /// If no request can hold such a field.
    pub fn exclude(mut self, field: &str) -> Result<Self, InvalidDescriptors> {
        let found = field.rsplit_once('.').and_then(|(message_name, name)| {
            let mut messages = Arc::make_mut(&mut self.0).messages.iter_mut();
            let message = messages.find(|it| it.full_name == message_name && !it.is_map_entry)?;
            message.fields.iter_mut().find(|field| field.name == name)
        });
        found.ok_or_else(|| InvalidDescriptors(Flaw::NoField(field.to_owned())))?.excluded = true;
        Ok(self)
    }

    /// Whether the client and the server stream, if the method at `path` is known.
    pub(crate) fn streams(&self, path: &str) -> Option<(bool, bool)> {
        self.method(path).map(|method| (method.client_streams, method.server_streams))
    }

    /// The full names of the excluded fields, sorted.
    pub(crate) fn excluded(&self) -> Vec<String> {
        let mut names = Vec::new();
        for message in &self.0.messages {
            let excluded = message.fields.iter().filter(|field| field.excluded);
            names.extend(excluded.map(|field| format!("{}.{}", message.full_name, field.name)));
        }
        names.sort();
        names
    }

    /// Whether some method's input has a singular string at this dotted path.
    pub(crate) fn has_key_field(&self, field: &str) -> bool {
        let mut methods = self.0.methods.values();
        methods.any(|method| key_fields(self.0.message(method.input), field).is_some())
    }

    /// Whether the input of the method at `path` has a singular string at this dotted path.
    pub(crate) fn method_has_key_field(&self, path: &str, field: &str) -> bool {
        let input = self.method(path).map(|method| self.0.message(method.input));
        input.is_some_and(|input| key_fields(input, field).is_some())
    }

    /// The type of a request's messages, if they are protobuf and the method is known.
    pub(super) fn input(&self, content: &Content<'_>) -> Option<MessageType<'_>> {
        let is_protobuf = Media::of(content.content_type) == Media::Grpc { protobuf: true };
        self.method(content.path).filter(|_| is_protobuf).map(|method| self.0.message(method.input))
    }

    pub(super) fn write_settings(&self, hasher: &mut Hasher) {
        self.0.write_settings(hasher);
    }

    /// Goes by the last two segments, since a router may have put a prefix before them.
    fn method(&self, path: &str) -> Option<&Method> {
        let (slash, _) = path.rmatch_indices('/').nth(1)?;
        self.0.methods.get(&path[slash + 1..])
    }
}

/// prost-reflect panics while it reports a syntax that it does not know, such as an edition. Bytes
/// that are no descriptor set are left for it to report.
fn check_syntax(file_descriptor_set: &[u8]) -> Result<(), InvalidDescriptors> {
    for file in FileDescriptorSet::decode(file_descriptor_set).unwrap_or_default().file {
        if !matches!(file.syntax.as_deref(), None | Some("proto2" | "proto3")) {
            let (file, syntax) = (file.name().to_owned(), file.syntax().to_owned());
            return Err(InvalidDescriptors(Flaw::Syntax { file, syntax }));
        }
    }
    Ok(())
}

impl fmt::Debug for Descriptors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Descriptors")
            .field("methods", &self.0.methods.keys())
            .field("excluded", &self.excluded())
            .finish()
    }
}

/// A descriptor set, or a field name, that cannot be used. The message names the cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidDescriptors(Flaw);

#[derive(Debug, thiserror::Error)]
enum Flaw {
    #[error("the descriptor set cannot be read: {0}")]
    Undecodable(prost_reflect::DescriptorError),
    #[error("the file {file:?} has the syntax {syntax:?}, and only proto2 and proto3 can be read")]
    Syntax { file: String, syntax: String },
    #[error("the descriptor set declares no service with a method")]
    NoMethod,
    #[error("no request has a field {0:?}; give its full name, as in \"package.Message.field\"")]
    NoField(String),
}

/// The fields along a dotted path, if that leads through singular messages to a singular string.
fn key_fields<'a>(input: MessageType<'a>, path: &str) -> Option<Vec<&'a Field>> {
    let mut within = Some(input);
    let mut fields = Vec::new();
    for name in path.split('.') {
        let field = within?.field_named(name).filter(|field| !field.repeated)?;
        within = within?.inside(field);
        fields.push(field);
    }
    (fields.last()?.holds == Holds::Text).then_some(fields)
}

/// Finds the idempotency key at a dotted path in a call's messages.
pub(super) fn key(
    input: MessageType<'_>,
    mut messages: Messages<'_>,
    path: &str,
) -> Result<Option<String>, KeyLookupError> {
    let Some(fields) = key_fields(input, path) else { return Ok(None) };
    let mut found = None;
    while let Some(message) = messages.read()? {
        let Message::Plain(message) = message else {
            // It may hold a key, and the call must not run as if it had none.
            let cause =
                "the key cannot be read from a gRPC message in a compression other than gzip";
            return Err(unreadable(cause).into());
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
