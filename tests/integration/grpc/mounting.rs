//! The places where the layer can stand, other than around a whole tonic server.

use axum::Router;
use tonic::service::{InterceptorLayer, LayerExt, Routes};

use super::*;
use crate::support::serve;

async fn assert_is_protected(caller: &Caller) {
    assert_eq!(caller.gist(charge("a")).await, "ch_1 ran");
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
    assert_eq!(caller.gist(keyed("a", amount(7))).await, "InvalidArgument KEY_REUSED");
    for expected in ["AlreadyExists ran", "AlreadyExists replay"] {
        assert_eq!(caller.gist(charge("b").with("x-fail", 6)).await, expected);
    }
    let replay = caller.charge(charge("b")).await.unwrap_err();
    assert_eq!(replay.get_details_resource_info().unwrap().resource_name, "ch_2");
}

fn routes(bank: &Bank) -> Router {
    Routes::new(bank.service()).into_axum_router()
}

#[tokio::test]
async fn the_layer_wraps_one_service() {
    let (incoming, address) = listen().await;
    let server = Server::builder().add_service(layer().named_layer(Bank::new().service()));
    tokio::spawn(server.serve_with_incoming(incoming));
    assert_is_protected(&Caller::new(address)).await;
}

#[tokio::test]
async fn one_layer_serves_grpc_and_json_routes_in_axum() {
    let json = axum::routing::post(async || "charged");
    let address = serve(routes(&Bank::new()).route("/v1/charges", json).layer(layer())).await;
    assert_is_protected(&Caller::new(address)).await;

    let client = Client::http1(address);
    assert_eq!(client.send(crate::support::keyed("c")).await.gist(), "200 ran");
    assert_eq!(client.send(crate::support::keyed("c")).await.gist(), "200 replay");
    let conflict = client.send(crate::support::keyed("a")).await;
    assert_eq!(conflict.json()["error"]["code"], "IDEMPOTENCY_KEY_REUSED");
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn nested_services_are_different_endpoints_whose_streams_are_still_known() {
    let layers = [
        layer().client_stream("/payments.v1.Payments/Echo"),
        #[cfg(feature = "grpc")]
        layer().descriptors(schema()),
    ];
    for layer in layers {
        let inner = routes(&Bank::new()).layer(layer);
        let address = serve(Router::new().nest("/eu", inner.clone()).nest("/us", inner)).await;
        let (eu, us) = (Caller::under(address, "/eu"), Caller::under(address, "/us"));
        assert_is_protected(&eu).await;
        assert_eq!(us.gist(charge("a")).await, "InvalidArgument KEY_REUSED");
        let echo = soon(us.stub().echo(keyed("c", left_open([text("hi")])))).await;
        assert_eq!(failure(&echo.unwrap_err()), "InvalidArgument STREAM_UNSUPPORTED");
    }
}

#[tokio::test]
async fn an_interceptor_outside_the_layer_gives_the_scope_and_guards_replays() {
    #[derive(Clone)]
    struct Account(String);

    let authenticate = InterceptorLayer::new(|mut request: Request<()>| {
        let token = request.metadata().get("authorization").ok_or(Status::unauthenticated(""))?;
        let account = Account(token.to_str().unwrap().to_owned());
        request.extensions_mut().insert(account);
        Ok(request)
    });
    let scope = Scope::extension(|account: &Account| account.0.clone());
    let layer = IdempotencyLayer::new(MemoryStore::new(), scope);
    let (incoming, address) = listen().await;
    let mut server = Server::builder().layer(authenticate).layer(layer.clone());
    tokio::spawn(server.add_service(Bank::new().service()).serve_with_incoming(incoming));

    let caller = Caller::new(address);
    assert_eq!(caller.gist(charge("a").with("authorization", "alice")).await, "ch_1 ran");
    assert_eq!(caller.gist(charge("a").with("authorization", "bob")).await, "ch_2 ran");
    assert_eq!(caller.gist(charge("a").with("authorization", "alice")).await, "ch_1 replay");
    assert_eq!(caller.gist(charge("a")).await, "Unauthenticated ran");

    let (_, unguarded) = start(&layer).await;
    assert_eq!(unguarded.gist(charge("a")).await, "InvalidArgument SCOPE_INVALID");
}
