use super::*;

/// `|` stands for a line break and `@` for two dashes and the boundary.
fn body(template: &str, boundary: &str) -> String {
    template.replace('|', "\r\n").replace('@', &format!("--{boundary}"))
}

fn of(template: &str, boundary: &str) -> Fingerprint {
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
    assert_classes(classes, |template| of(template, "one"));
    for template in classes.concat() {
        assert_eq!(of(template, "one"), of(template, "----Two2"), "{template}");
    }
}

#[test]
fn the_boundary_is_found_however_the_header_is_spelled() {
    for content_type in
        [r#"Multipart/Form-Data ;charset=utf-8; BOUNDARY="B""#, "multipart/mixed;boundary=B"]
    {
        assert_eq!(typed(content_type, body("@||1|@--", "B")), of("@||1|@--", "one"));
    }
}

#[test]
fn the_boundary_inside_a_line_is_content() {
    assert_ne!(of("@||a@|@--", "one"), of("@||a@|@--", "two"));
    assert_eq!(of("@||a--one|@--", "one"), of("@||a--one|@--", "two"));
}

#[test]
fn a_malformed_body_is_hashed_as_bytes() {
    for template in
        ["none", "@||1", "@||1|@", "@||1|@x||2|@--", "x@||1|@--", "@\n\n1\n@--", "@|@||1|@--"]
    {
        assert_eq!(of(template, "b"), specified(b'b', body(template, "b")), "{template}");
    }
}
