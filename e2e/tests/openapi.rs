//! The OpenAPI description, checked by validators that are not this crate's.

use http::StatusCode;
use roas::validation::{Options, Validate};
use serde_json::{Value, json};
use tower_idempotency::{
    Attempt, Code, Dialect, IdempotencyLayer, KeepRequests, KeySource, MemoryStore, Store,
};
use utoipa::{
    Modify, OpenApi,
    openapi::{
        Ref, RefOr,
        path::{ParameterBuilder, ParameterIn},
    },
};

use crate::support::*;

const DIALECTS: [Dialect; 4] =
    [Dialect::Default, Dialect::Ietf, Dialect::Stripe, Dialect::AgenticCommerce];

#[expect(dead_code, reason = "only the descriptions are used")]
mod shop {
    #[derive(utoipa::ToSchema, utoipa::ToResponse)]
    #[response(description = "Refused")]
    pub(super) struct Refusal {
        reason: String,
    }

    #[utoipa::path(
        method(get, post, put, patch, delete),
        path = "/v1/charges",
        responses((status = 201, description = "Charged"))
    )]
    fn charge() {}

    #[utoipa::path(post, path = "/v1/refunds", responses(
        (status = 409, response = Refusal),
        (status = "4XX", description = "Refused", body = Refusal),
        (status = "default", description = "Failed", body = Refusal),
    ))]
    fn refund() {}

    #[derive(utoipa::OpenApi)]
    #[openapi(paths(charge, refund), components(responses(Refusal)))]
    pub(super) struct Api;
}

fn undescribed() -> utoipa::openapi::OpenApi {
    let mut api = shop::Api::openapi();
    // The macro gives every method of a function the same id, which is invalid.
    let path = api.paths.paths.get_mut("/v1/charges").unwrap();
    for operation in [&mut path.get, &mut path.put, &mut path.patch, &mut path.delete] {
        operation.as_mut().unwrap().operation_id = None;
    }
    api
}

fn validate(api: &Value) -> Result<(), String> {
    let spec: roas::v3_1::spec::Spec =
        serde_json::from_value(api.clone()).map_err(|error| error.to_string())?;
    let options = Options::IgnoreMissingTags | Options::IgnoreUnusedResponses;
    spec.validate(options, None).map_err(|error| error.to_string())
}

fn valid(api: &utoipa::openapi::OpenApi) -> Value {
    let api = serde_json::to_value(api).unwrap();
    assert_eq!(validate(&api), Ok(()));
    api
}

fn described<S: Store>(layer: &IdempotencyLayer<S>) -> Value {
    let mut api = undescribed();
    layer.modify(&mut api);
    valid(&api)
}

/// Whether `value` fits the schema at a path within the responses of a POST.
fn fits(api: &Value, route: &str, path: &[&str], value: &Value) -> bool {
    let path = [&["paths", route, "post", "responses"], path, &["schema"]].concat();
    let pointer: String = path.iter().map(|name| format!("/{}", name.replace('/', "~1"))).collect();
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("urn:api", api.clone()).unwrap();
    let schema = compiler.compile(&format!("urn:api#{pointer}"), &mut schemas).unwrap();
    schemas.validate(value, schema).is_ok()
}

/// One real rejection of each kind that a request can provoke at will.
async fn rejections(layer: &IdempotencyLayer<Faulty>) -> Vec<Answer> {
    let layer = layer.clone().max_body_size(1000).max_depth(4).max_response_size(100);
    let (app, gate) = App::gated(&layer);
    let _first = tokio::spawn(app.send(keyed("k")));
    gate.reached_by(1).await;
    App::with(&layer, async |_, _| StatusCode::BAD_GATEWAY).send(keyed("unknown")).await;
    App::with(&layer, async |_, _| "a".repeat(200)).send(keyed("large")).await;

    let mut answers = Vec::new();
    for (request, code) in [
        (keyed("k").carrying("{}"), "KEY_REUSED"),
        (keyed("k"), "IN_FLIGHT"),
        (keyed("unknown"), "RECONCILE_REQUIRED"),
        (keyed("large"), "RESPONSE_NOT_STORED"),
        (post("/v1/charges", "{}"), "KEY_MISSING"),
        (keyed(""), "KEY_INVALID"),
        (keyed("new").without(TENANT), "SCOPE_INVALID"),
        (keyed("new").carrying("[[[[[[]]]]]]"), "BODY_TOO_DEEP"),
        (keyed("new").carrying("1".repeat(2000)), "BODY_TOO_LARGE"),
        (keyed("new"), "STORE_UNAVAILABLE"),
    ] {
        layer.store().always((code == "STORE_UNAVAILABLE").then_some(Fault::Refuse));
        let answer = app.send(request).await;
        assert_eq!(answer.code(), Some(code));
        answers.push(answer);
    }
    answers
}

#[tokio::test]
async fn real_rejections_match_the_description_in_every_dialect() {
    for (dialect, is_overridden) in DIALECTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut layer = layer(Faulty::new(MemoryStore::new())).dialect(dialect).require_key();
        if is_overridden {
            layer = layer.status(Code::InFlight, StatusCode::LOCKED);
        }
        let api = described(&layer);
        for answer in rejections(&layer).await {
            let status = answer.status.to_string();
            let content = [&status, "content", answer.header("content-type").unwrap()];
            for route in ["/v1/charges", "/v1/refunds"] {
                assert!(fits(&api, route, &content, &answer.json()), "{dialect:?}: {answer:?}");
                assert!(!fits(&api, route, &content, &json!({"error": {}})));
            }
            for name in ["idempotency-error", "idempotency-key", "retry-after"] {
                let Some(text) = answer.header(name) else { continue };
                let value = serde_json::from_str(text).unwrap_or(json!(text));
                let header = [&status, "headers", name];
                assert!(fits(&api, "/v1/charges", &header, &value), "{name} of {answer:?}");
            }
        }
    }
}

#[test]
fn the_validator_refuses_a_description_that_lacks_the_schema() {
    let mut api = described(&layer(MemoryStore::new()));
    api["components"]["schemas"].as_object_mut().unwrap().remove("IdempotencyError").unwrap();
    assert!(validate(&api).unwrap_err().contains("IdempotencyError"));
}

#[test]
fn a_code_is_listed_under_its_own_status_alone() {
    let api = described(&layer(MemoryStore::new()).status(Code::InFlight, StatusCode::LOCKED));
    let responses = api["paths"]["/v1/charges"]["post"]["responses"].as_object().unwrap();
    let statuses_of = |code: Code| -> Vec<_> {
        let lists = |it: &Value| it["headers"].to_string().contains(code.as_str());
        responses.iter().filter(|(_, it)| lists(it)).map(|(status, _)| status).collect()
    };
    assert_eq!(statuses_of(Code::InFlight), ["423"]);
    assert_eq!(statuses_of(Code::KeyReused), ["409"]);
    assert!(statuses_of(Code::KeyMissing).is_empty());
    assert_eq!(
        responses["201"]["headers"]["idempotent-replayed"]["schema"]["enum"],
        json!(["true"])
    );
}

#[test]
fn the_key_is_described_where_the_layer_looks_for_it() {
    let parameters = |layer, method: &str| -> Vec<String> {
        let api = described(&layer);
        let list = api["paths"]["/v1/charges"][method]["parameters"].as_array().cloned();
        let gist = |it: Value| format!("{} {}", it["name"].as_str().unwrap(), it["required"]);
        list.into_iter().flatten().map(gist).collect()
    };
    let strict = layer(MemoryStore::new()).require_key();
    assert_eq!(parameters(layer(MemoryStore::new()), "post"), ["idempotency-key false"]);
    for (method, required) in [("post", true), ("patch", true), ("put", false), ("delete", false)] {
        assert_eq!(parameters(strict.clone(), method), [format!("idempotency-key {required}")]);
    }
    let in_body = KeySource::json_pointer("/id").unwrap();
    for (source, expected) in [
        (KeySource::header("webhook-id"), &["webhook-id true"][..]),
        (KeySource::header("a").or(KeySource::header("b")), &["a false", "b false"]),
        (KeySource::header("a").or(in_body.clone()), &["a false"]),
        (in_body, &[]),
    ] {
        assert_eq!(parameters(strict.clone().key_source(source), "post"), expected);
    }
}

#[test]
fn what_the_application_has_described_stays() {
    let (before, api) = (valid(&undescribed()), described(&layer(MemoryStore::new())));
    for pointer in ["/paths/~1v1~1charges/get", "/components/responses"] {
        assert_eq!(api.pointer(pointer).unwrap(), before.pointer(pointer).unwrap());
    }
    // Its own 409, and the statuses that its `4XX` and its `default` stood for.
    for status in ["409", "400", "503"] {
        let content = [status, "content", "application/json"];
        assert!(fits(&api, "/v1/refunds", &content, &json!({"reason": "sold out"})), "{status}");
    }
}

#[test]
fn a_key_that_the_application_has_declared_is_not_declared_again() {
    let own = ParameterBuilder::new().name("Idempotency-Key").parameter_in(ParameterIn::Header);
    let own = RefOr::T(own.schema(Some(utoipa::openapi::Object::new())).build());
    let mut api = undescribed();
    api.components.as_mut().unwrap().parameters.insert("Key".into(), own);
    api.paths.paths.get_mut("/v1/charges").unwrap().parameters =
        Some(vec![RefOr::Ref(Ref::new("#/components/parameters/Key"))]);
    layer(MemoryStore::new()).modify(&mut api);
    assert_eq!(valid(&api)["paths"]["/v1/charges"]["post"]["parameters"], Value::Null);
}

#[test]
fn the_first_layer_to_describe_an_operation_wins() {
    let (first, mut api) = (layer(MemoryStore::new()), undescribed());
    first.modify(&mut api);
    first.clone().dialect(Dialect::Stripe).require_key().modify(&mut api);
    assert_eq!(valid(&api), described(&first));
}

#[test]
fn a_body_that_a_hook_may_replace_is_not_described() {
    let api = described(&layer(MemoryStore::new()).rewrite_rejection(|_, _| {}));
    let conflict = &api["paths"]["/v1/charges"]["post"]["responses"]["409"];
    assert!(conflict["headers"]["idempotency-error"].is_object() && conflict["content"].is_null());
}

#[tokio::test(start_paused = true)]
async fn a_real_202_matches_the_description() {
    let plain = layer(MemoryStore::new()).resumable().keep_requests(KeepRequests::new());
    assert!(described(&plain)["paths"]["/v1/charges"]["post"]["responses"]["202"].is_null());
    let layer = plain.respond_async("/v1/keys");
    let app = App::with(&layer, async |_, request| {
        let steps = request.extensions().get::<Attempt>().unwrap().steps();
        steps.sleep("nap", secs(60)).await;
    });
    let (api, answer) =
        (described(&layer), app.send(keyed("k").with("prefer", "respond-async")).await);
    let fits = |path: [&str; 2], value: &Value| {
        fits(&api, "/v1/charges", &["202", path[0], path[1]], value)
    };
    assert_eq!(answer.status, 202);
    assert!(fits(["content", "application/json"], &answer.json()));
    assert!(!fits(["content", "application/json"], &json!({})));
    for name in ["location", "idempotency-state", "preference-applied", "retry-after"] {
        let text = answer.header(name).unwrap();
        assert!(
            fits(["headers", name], &serde_json::from_str(text).unwrap_or(json!(text))),
            "{name}"
        );
    }
}
