use super::*;

fn of(encoding: &str, limit: usize, body: &[u8]) -> Result<Fingerprint, ContentError> {
    let pairs = [("content-type", GRPC), ("grpc-encoding", encoding)];
    post(&Fingerprinter::new().max_body_size(limit), &pairs, body)
}

#[test]
fn gzip_makes_no_difference_and_other_compressions_are_hashed_as_they_came() {
    assert_classes(
        &[
            &[("", frame(0, b"ab")), ("zstd", frame(0, b"ab")), ("GZIP", frame(1, &gzip(b"ab")))],
            &[("", [frame(0, b"a"), frame(0, b"b")].concat())],
            &[("", frame(0, b"")), ("gzip", frame(1, &gzip(b"")))],
            &[("", vec![])],
            &[("zstd", frame(1, b"ab")), ("Zstd", frame(1, b"ab"))],
            &[("zstd", frame(1, b"ac"))],
            &[("snappy", frame(1, b"ab"))],
        ],
        |(encoding, body)| of(encoding, 100, body).unwrap(),
    );
}

#[test]
fn broken_framing_is_refused_with_its_cause() {
    let gzipped = gzip(b"ab");
    for (encoding, body, cause) in [
        ("", vec![0; 4], "is cut off"),
        ("", frame(0, b"ab")[..6].to_vec(), "is cut off"),
        ("", [frame(0, b"ab"), vec![0]].concat(), "is cut off"),
        ("", vec![0, 0xff, 0xff, 0xff, 0xff], "is cut off"),
        ("gzip", frame(2, &gzipped), "neither 0 nor 1"),
        ("", frame(1, &gzipped), "names no compression"),
        ("identity", frame(1, &gzipped), "names no compression"),
        ("gzip", frame(1, b"ab"), "not valid gzip"),
        ("gzip", frame(1, b""), "not valid gzip"),
        ("gzip", frame(1, &gzipped[..gzipped.len() - 1]), "not valid gzip"),
        ("gzip", frame(1, &gzipped.repeat(2)), "after the end of its gzip stream"),
    ] {
        let error = of(encoding, 100, &body).unwrap_err();
        assert!(matches!(error, ContentError::Unreadable { .. }));
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn the_limit_holds_for_all_frames_together_once_inflated() {
    let inflated = frame(0, &[0; 495]).repeat(2);
    let compressed = Bytes::from(frame(1, &gzip(&[0; 495])).repeat(2));
    assert_eq!(of("gzip", 1000, &compressed).unwrap(), of("", 1000, &inflated).unwrap());
    assert_eq!(inflate_grpc(&compressed, 1000).unwrap(), inflated);
    for limit in [999, 995, 500, 1] {
        assert_eq!(of("gzip", limit, &compressed), Err(ContentError::TooLarge { limit }));
        assert_eq!(of("", limit, &inflated), Err(ContentError::TooLarge { limit }));
        assert_eq!(inflate_grpc(&compressed, limit), Err(ContentError::TooLarge { limit }));
    }
    assert!(of("gzip", usize::MAX, &compressed).is_ok());
}

#[test]
fn inflation_stops_at_the_limit() {
    // Reading on to the end would meet the broken checksum.
    let mut bomb = gzip(&[0; 200_000]);
    let checksum = bomb.len() - 8;
    bomb[checksum] ^= 1;
    assert_eq!(of("gzip", 1000, &frame(1, &bomb)), Err(ContentError::TooLarge { limit: 1000 }));
}
