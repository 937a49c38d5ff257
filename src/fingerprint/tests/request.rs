//! All but the body's canonical form: endpoints, headers, media types, raw digests, settings and
//! interpretations.

use super::*;

fn listing(names: &[&'static str]) -> Fingerprinter {
    names.iter().fold(Fingerprinter::new(), |it, name| it.header(HeaderName::from_static(name)))
}

fn raw(listed: &[&'static str], pairs: &[(&'static str, &str)], body: &'static str) -> RawDigest {
    listing(listed).raw(Content::new("POST", "/", &body.into()).headers(&headers(pairs)))
}

#[test]
fn no_part_of_a_request_runs_into_another() {
    let requests: &[&[[&str; 4]]] = &[
        &[["POST", "/a", "", ""]],
        &[["PUT", "/a", "", ""]],
        &[["POST/", "a", "", ""]],
        &[["POST", "/A", "", ""]],
        &[["POST", "/ab", "", ""]],
        &[["POST", "/a", "b", ""]],
        &[["POST", "/a?b", "", ""]],
        &[["POST", "/a", "", "b"]],
    ];
    let digests = |[method, path, query, body]: &[&'static str; 4]| {
        let body = Bytes::from(*body);
        let content = Content::new(method, path, &body).query(query);
        let fingerprinter = Fingerprinter::new();
        (fingerprinter.fingerprint(content), fingerprinter.raw(content).as_bytes().into_owned())
    };
    assert_classes(requests, |request| digests(request).0);
    assert_classes(requests, |request| digests(request).1);
}

#[test]
fn lengths_are_framed_in_leb128_and_bodies_of_any_length_are_hashed_whole() {
    for (len, prefix) in [(127, &[0x7f][..]), (128, &[0x80, 1]), (16_384, &[0x80, 0x80, 1])] {
        let path = "p".repeat(len);
        let input = [b"\x01\x03PUT", prefix, path.as_bytes(), b"\0\0b"].concat();
        let actual = Fingerprinter::new().fingerprint(Content::new("PUT", &path, &Bytes::new()));
        assert_eq!(actual.unwrap().as_bytes()[..], Sha256::digest(input)[..]);
    }
    for len in 0..1100 {
        let body: Vec<u8> = (0..len).map(|index| index as u8).collect();
        assert_eq!(typed("image/png", &body), specified(b'b', &body));
    }
}

#[test]
fn an_empty_body_is_no_body_whatever_its_type() {
    for content_type in [JSON, FORM, GRPC, "multipart/form-data; boundary=b", ""] {
        assert_eq!(typed(content_type, ""), specified(b'b', ""));
    }
}

#[test]
fn the_media_type_is_read_in_any_case_and_with_any_parameters() {
    assert_classes(
        &[
            &[JSON, "Application/JSON", " application/json ;\tx", "application/vnd.api+JSON;a=b"],
            &[FORM, "Application/X-WWW-Form-Urlencoded; charset=UTF-8"],
            &["", "text/plain", "application/jsonl", "text/plain; a=+json", "multipart/mixed"],
        ],
        |content_type| typed(content_type, "[1]"),
    );
    for (content_type, expected) in [
        ("application/grpc", [true, false, false]),
        ("Application/GRPC+proto ; a=b", [true, false, false]),
        ("application/grpc+json", [true, false, false]),
        ("application/grpc-web", [false, true, false]),
        ("application/GRPC-web-text+json; a=b", [false, true, false]),
        ("Text/Event-Stream; charset=utf-8", [false, false, true]),
        ("application/grpcx", [false; 3]),
        ("text/event-streams", [false; 3]),
        ("é", [false; 3]),
    ] {
        let headers = headers(&[("content-type", content_type)]);
        let actual = [is_grpc, is_grpc_web, is_event_stream].map(|is| is(&headers));
        assert_eq!(actual, expected, "{content_type}");
    }
    assert!(!is_grpc(&HeaderMap::new()));
}

#[test]
fn only_listed_headers_count() {
    let requests: &[&[&[(&str, &str)]]] = &[
        &[&[], &[("other", "1")]],
        &[&[("a", "")]],
        &[&[("a", "1")]],
        &[&[("b", "1")]],
        &[&[("a", "12")]],
        &[&[("a", "1"), ("a", "2")]],
        &[&[("a", "2"), ("a", "1")]],
        &[&[("a", "1"), ("b", "2")], &[("b", "2"), ("a", "1")]],
    ];
    assert_classes(requests, |pairs| post(&listing(&["b", "a"]), pairs, "x"));
    assert_classes(requests, |pairs| raw(&["b", "a"], pairs, "x").as_bytes().into_owned());
    assert_eq!(post(&listing(&["a"]), &[], "x"), Ok(specified(b'b', "x")));
}

#[test]
fn a_digest_stands_for_the_body() {
    let body = Bytes::from("not read");
    let content = Content::new("POST", PATH, &body).json().body_digest([7; 32]);
    assert_eq!(Fingerprinter::new().fingerprint(content), Ok(specified(b'd', [7; 32])));
}

#[test]
fn a_raw_digest_takes_in_whatever_says_how_to_read_the_body() {
    let body = Bytes::from_static(&[7; 32]);
    let content = Content::new("POST", "/", &body);
    let json = headers(&[("content-type", JSON)]);
    let grpc = headers(&[("content-type", GRPC)]);
    let gzipped = headers(&[("content-type", GRPC), ("grpc-encoding", "gzip")]);
    let requests: &[&[Content<'_>]] = &[
        &[content],
        &[content.json()],
        &[content.body_digest([7; 32])],
        &[content.body_digest([8; 32])],
        &[content.headers(&json)],
        &[content.headers(&grpc)],
        &[content.headers(&gzipped)],
    ];
    assert_classes(requests, |content| Fingerprinter::new().raw(*content).as_bytes().into_owned());
}

#[test]
fn an_identical_request_matches_whichever_headers_are_listed() {
    let sent = [("a", "1"), ("b", "2")];
    let lists: [&[&str]; 4] = [&[], &["a"], &["b", "c"], &["a", "b"]];
    for then in lists {
        for now in lists {
            assert!(raw(now, &sent, "x").matches(&raw(then, &sent, "x")));
            assert!(!raw(now, &sent, "y").matches(&raw(then, &sent, "x")));
            let both_list_b = then.contains(&"b") && now.contains(&"b");
            assert_eq!(raw(now, &sent[..1], "x").matches(&raw(then, &sent, "x")), !both_list_b);
        }
    }
}

#[test]
fn a_raw_digest_is_read_back_and_does_not_reveal_a_shared_header() {
    let [first, second] = ["x", "y"].map(|body| raw(&["a"], &[("a", "1")], body));
    let bytes = first.as_bytes();
    assert_ne!(bytes[40..], second.as_bytes()[40..]);
    for len in 0..=bytes.len() {
        let read = RawDigest::from_bytes(&bytes[..len]).map(|read| read.as_bytes().into_owned());
        assert_eq!(read, [32, 56].contains(&len).then(|| bytes[..len].to_vec()));
    }
}

#[test]
fn the_settings_digest_changes_with_what_can_change_a_fingerprint() {
    let selecting = |covers: &[&str], excludes: &[&str], ignores: &[&str]| {
        let selection = Selection::new().covers(covers)?.excludes(excludes)?.ignores(ignores)?;
        Ok::<_, InvalidPointer>(Fingerprinter::new().selection(selection))
    };
    assert_classes(
        &[
            &[
                Fingerprinter::default(),
                Fingerprinter::new().max_depth(3).max_body_size(1),
                selecting(&[""], &[], &["/a"]).unwrap(),
            ],
            &[selecting(&["/a"], &[], &[]).unwrap()],
            &[selecting(&[], &["/a"], &[]).unwrap()],
            &[["/a", "/b", "/a"], ["/b", "/b", "/a"]].map(|it| selecting(&it, &[], &[]).unwrap()),
            &[listing(&["a"])],
            &[listing(&["a", "b"]), listing(&["b", "a", "b"])],
        ],
        Fingerprinter::settings,
    );
}

#[test]
fn nonsensical_limits_are_refused_when_they_are_set() {
    let accepted = |set: fn(Fingerprinter, usize) -> Fingerprinter, value| {
        std::panic::catch_unwind(|| set(Fingerprinter::new(), value)).is_ok()
    };
    let depths = [0, 1, 512, 513].map(|levels| accepted(Fingerprinter::max_depth, levels));
    assert_eq!(depths, [false, true, true, false]);
    assert_eq!([0, 1].map(|bytes| accepted(Fingerprinter::max_body_size, bytes)), [false, true]);
    assert_eq!(Fingerprinter::new().get_max_body_size(), 4 * 1024 * 1024);
}

#[test]
fn a_fingerprint_is_64_hex_digits_as_text() {
    let text = "0f".repeat(32);
    let fingerprint = Fingerprint::from_bytes([15; 32]);
    assert_eq!(text.to_uppercase().parse(), Ok(fingerprint));
    assert_eq!(format!("{fingerprint:?}"), format!("Fingerprint({text})"));
    assert_eq!(serde_json::to_value(fingerprint).unwrap(), text);
    assert_eq!(serde_json::from_value::<Fingerprint>(text.clone().into()).unwrap(), fingerprint);
    for wrong in [&text[2..], &format!("{text}00"), &"g".repeat(64), &"é".repeat(32)] {
        let error = serde_json::from_value::<Fingerprint>(wrong.into()).unwrap_err();
        assert_eq!(error.to_string(), "a fingerprint must be exactly 64 hex digits");
    }
}

#[test]
fn debug_output_holds_no_secrets() {
    let body = Bytes::from("secret");
    let content = Content::new("POST", "/a", &body).query("secret");
    assert_eq!(format!("{content:?}"), r#"Content { method: "POST", path: "/a", .. }"#);
}

fn interpretation_under(fingerprinter: &Fingerprinter, content_type: &str, body: &str) -> u64 {
    let body = Bytes::copy_from_slice(body.as_bytes());
    let headers = headers(&[("content-type", content_type)]);
    fingerprinter.interpretation(Content::new("POST", PATH, &body).headers(&headers)).get()
}

pub(super) fn interpretation(content_type: &str, body: &str) -> u64 {
    interpretation_under(&Fingerprinter::new(), content_type, body)
}

#[test]
fn a_plain_request_is_one() {
    for (content_type, body) in [
        (JSON, "{}"),
        ("Application/JSON ; charset=\"UTF8\"", "\"é\""),
        ("application/json;charset=ISO-8859-1", "{}"),
        ("application/json;", "{}"),
        (FORM, "a=1&b=%5B&m[a]=1&m[b]=2&tags[]=x&tags[]=y"),
        ("application/grpc+proto", "x"),
        ("text/csv", ""),
    ] {
        assert_eq!(interpretation(content_type, body), 1, "{content_type}");
    }
    let body = Bytes::from("{}");
    let job = Content::new("JOB", "name", &body).json().authority(Some("unlisted"));
    assert_eq!(Fingerprinter::new().interpretation(job).get(), 1);
}

#[test]
fn a_media_type_counts_but_not_its_spelling() {
    let classes: &[&[&str]] = &[
        &[JSON, "application/json; charset=utf-8"],
        &["application/json; charset=latin1", "application/json;Charset=\"LATIN1\""],
        &["application/a+json", "Application/A+JSON ; charset=UTF-8", "application/a+json;"],
        &["application/a+json; v=1; p=x", "application/a+json;P=\"x\";V=1"],
        &["application/a+json; v=1; p=X"],
        &["application/a+json; v=1; v=2"],
        &["application/a+json; v=2; v=1"],
        &["application/a+json; odd"],
        &["application/a+json; odder"],
        &["multipart/form-data; boundary=a", "multipart/form-data; boundary=b"],
        &["multipart/mixed; boundary=a"],
        &["application/grpc+json"],
        &["application/x-www-form-urlencoded; charset=latin1"],
        &[""],
    ];
    assert_classes(classes, |content_type| interpretation(content_type, "é"));
}

#[test]
fn the_type_counts_also_where_a_digest_stands_for_the_body() {
    let body = Bytes::new();
    assert_classes(&[&[JSON, "application/JSON"], &[FORM], &[""]], |content_type| {
        let headers = headers(&[("content-type", content_type)]);
        let content = Content::new("PUT", "/", &body).body_digest([1; 32]).headers(&headers);
        Fingerprinter::new().interpretation(content)
    });
}

#[test]
fn names_keep_their_order_where_one_can_change_what_another_means() {
    let classes: &[&[&str]] = &[
        &["a[x]&a[y]&ab&a_[]", "a_[]&ab&a[y]&a[x]"],
        &["a[][x]&a[][y]&aZ&b", "b&a[][x]&aZ&a[][y]"],
        &["a[][y]&a[][x]"],
        &["a[]&a[0]"],
        &["a[0]&a[]"],
        &["a&aZ&a[b][c]"],
        &["a[b][c]&aZ&a"],
        &["o[l][][x]&o[l][][y]&o[id]&p[]&p", "p[]&o[id]&o[l][][x]&p&o[l][][y]"],
    ];
    assert_classes(classes, |form| interpretation(FORM, form));
}

#[test]
fn an_excluded_query_parameter_has_no_place_in_the_order() {
    let (fingerprinter, body) =
        (Fingerprinter::new().exclude_query_parameter("a[n]"), Bytes::new());
    let content = Content::new("POST", "/", &body).query("a[]=1&a[n]=2");
    assert_eq!(fingerprinter.interpretation(content).get(), 1);
}

#[test]
fn a_listed_host_that_is_only_in_the_authority_counts() {
    let (fingerprinter, body) = (Fingerprinter::new().header(http::header::HOST), Bytes::new());
    let classes: &[&[(Option<&str>, Option<&str>)]] = &[
        &[(Some("a"), None), (Some("a"), Some("A")), (None, None)],
        &[(None, Some("a")), (None, Some("A"))],
        &[(None, Some("b")), (Some("a"), Some("b"))],
    ];
    assert_classes(classes, |&(host, authority)| {
        let headers = headers(host.map(|host| ("host", host)).as_slice());
        let content = Content::new("POST", "/", &body).authority(authority).headers(&headers);
        fingerprinter.interpretation(content)
    });
}

#[test]
fn a_shadowed_pointer_counts_by_its_value_unless_it_is_in_doubt() {
    let selection = Selection::new().covers(["/m/a", "/m/b", "/z"]).unwrap().excludes(["/m"]);
    let fingerprinter = Fingerprinter::new().selection(selection.unwrap());
    let classes: &[&[&str]] = &[
        &["{}", r#"{"m":{"c":1},"z":1}"#],
        &[r#"{"m":{"a":1}}"#, r#"{"m":{"c":2,"a":1.0 }}"#],
        &[r#"{"m":{"b":1}}"#],
        &[r#"{"m":{"a":"1"}}"#],
        &[r#"{"m":{"a":null}}"#],
        &[r#"{"m":{"a":1},"m":{}}"#],
        &[r#"{"m":{},"m":{"a":1}}"#],
    ];
    assert_classes(classes, |body| interpretation_under(&fingerprinter, JSON, body));
}
