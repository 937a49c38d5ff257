//! As much of a descriptor set as requests need, in tables that are quick to look up.

use std::collections::{BTreeMap, HashMap};

use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};

use super::wire::WireType;
use crate::fingerprint::hasher::Hasher;

#[derive(Clone)]
pub(super) struct Schema {
    /// By `package.Service/Method`.
    pub(super) methods: BTreeMap<String, Method>,
    /// Every message that a request can hold. They are numbered as a walk from the methods meets
    /// them, so the order of files and declarations makes no difference.
    pub(super) messages: Vec<Message>,
}

#[derive(Clone, Copy)]
pub(super) struct Method {
    pub(super) input: usize,
    pub(super) client_streams: bool,
    pub(super) server_streams: bool,
}

#[derive(Clone)]
pub(super) struct Message {
    pub(super) full_name: String,
    pub(super) is_map_entry: bool,
    /// In order of number.
    pub(super) fields: Vec<Field>,
}

#[derive(Clone)]
pub(super) struct Field {
    pub(super) name: String,
    pub(super) number: u32,
    /// Of one value, unpacked.
    pub(super) wire_type: WireType,
    pub(super) holds: Holds,
    pub(super) repeated: bool,
    /// The lowest number in its oneof, if it shares one with other fields.
    pub(super) oneof: Option<u32>,
    pub(super) excluded: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holds {
    Bool,
    /// A number of which decoders keep the low 32 bits.
    Narrow,
    Wide,
    Text,
    /// Bytes, or a group.
    Opaque,
    Message(usize),
}

/// One message of a schema.
#[derive(Clone, Copy)]
pub(crate) struct MessageType<'a> {
    schema: &'a Schema,
    message: &'a Message,
}

impl Schema {
    pub(super) fn new(pool: &DescriptorPool) -> Self {
        let mut declared = BTreeMap::new();
        for service in pool.services() {
            for method in service.methods() {
                declared.insert(format!("{}/{}", service.full_name(), method.name()), method);
            }
        }
        let mut met = Met::default();
        let methods = declared.into_iter().map(|(path, method)| {
            let method = Method {
                input: met.number(method.input()),
                client_streams: method.is_client_streaming(),
                server_streams: method.is_server_streaming(),
            };
            (path, method)
        });
        let methods = methods.collect();

        let mut messages = Vec::new();
        while let Some(message) = met.messages.get(messages.len()).cloned() {
            let mut fields: Vec<_> = message.fields().collect();
            fields.sort_by_key(FieldDescriptor::number);
            messages.push(Message {
                full_name: message.full_name().to_owned(),
                is_map_entry: message.is_map_entry(),
                fields: fields.iter().map(|field| Field::new(field, &mut met)).collect(),
            });
        }
        Self { methods, messages }
    }

    pub(super) fn message(&self, index: usize) -> MessageType<'_> {
        MessageType { schema: self, message: &self.messages[index] }
    }

    /// Writes all that a fingerprint can depend on, which no name of a message or field is.
    pub(super) fn write_settings(&self, hasher: &mut Hasher) {
        hasher.list(self.methods.keys());
        for method in self.methods.values() {
            hasher.varint(method.input as u64);
        }
        for message in &self.messages {
            hasher.byte(message.is_map_entry.into());
            for field in &message.fields {
                hasher.varint(field.number.into());
                hasher.varint(field.oneof.unwrap_or(0).into());
                hasher.bytes(&[
                    field.wire_type as u8,
                    field.repeated.into(),
                    field.excluded.into(),
                ]);
                hasher.varint(match field.holds {
                    Holds::Wide | Holds::Text | Holds::Opaque => 0,
                    Holds::Bool => 1,
                    Holds::Narrow => 2,
                    Holds::Message(index) => 3 + index as u64,
                });
            }
            hasher.byte(0);
        }
    }
}

impl Field {
    fn new(field: &FieldDescriptor, met: &mut Met) -> Self {
        let kind = field.kind();
        let oneof = field.containing_oneof().filter(|oneof| oneof.fields().len() > 1);
        Self {
            name: field.name().to_owned(),
            number: field.number(),
            wire_type: match kind {
                _ if field.is_group() => WireType::StartGroup,
                Kind::Double | Kind::Fixed64 | Kind::Sfixed64 => WireType::SixtyFourBit,
                Kind::Float | Kind::Fixed32 | Kind::Sfixed32 => WireType::ThirtyTwoBit,
                Kind::String | Kind::Bytes | Kind::Message(_) => WireType::LengthDelimited,
                Kind::Int32 | Kind::Uint32 | Kind::Sint32 | Kind::Enum(_) => WireType::Varint,
                Kind::Int64 | Kind::Uint64 | Kind::Sint64 | Kind::Bool => WireType::Varint,
            },
            holds: match kind {
                Kind::Bool => Holds::Bool,
                Kind::Int32 | Kind::Uint32 | Kind::Sint32 | Kind::Enum(_) => Holds::Narrow,
                Kind::String => Holds::Text,
                Kind::Message(message) if !field.is_group() => Holds::Message(met.number(message)),
                Kind::Message(_) | Kind::Bytes => Holds::Opaque,
                _ => Holds::Wide,
            },
            repeated: field.is_list() || field.is_map(),
            oneof: oneof.and_then(|oneof| oneof.fields().map(|field| field.number()).min()),
            excluded: false,
        }
    }
}

impl<'a> MessageType<'a> {
    pub(super) fn field(self, number: u32) -> Option<&'a Field> {
        let fields = &self.message.fields;
        fields.binary_search_by_key(&number, |field| field.number).ok().map(|index| &fields[index])
    }

    pub(super) fn field_named(self, name: &str) -> Option<&'a Field> {
        self.message.fields.iter().find(|field| field.name == name)
    }

    /// The type of a field that holds messages.
    pub(super) fn inside(self, field: &Field) -> Option<Self> {
        let Holds::Message(index) = field.holds else { return None };
        Some(self.schema.message(index))
    }

    pub(super) fn full_name(self) -> &'a str {
        &self.message.full_name
    }

    pub(super) fn is_map_entry(self) -> bool {
        self.message.is_map_entry
    }
}

/// The messages met so far.
#[derive(Default)]
struct Met {
    messages: Vec<MessageDescriptor>,
    numbers: HashMap<String, usize>,
}

impl Met {
    fn number(&mut self, message: MessageDescriptor) -> usize {
        *self.numbers.entry(message.full_name().to_owned()).or_insert_with(|| {
            self.messages.push(message);
            self.messages.len() - 1
        })
    }
}
