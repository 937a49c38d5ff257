//! Adds to an operation's description without losing what the application has put there.

use std::collections::BTreeMap;

use utoipa::openapi::{
    Components, Content, Header, Ref, RefOr, Response, Responses, Schema,
    path::{Parameter, ParameterIn},
    schema::AnyOfBuilder,
};

/// Whether `parameter` is the header `name`, or refers to it.
pub(crate) fn is_header(parameter: &RefOr<Parameter>, name: &str, shared: &Components) -> bool {
    match parameter {
        RefOr::T(parameter) => Some(parameter),
        RefOr::Ref(reference) => resolve(reference, "parameters", &shared.parameters),
    }
    .is_some_and(|it| it.parameter_in == ParameterIn::Header && it.name.eq_ignore_ascii_case(name))
}

/// The response, to be changed. A shared one is copied first, because other operations use it too.
/// `None` for a reference that cannot be followed, such as one to another document.
pub(crate) fn owned<'a>(
    response: &'a mut RefOr<Response>,
    shared: &Components,
) -> Option<&'a mut Response> {
    if let RefOr::Ref(reference) = response {
        *response = RefOr::T(resolve(reference, "responses", &shared.responses)?.clone());
    }
    match response {
        RefOr::T(response) => Some(response),
        RefOr::Ref(_) => None,
    }
}

/// The entry for `status`. A new one hides the entry for its range, or the default one, so it starts
/// as a copy of that.
pub(crate) fn entry(responses: &mut Responses, status: u16) -> &mut RefOr<Response> {
    let responses = &mut responses.responses;
    let hidden = responses.get(&format!("{}XX", status / 100)).or(responses.get("default"));
    let new = hidden.cloned().unwrap_or(RefOr::T(Response::default()));
    responses.entry(status.to_string()).or_insert(new)
}

fn has_header(response: &Response, name: &str) -> bool {
    response.headers.keys().any(|other| other.eq_ignore_ascii_case(name))
}

pub(crate) fn add_header(response: &mut Response, name: &str, header: Header) {
    if !has_header(response, name) {
        response.headers.insert(name.to_owned(), RefOr::T(header));
    }
}

/// Allows `body` too, beside whatever the handler answers with this status.
pub(crate) fn add_body(response: &mut Response, media_type: &str, body: Ref) {
    match response.content.get_mut(media_type) {
        Some(RefOr::T(Content { schema: Some(own), .. })) => {
            let either = AnyOfBuilder::new().item(own.clone()).item(body).build();
            *own = RefOr::T(Schema::AnyOf(either));
        }
        // Content without a schema allows every body already, and shared content is not ours.
        Some(_) => {}
        None => _ = response.content.insert(media_type.into(), RefOr::T(Content::new(Some(body)))),
    }
}

fn resolve<'a, T>(
    reference: &Ref,
    section: &str,
    items: &'a BTreeMap<String, RefOr<T>>,
) -> Option<&'a T> {
    let name = reference.ref_location.strip_prefix(&format!("#/components/{section}/"))?;
    match items.get(name)? {
        RefOr::T(item) => Some(item),
        RefOr::Ref(_) => None,
    }
}
