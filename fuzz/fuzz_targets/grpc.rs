//! Checks that gzip makes no difference, that messages with one fingerprint decode alike, and
//! that the layer runs no message that does not decode.

#![no_main]

use std::{io::Write, sync::LazyLock};

use flate2::{Compression, write::GzEncoder};
use libfuzzer_sys::fuzz_target;
use prost_reflect::{
    DescriptorPool, DynamicMessage, MessageDescriptor,
    prost::{Message, encoding::encode_varint},
    prost_types::FileDescriptorSet,
};
use tower_idempotency::fingerprint::{ContentError, Descriptors, Fingerprint, Fingerprinter};
use tower_idempotency_fuzz::{block_on, fingerprint, keyed, layer, send};

const SCHEMA: &str = "
    syntax = 'proto3';
    package p;
    message M {
        M inner = 1;
        int32 number = 2;
        repeated sint64 numbers = 3;
        map<int32, bytes> by_number = 4;
        map<bool, M> by_flag = 5;
        map<string, uint64> by_name = 6;
        oneof choice { bytes left = 7; M right = 9; }
        repeated fixed32 words = 8;
        repeated M list = 10;
    }
    service S { rpc M(.p.M) returns (.p.M); }
";

static SETUP: LazyLock<(Fingerprinter, MessageDescriptor, Descriptors)> = LazyLock::new(|| {
    let file = vec![protox_parse::parse("p.proto", SCHEMA).unwrap()];
    let set = FileDescriptorSet { file }.encode_to_vec();
    let descriptors = Descriptors::decode(&set).unwrap();
    (
        Fingerprinter::new().descriptors(descriptors.clone()).max_depth(16).max_body_size(1 << 16),
        DescriptorPool::decode(&set[..]).unwrap().get_message_by_name("p.M").unwrap(),
        descriptors.exclude("p.M.right").unwrap(),
    )
});

fuzz_target!(|data: &[u8]| {
    let [cut, data @ ..] = data else { return };
    // Any frames, and any gzip, are read without a panic.
    let _ = of_body(data);
    let _ = of_body(&frame(1, data));

    if cut % 16 == 0 {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(data).unwrap();
        assert_eq!(of_body(&frame(1, &gzip.finish().unwrap())), of_body(&frame(0, data)));
    }

    runs_only_if_it_decodes(data);

    let (a, b) = data.split_at(usize::from(*cut).min(data.len()));
    let (ab, ba) = (data.to_vec(), [b, a].concat());
    decode_alike_if_equal(&ab, &ba);
    decode_alike_if_equal(a, b);
    // Occurrences of a message field are merged.
    decode_alike_if_equal(&[inner(a), inner(&ab)].concat(), &[inner(a), inner(&ba)].concat());
});

fn runs_only_if_it_decodes(message: &[u8]) {
    let layer = layer().descriptors(SETUP.2.clone()).max_depth(16);
    block_on(async {
        let response = send(&layer, keyed("application/grpc", &frame(0, message))).await;
        if response.headers().contains_key(tower_idempotency::headers::IDEMPOTENCY_ERROR) {
            assert_eq!(layer.store().used_bytes(), 0);
        } else {
            assert!(DynamicMessage::decode(SETUP.1.clone(), message).is_ok(), "{message:02x?}");
        }
    });
}

fn decode_alike_if_equal(a: &[u8], b: &[u8]) {
    let once = |bytes: &[u8]| DynamicMessage::decode(SETUP.1.clone(), bytes);
    // A second round drops empty lists, which `DynamicMessage` tells from absent ones.
    let decode = |bytes| once(bytes).and_then(|message| once(&message.encode_to_vec()));
    if let (Ok(first), Ok(second)) = (of_body(&frame(0, a)), of_body(&frame(0, b)))
        && first == second
    {
        // The debug output of a recursive message type never ends.
        assert!(decode(a).ok() == decode(b).ok(), "{a:02x?} against {b:02x?}");
    }
}

fn of_body(body: &[u8]) -> Result<Fingerprint, ContentError> {
    fingerprint(
        &SETUP.0,
        &[("content-type", b"application/grpc"), ("grpc-encoding", b"gzip")],
        body,
    )
}

fn frame(flag: u8, payload: &[u8]) -> Vec<u8> {
    [&[flag], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}

fn inner(message: &[u8]) -> Vec<u8> {
    let mut field = vec![0x0a];
    encode_varint(message.len() as u64, &mut field);
    [&field, message].concat()
}
