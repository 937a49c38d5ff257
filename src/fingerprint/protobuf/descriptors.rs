//! The public face of a schema.

use std::{fmt, sync::Arc};

use prost_reflect::{DescriptorPool, prost::Message, prost_types::FileDescriptorSet};

use super::{
    key,
    schema::{MessageType, Method, Schema},
};
use crate::fingerprint::{Content, hasher::Hasher, media::Media};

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
        methods.any(|method| key::resolve(self.0.message(method.input), field).is_some())
    }

    /// Whether the input of the method at `path` has a singular string at this dotted path.
    pub(crate) fn method_has_key_field(&self, path: &str, field: &str) -> bool {
        let input = self.method(path).map(|method| self.0.message(method.input));
        input.is_some_and(|input| key::resolve(input, field).is_some())
    }

    /// The type of a request's messages, if they are protobuf and the method is known.
    pub(in crate::fingerprint) fn input(&self, content: &Content<'_>) -> Option<MessageType<'_>> {
        let is_protobuf = Media::of(content.content_type()) == Media::Grpc { protobuf: true };
        self.method(content.path).filter(|_| is_protobuf).map(|method| self.0.message(method.input))
    }

    pub(in crate::fingerprint) fn write_settings(&self, hasher: &mut Hasher) {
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
