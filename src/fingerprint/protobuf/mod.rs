//! Protobuf messages, read by their schema.
//!
//! All of this works on the wire bytes. Decoding and encoding again would lose unknown fields, and
//! write maps in hash order.

mod canonical;
mod descriptors;
mod key;
mod schema;
mod wire;

pub use self::descriptors::{Descriptors, InvalidDescriptors};
pub(super) use self::{canonical::Reader, key::key};
