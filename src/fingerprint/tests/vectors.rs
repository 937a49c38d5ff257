//! Fixed vectors. Records hold these digests, so a change here turns retries into conflicts.
//!
//! The values come from a second implementation of `docs/formats.md`.

use super::*;

fn charge(content_type: &str, body: &'static [u8]) -> String {
    let (body, headers) = (Bytes::from(body), headers(&[("content-type", content_type)]));
    let content = Content::new("POST", "/charges", &body).headers(&headers);
    Fingerprinter::new().fingerprint(content).unwrap().to_string()
}

fn versioned() -> Fingerprinter {
    Fingerprinter::new().header(HeaderName::from_static("api-version"))
}

#[test]
fn each_kind_of_body() {
    assert_eq!(charge("", b""), "313c92647130b38fbd7df986f554f9517e8df0c8e5a91f02e1580f251d5e11a5");
    assert_eq!(
        charge(JSON, br#"{"b":[true,false,null,"\u00e9"],"a":12.50,"c":1e30}"#),
        "8c2b12151d66950b3d9fb09c85eda65efdedc8c7f2b7865cd4dcbe04c0eb388b"
    );
    assert_eq!(
        charge(FORM, b"b=%FF&a=2&a=1&c"),
        "15e7fd2eaac71ef05416fbdf5fc47096d788f2554c87723511a4503599719b2b"
    );
    assert_eq!(
        charge(
            "multipart/form-data; boundary=x",
            b"--x\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\n1\r\n--x--\r\n"
        ),
        "31a960ace72d2644bea690d779cc324a1f773df023c0376de3f76e6b0f46981a"
    );
    assert_eq!(
        charge(GRPC, b"\0\0\0\0\x02\x08\x01"),
        "cd7324b8794c9248751b4ffcc6e481d08d8a13cfdab5ffdb195e550548ce065e"
    );
}

#[test]
fn a_query_and_a_listed_header() {
    let body = Bytes::from("hello");
    let headers = headers(&[("content-type", "text/plain"), ("api-version", "2")]);
    let content = Content::new("POST", "/charges", &body).query("b=2&a=x+y").headers(&headers);
    assert_eq!(
        versioned().fingerprint(content).unwrap().to_string(),
        "a7aa7d41dcff97621fd24cfe4538780011fc6b7638d2ef2d66eefa3c6efd2bb2"
    );
    assert_eq!(
        hex::encode(versioned().raw(content).as_bytes()),
        "386996218b7a958c1939c4ce6122094e784960b2adcef8c3d5c4a4f224d083b5\
         a27e91fe2ef2baf8423467479f332872fa47c079a3f6ba4a"
    );
}

#[test]
fn a_selection_with_a_hole() {
    let fingerprinter = Fingerprinter::new().selection(Selection::new().covers(["/b/1"]).unwrap());
    let actual =
        post(&fingerprinter, &[("content-type", JSON)], r#"{"b":[true,false,null],"a":1}"#);
    assert_eq!(
        actual.unwrap().to_string(),
        "10c963ddc913c5f4cb3987efa17794e3a2bf1336fd388da7a9510542efa9dfc8"
    );
}

#[test]
#[cfg(feature = "grpc")]
fn a_message_with_descriptors() {
    let message = hex::decode("7d01000000500122050a0162100222050a016110011a0201020801").unwrap();
    let fingerprinter = super::protobuf::with_schema(&["p.M.right"]);
    assert_eq!(
        post(&fingerprinter, &[("content-type", GRPC)], frame(0, &message)).unwrap().to_string(),
        "78b99eafd969d4e9061e805b175a150c327fede6a15247235ded0be3bc1308a1"
    );
}

#[test]
fn settings() {
    let fingerprinter = versioned().selection(Selection::new().excludes(["/a"]).unwrap());
    let expected = if cfg!(feature = "axum") { 0xdf04_9669 } else { 0xb9ab_18bb };
    assert_eq!(fingerprinter.settings(), expected);
}

#[test]
fn settings_that_make_more_requests_match() {
    let fingerprinter = Fingerprinter::new().ignore_multipart_order().exclude_query_parameter("n");
    let expected = if cfg!(feature = "axum") { 0xa5ad_435b } else { 0x909b_8a3f };
    assert_eq!(fingerprinter.settings(), expected);
}

#[test]
fn interpretations() {
    use super::request::interpretation as of;

    assert_eq!(of("application/merge-patch+json", "{}"), 0x5065_68ba_25b1_2a3b);
    assert_eq!(of("Text/CSV; Header=Present; charset=Latin1", "a"), 0x24c7_db12_c093_8042);
    assert_eq!(of(FORM, "a[][n]=1&b=2&a[][m]=3&a[][n]=4"), 0x6629_4071_7a38_4db3);

    let selection = Selection::new().covers(["/meta/order"]).unwrap().excludes(["/meta/*"]);
    let fingerprinter =
        Fingerprinter::new().selection(selection.unwrap()).header(http::header::HOST);
    let body = Bytes::from(r#"{"meta":{"order":17}}"#);
    let headers = headers(&[("content-type", "application/x+json")]);
    let content = Content::new("POST", "/", &body).query("a[b]=1&a=2").headers(&headers);
    let with_every_fact = fingerprinter.interpretation(content.authority(Some("Shop.example")));
    assert_eq!(with_every_fact.get(), 0x04e7_8881_eb99_a0f1);
}
