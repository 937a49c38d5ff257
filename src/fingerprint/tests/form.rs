//! Queries, URL-encoded forms and multipart bodies.

use super::*;

const FORMS: &[&[&str]] = &[
    &["a=1&b=2", "b=2&a=1", "&%61=%31&&b=2&"],
    &["a=1&a=2&b=3", "a=1&b=3&a=2"],
    &["a=2&a=1&b=3"],
    &["a=x+y", "a=x%20y", "a=x y"],
    &["a=x%2By", "a=x%2by"],
    &["a=xy"],
    &["a=%FF"],
    &["a=%FE"],
    &["a=é", "a=%C3%A9"],
    &["a[0]=1", "a%5B0%5D=1"],
    &["a"],
    &["a="],
    &["a=+"],
    &["a%3D"],
    &["=a"],
    &["a=1"],
    &["a=1&a=1"],
    &["a=1%26b%3D2", "a=1%26b=2"],
    &["a=1;b=2"],
    &["a=100%", "a=100%25"],
];

#[test]
fn a_form_counts_by_its_decoded_pairs() {
    assert_classes(FORMS, |form| typed(FORM, form));
}

#[test]
fn a_query_counts_by_its_decoded_pairs() {
    assert_classes(FORMS, |query| {
        Fingerprinter::new().fingerprint(Content::new("POST", "/", &Bytes::new()).query(query))
    });
}

#[test]
fn one_name_keeps_the_order_of_its_values_in_a_long_form() {
    let pairs = |name| (0..100).map(move |value| format!("{name}={value}&"));
    let interleaved: String = pairs("b").zip(pairs("a")).flat_map(|(b, a)| [b, a]).collect();
    let grouped: String = pairs("a").chain(pairs("b")).collect();
    assert_eq!(typed(FORM, interleaved), typed(FORM, grouped));
}

/// `|` stands for a line break and `@` for two dashes and the boundary.
fn body(template: &str, boundary: &str) -> String {
    template.replace('|', "\r\n").replace('@', &format!("--{boundary}"))
}

fn multipart(template: &str, boundary: &str) -> Fingerprint {
    typed(&format!("multipart/form-data; boundary={boundary}"), body(template, boundary))
}

#[test]
fn everything_but_the_boundary_counts() {
    let classes: &[&[&str]] = &[
        &["@|N: a||1|@|N: b||2|@--|", "@ \t|N: a||1|@|N: b||2|@--"],
        &["@|N: b||2|@|N: a||1|@--|"],
        &["@|N: a||1|@|N: b||3|@--|"],
        &["@|N: a||1|@|N: c||2|@--|"],
        &["@|N: a||1||@|N: b||2|@--|"],
        &["@|N: x|N: a||1|@|N: b||2|@--|"],
        &["@|N: a||1|N: b||2|@--|"],
        &["before|@|N: a||1|@|N: b||2|@--|"],
        &["@|N: a||1|@|N: b||2|@--|after"],
        &["@||no headers||1|@--"],
        &["@||no headers either||1|@--"],
        &["@--"],
    ];
    assert_classes(classes, |template| multipart(template, "one"));
    for template in classes.concat() {
        assert_eq!(multipart(template, "one"), multipart(template, "----Two2"), "{template}");
    }
}

#[test]
fn the_boundary_is_found_however_the_header_is_spelled() {
    for content_type in
        [r#"Multipart/Form-Data ;charset=utf-8; BOUNDARY="B""#, "multipart/mixed;boundary=B"]
    {
        assert_eq!(typed(content_type, body("@||1|@--", "B")), multipart("@||1|@--", "one"));
    }
}

#[test]
fn the_boundary_inside_a_line_is_content() {
    assert_ne!(multipart("@||a@|@--", "one"), multipart("@||a@|@--", "two"));
    assert_eq!(multipart("@||a--one|@--", "one"), multipart("@||a--one|@--", "two"));
}

#[test]
fn a_malformed_body_is_hashed_as_bytes() {
    for template in
        ["none", "@||1", "@||1|@", "@||1|@x||2|@--", "x@||1|@--", "@\n\n1\n@--", "@|@||1|@--"]
    {
        assert_eq!(multipart(template, "b"), specified(b'b', body(template, "b")), "{template}");
    }
}

/// A body whose fields have these dispositions, under the setting that sorts them.
fn unordered(subtype: &str, dispositions: &[&str]) -> Fingerprint {
    let part = |disposition| format!("@|content-disposition: form-data; {disposition}||x|");
    let body = body(&(dispositions.iter().map(part).collect::<String>() + "@--"), "b");
    let content_type = format!("multipart/{subtype}; boundary=b");
    post(&Fingerprinter::new().ignore_multipart_order(), &[("content-type", &content_type)], body)
        .unwrap()
}

#[test]
fn fields_change_places_only_if_their_names_are_plainly_independent() {
    for (a, b, may_swap) in [
        (r#"name="a""#, "Name=b", true),
        (r#"name="é"; filename="""#, r#"filename="a;b"; name="b""#, true),
        (r#"name="m[a]""#, r#"name="m[b]""#, true),
        (r#"name="a"; filename="1""#, "name=a; filename=2", false),
        (r#"name="m[][a]""#, r#"name="m[][b]""#, false),
        (r#"name="a""#, r#"name="\a""#, false),
        (r#"name="a""#, r#"name="%61""#, false),
        (r#"name="a""#, r#"name="=?utf-8?B?YQ==?=""#, false),
        (r#"name="a""#, "name=b; name*=utf-8''a", false),
        (r#"name="a""#, "name=b|Content-Disposition: form-data; name=a", false),
        (r#"name="a""#, "filename=b", false),
    ] {
        let swapped = unordered("form-data", &[b, a]);
        assert_eq!(unordered("form-data", &[a, b]) == swapped, may_swap, "{a} and {b}");
    }
    assert_ne!(
        unordered("mixed", &["name=a", "name=b"]),
        unordered("mixed", &["name=b", "name=a"])
    );
}
