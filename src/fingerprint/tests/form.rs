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
