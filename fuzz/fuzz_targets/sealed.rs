//! Sends two bodies under one key to a sealing layer, and then damages the record. A conflict names only
//! fields that differ, and a record that has been changed in any way opens nothing and runs nothing.

#![no_main]

use libfuzzer_sys::fuzz_target;
use serde_json::Value;
use tower_idempotency::{
    Code, KeyRing, Rejection, Store,
    store::{RecordId, Version, Write},
};
use tower_idempotency_fuzz::{block_on, keyed, layer, send};

fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(3, |&byte| byte == b'|');
    let [first, second, damage] = [(); 3].map(|()| parts.next().unwrap_or_default());
    block_on(async {
        let layer =
            layer().keyed_fingerprints(KeyRing::new([[7; 32]]).unwrap()).name_differing_fields(16);
        let rejection = async |body| {
            send(&layer, keyed("application/json", body))
                .await
                .extensions_mut()
                .remove::<Rejection>()
        };
        if rejection(first).await.is_some() {
            return;
        }
        if let Some(conflict) = rejection(second).await.filter(|it| it.code() == Code::KeyReused) {
            let pointers = conflict.details()["differs_in"].as_array().unwrap();
            assert!(pointers[0] == "content" && pointers.len() <= 17);
            if let [Ok(a), Ok(b)] = [first, second].map(serde_json::from_slice::<Value>) {
                for pointer in pointers[1..].iter().map(|it| it.as_str().unwrap()) {
                    assert!(differs(a.pointer(pointer), b.pointer(pointer)), "{pointer}");
                }
            }
        }

        let (store, id) = (layer.store(), RecordId::new("", "", "k").unwrap());
        let real = store.read(&id).await.unwrap().unwrap();
        let mut bytes = real.bytes().to_vec();
        // The first byte says that the record is sealed. Whoever can replace that can write any record.
        bytes[1..].iter_mut().zip(damage).for_each(|(byte, bits)| *byte ^= bits);
        bytes.truncate(bytes.len() - damage.len() % 3);
        let is_intact = bytes == real.bytes()[..];
        let write = Write::settled(bytes.into(), Version::from_bits(1), None);
        let _applied = store.replace(&id, real.version(), &write).await.unwrap();
        assert_eq!(
            rejection(first).await.map(|it| it.code()),
            (!is_intact).then_some(Code::StoreUnavailable)
        );
    });
});

/// serde_json rounds long numbers and drops repeated members, so it can tell only for other values.
fn differs(a: Option<&Value>, b: Option<&Value>) -> bool {
    a != b || matches!(a, Some(Value::Number(_) | Value::Object(_) | Value::Array(_)))
}
