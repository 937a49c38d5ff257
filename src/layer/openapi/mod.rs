//! Adds the layer's headers and rejections to an OpenAPI description.

mod codes;
mod merge;
mod schemas;

use std::collections::BTreeMap;

use http::Request;
use utoipa::{
    Modify,
    openapi::{
        Components, OpenApi, Ref, RefOr, Required, Response,
        path::{Operation, Parameter, ParameterBuilder, ParameterIn},
    },
};

use self::codes::MEANINGS;
use super::{IdempotencyLayer, config::Config};
use crate::{
    headers::{IDEMPOTENCY_ERROR, IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED},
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
                    let needs_key = self.config.needs_key(method);
                    self.config.describe_key(operation, needs_key, inherited, shared);
                    self.config.describe_responses(operation, needs_key, shared);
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

impl Config {
    fn needs_key(&self, method: &str) -> bool {
        let request = Request::builder().method(method).body(());
        request.is_ok_and(|request| self.requires_key_of(&request.into_parts().0))
    }

    fn describe_key(
        &self,
        operation: &mut Operation,
        needs_key: bool,
        inherited: &[RefOr<Parameter>],
        shared: &Components,
    ) {
        // Where another place will do, no one header is required.
        let is_required = needs_key && self.key_source.headers().count() == 1;
        let description = format!(
            "Names the operation, so that a retry with the same key does not run it again. The key \
             {} in {}.",
            if needs_key { "is required," } else { "goes" },
            self.key_source,
        );
        for name in self.key_source.headers().flatten() {
            let mut declared = operation.parameters.iter().flatten().chain(inherited);
            if declared.any(|parameter| merge::is_header(parameter, name.as_str(), shared)) {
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

    fn describe_responses(
        &self,
        operation: &mut Operation,
        needs_key: bool,
        shared: &mut Components,
    ) {
        // Any response of the handler's may be stored, as a handler can say that an error is final.
        for response in operation.responses.responses.values_mut() {
            let Some(response) = merge::owned(response, shared) else { continue };
            merge::add_header(response, IDEMPOTENCY_KEY.as_str(), schemas::echo_header());
            merge::add_header(response, IDEMPOTENT_REPLAYED.as_str(), schemas::replay_header());
        }
        let mut by_status = BTreeMap::<u16, Vec<_>>::new();
        for &(code, meaning) in MEANINGS {
            if needs_key || code != Code::KeyMissing {
                let status = self.renderer.statuses.get(&code).copied();
                let status = status.unwrap_or(self.renderer.dialect.status(code));
                by_status.entry(status.into()).or_default().push((code, meaning));
            }
        }
        for (status, codes) in by_status {
            let entry = merge::entry(&mut operation.responses, status);
            if let Some(response) = merge::owned(entry, shared) {
                self.describe_rejections(response, &codes, shared);
            }
        }
    }

    fn describe_rejections(
        &self,
        response: &mut Response,
        codes: &[(Code, &str)],
        shared: &mut Components,
    ) {
        let list = codes.iter().map(|(code, meaning)| format!("\n- `{code}`: {meaning}"));
        let (own, list) = (&response.description, list.collect::<String>());
        let description = format!("{own}\n\nWith an `Idempotency-Error` header:\n{list}");
        response.description = description.trim_start().to_owned();

        let code_header = schemas::code_header(codes.iter().map(|&(code, _)| code));
        merge::add_header(response, IDEMPOTENCY_ERROR.as_str(), code_header);
        merge::add_header(response, IDEMPOTENCY_KEY.as_str(), schemas::echo_header());
        merge::add_header(response, "retry-after", schemas::retry_after_header());

        // Only the application knows the bodies that its hook writes.
        if self.renderer.hook.is_none() {
            let dialect = self.renderer.dialect;
            let name = schemas::rejection_name(dialect);
            shared.schemas.entry(name.into()).or_insert_with(|| schemas::rejection(dialect).into());
            merge::add_body(response, dialect.media_type(), Ref::from_schema_name(name));
        }
    }
}
