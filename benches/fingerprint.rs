//! The cost of a JSON fingerprint, beside that of one SHA-256 of the same body.

mod support;

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use sha2::{Digest, Sha256};
use tower_idempotency::fingerprint::{Content, Fingerprinter};

fn main() {
    let fingerprinter = Fingerprinter::new();
    let json = HeaderValue::from_static("application/json");
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, json)]);

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("fingerprint");
    for (label, size) in support::SIZES {
        let body = support::payment_json(size);
        // A malformed body would be hashed as bytes, and look fast.
        serde_json::from_slice::<serde_json::Value>(&body).expect("the body is valid JSON");
        let content = Content::new("POST", "/v1/charges", &body).headers(&headers);

        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(BenchmarkId::new("sha256", label), |bencher| {
            bencher.iter(|| Sha256::digest(black_box(&body)));
        });
        group.bench_function(BenchmarkId::new("json", label), |bencher| {
            bencher.iter(|| fingerprinter.fingerprint(black_box(content)).unwrap());
        });
    }
    group.finish();
    criterion.final_summary();
}
