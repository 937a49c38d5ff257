use super::*;

fn under(fingerprinter: &Fingerprinter, content_type: &str, body: &str) -> u64 {
    let body = Bytes::copy_from_slice(body.as_bytes());
    let headers = headers(&[("content-type", content_type)]);
    fingerprinter.interpretation(Content::new("POST", PATH, &body).headers(&headers)).get()
}

pub(super) fn of(content_type: &str, body: &str) -> u64 {
    under(&Fingerprinter::new(), content_type, body)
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
        assert_eq!(of(content_type, body), 1, "{content_type}");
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
    assert_classes(classes, |content_type| of(content_type, "é"));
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
    assert_classes(classes, |form| of(FORM, form));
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
    assert_classes(classes, |body| under(&fingerprinter, JSON, body));
}
