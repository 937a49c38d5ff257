//! Adds the layer's headers and rejections to an OpenAPI description, and keeps whatever the application
//! has put there.

mod schemas;

use std::collections::BTreeMap;

use utoipa::{
    Modify,
    openapi::{
        Components, Content, Header, OpenApi, Ref, RefOr, Required, Response, Responses, Schema,
        path::{Operation, Parameter, ParameterBuilder, ParameterIn},
        schema::AnyOfBuilder,
    },
};

use self::schemas::MEANINGS;
use super::{IdempotencyLayer, config::Config};
use crate::{
    headers::{IDEMPOTENCY_ERROR, IDEMPOTENCY_KEY, IDEMPOTENCY_STATE, IDEMPOTENT_REPLAYED},
    rejection::Code,
    store::Store,
};

/// Describes the layer in every operation that can have a key: its key's headers, its response
/// headers, and its rejections with the dialect and the statuses that it has now.
///
/// An operation that some layer has described already is left alone. See the
/// [guide](crate::manual::dialects#openapi).
///
/// ```
/// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
/// use utoipa::Modify;
///
/// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant());
/// # let mut api = utoipa::openapi::OpenApi::default();
/// layer.modify(&mut api);
/// ```
impl<S: Store> Modify for IdempotencyLayer<S> {
    fn modify(&self, api: &mut OpenApi) {
        let config = &*self.config;
        let shared = api.components.get_or_insert_default();
        for path in api.paths.paths.values_mut() {
            let inherited = path.parameters.as_deref().unwrap_or_default();
            let usual = [
                ("POST", &mut path.post),
                ("PUT", &mut path.put),
                ("PATCH", &mut path.patch),
                ("DELETE", &mut path.delete),
                ("QUERY", &mut path.query),
            ];
            let usual = usual.into_iter().filter_map(|(method, it)| Some((method, it.as_mut()?)));
            let others = path.additional_operations.iter_mut().map(|(name, it)| (&**name, it));
            for (method, operation) in usual.chain(others) {
                if !is_described(operation) {
                    let needs_key =
                        method.parse().is_ok_and(|method| config.requires_key_for(&method));
                    describe_key(config, operation, needs_key, inherited, shared);
                    if config.respond_async.is_some() {
                        describe_acceptance(operation, inherited, shared);
                    }
                    describe_responses(config, operation, needs_key, shared);
                }
            }
        }
    }
}

fn is_described(operation: &Operation) -> bool {
    operation.responses.responses.values().any(|response| {
        matches!(response, RefOr::T(it) if it.headers.contains_key(IDEMPOTENCY_ERROR.as_str()))
    })
}

fn describe_key(
    config: &Config,
    operation: &mut Operation,
    needs_key: bool,
    inherited: &[RefOr<Parameter>],
    shared: &Components,
) {
    // Where another place will do, no one header is required.
    let is_required = needs_key && config.key_source.headers().count() == 1;
    let description = format!(
        "Names the operation, so that a retry with the same key does not run it again. The key \
             {} in {}.",
        if needs_key { "is required," } else { "goes" },
        config.key_source,
    );
    for name in config.key_source.headers().flatten() {
        let mut declared = operation.parameters.iter().flatten().chain(inherited);
        if declared.any(|parameter| is_header(parameter, name.as_str(), shared)) {
            continue;
        }
        let parameter = ParameterBuilder::new()
            .name(name.as_str())
            .parameter_in(ParameterIn::Header)
            .required(if is_required { Required::True } else { Required::False })
            .description(Some(&description))
            .schema(Some(schemas::key()));
        operation.parameters.get_or_insert_default().push(RefOr::T(parameter.build()));
    }
}

fn describe_acceptance(
    operation: &mut Operation,
    inherited: &[RefOr<Parameter>],
    shared: &mut Components,
) {
    let mut declared = operation.parameters.iter().flatten().chain(inherited);
    if !declared.any(|parameter| is_header(parameter, "prefer", shared)) {
        let parameter = ParameterBuilder::new()
            .name("prefer")
            .parameter_in(ParameterIn::Header)
            .required(Required::False)
            .description(Some("With `respond-async`, the answer may be a 202 (RFC 7240)."))
            .schema(Some(schemas::text()));
        operation.parameters.get_or_insert_default().push(RefOr::T(parameter.build()));
    }
    let entry = response_entry(&mut operation.responses, 202);
    let Some(response) = own_response(entry, shared) else { return };
    let meaning = "With an `Idempotency-State` header: the operation is stored, and has not ended.";
    response.description = format!("{}\n\n{meaning}", response.description).trim_start().to_owned();
    add_header(response, "location", schemas::location_header());
    add_header(response, "preference-applied", schemas::preference_header());
    add_header(response, "retry-after", schemas::retry_after_header());
    shared.schemas.entry(schemas::ACCEPTED.into()).or_insert_with(|| schemas::accepted().into());
    add_body(response, "application/json", Ref::from_schema_name(schemas::ACCEPTED));
}

fn describe_responses(
    config: &Config,
    operation: &mut Operation,
    needs_key: bool,
    shared: &mut Components,
) {
    // Any response of the handler's may be stored, as a handler can say that an error is final.
    for (status, response) in &mut operation.responses.responses {
        let Some(response) = own_response(response, shared) else { continue };
        add_header(response, IDEMPOTENCY_KEY.as_str(), schemas::echo_header());
        add_header(response, IDEMPOTENT_REPLAYED.as_str(), schemas::replay_header());
        // Any that is not an error may be an interim response.
        if config.keep.is_some() && !status.starts_with(['4', '5']) {
            add_header(response, IDEMPOTENCY_STATE.as_str(), schemas::state_header());
        }
    }
    let mut by_status = BTreeMap::<u16, Vec<_>>::new();
    for &(code, meaning) in MEANINGS {
        if needs_key || code != Code::KeyMissing {
            let status = config.renderer.status(code);
            by_status.entry(status.into()).or_default().push((code, meaning));
        }
    }
    for (status, codes) in by_status {
        let entry = response_entry(&mut operation.responses, status);
        if let Some(response) = own_response(entry, shared) {
            describe_rejections(config, response, &codes, shared);
        }
    }
}

fn describe_rejections(
    config: &Config,
    response: &mut Response,
    codes: &[(Code, &str)],
    shared: &mut Components,
) {
    let list = codes.iter().map(|(code, meaning)| format!("\n- `{code}`: {meaning}"));
    let (own, list) = (&response.description, list.collect::<String>());
    let description = format!("{own}\n\nWith an `Idempotency-Error` header:\n{list}");
    response.description = description.trim_start().to_owned();

    let code_header = schemas::code_header(codes.iter().map(|&(code, _)| code));
    add_header(response, IDEMPOTENCY_ERROR.as_str(), code_header);
    add_header(response, IDEMPOTENCY_KEY.as_str(), schemas::echo_header());
    add_header(response, "retry-after", schemas::retry_after_header());

    // Only the application knows the bodies that its hook writes.
    if config.renderer.hook.is_none() {
        let dialect = config.renderer.dialect;
        let name = schemas::rejection_name(dialect);
        shared.schemas.entry(name.into()).or_insert_with(|| schemas::rejection(dialect).into());
        add_body(response, dialect.media_type(), Ref::from_schema_name(name));
    }
}

/// Whether `parameter` is the header `name`, or refers to it.
fn is_header(parameter: &RefOr<Parameter>, name: &str, shared: &Components) -> bool {
    match parameter {
        RefOr::T(parameter) => Some(parameter),
        RefOr::Ref(reference) => follow_ref(reference, "parameters", &shared.parameters),
    }
    .is_some_and(|it| it.parameter_in == ParameterIn::Header && it.name.eq_ignore_ascii_case(name))
}

/// The response, to be changed. A shared one is copied first, because other operations use it too.
/// `None` for a reference that cannot be followed, such as one to another document.
fn own_response<'a>(
    response: &'a mut RefOr<Response>,
    shared: &Components,
) -> Option<&'a mut Response> {
    if let RefOr::Ref(reference) = response {
        *response = RefOr::T(follow_ref(reference, "responses", &shared.responses)?.clone());
    }
    match response {
        RefOr::T(response) => Some(response),
        RefOr::Ref(_) => None,
    }
}

/// The entry for `status`. A new one hides the entry for its range, or the default one, so it starts
/// as a copy of that.
fn response_entry(responses: &mut Responses, status: u16) -> &mut RefOr<Response> {
    let responses = &mut responses.responses;
    let hidden = responses.get(&format!("{}XX", status / 100)).or(responses.get("default"));
    let new = hidden.cloned().unwrap_or(RefOr::T(Response::default()));
    responses.entry(status.to_string()).or_insert(new)
}

fn has_header(response: &Response, name: &str) -> bool {
    response.headers.keys().any(|other| other.eq_ignore_ascii_case(name))
}

fn add_header(response: &mut Response, name: &str, header: Header) {
    if !has_header(response, name) {
        response.headers.insert(name.to_owned(), RefOr::T(header));
    }
}

/// Allows `body` too, beside whatever the handler answers with this status.
fn add_body(response: &mut Response, media_type: &str, body: Ref) {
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

fn follow_ref<'a, T>(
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
