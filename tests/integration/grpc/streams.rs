//! Streaming methods: listed, known from descriptors, or undeclared.

use futures_util::stream;
use tonic::{Code, Streaming};

use super::*;

/// A layer for each way of declaring the streams. A call that they wait to read fails its test.
fn declaring() -> impl Iterator<Item = Layer> {
    let layers = [
        layer()
            .client_stream("/payments.v1.Payments/Echo")
            .client_stream("/payments.v1.Payments/Import")
            .server_stream("/payments.v1.Payments/Watch"),
        #[cfg(feature = "grpc")]
        layer().descriptors(schema()),
    ];
    layers.into_iter().map(|layer| layer.read_timeout(secs(3600)))
}

async fn watch(caller: &Caller, request: Request<ChargeRequest>) -> Streaming<ChargeResponse> {
    soon(caller.stub().watch(request)).await.unwrap().into_inner()
}

async fn refusal_of_watch(caller: &Caller, request: Request<ChargeRequest>) -> String {
    failure(&soon(caller.stub().watch(request)).await.unwrap_err())
}

async fn next(stream: &mut Streaming<ChargeResponse>) -> String {
    match soon(stream.message()).await {
        Ok(message) => message.map_or("end".to_owned(), |message| message.id),
        Err(status) => format!("{:?}", status.code()),
    }
}

async fn assert_request_streams_pass(caller: &Caller) {
    let mut echoes = soon(caller.stub().echo(left_open([text("hi")]))).await.unwrap().into_inner();
    assert_eq!(soon(echoes.message()).await.unwrap(), Some(text("hi")));
    let imported = caller.stub().import(stream::iter([amount(1), amount(2)])).await;
    assert_eq!(gist(imported), "ch_2x2 ran");
}

#[tokio::test]
async fn streams_without_a_key_pass_through_declared_or_not() {
    for layer in declaring().chain([layer().read_timeout(secs(3600))]) {
        let (_, caller) = start(&layer).await;
        assert_request_streams_pass(&caller).await;
        for id in ["ch_3", "ch_4"] {
            assert_eq!(next(&mut watch(&caller, Request::new(amount(1))).await).await, id);
        }
    }
}

#[tokio::test]
async fn a_required_key_is_required_only_of_streams_that_can_have_one() {
    for layer in declaring() {
        let (_, caller) = start(&layer.require_key()).await;
        assert_request_streams_pass(&caller).await;
        let refusal = refusal_of_watch(&caller, Request::new(amount(1))).await;
        assert_eq!(refusal, "InvalidArgument KEY_MISSING");
    }
}

#[tokio::test]
async fn client_and_bidirectional_streams_with_a_key_are_refused_before_they_end() {
    for layer in declaring() {
        let (bank, caller) = start(&layer).await;
        let echo = soon(caller.stub().echo(keyed("a", left_open([text("hi")])))).await;
        assert_eq!(failure(&echo.unwrap_err()), "InvalidArgument STREAM_UNSUPPORTED");
        let import = soon(caller.stub().import(keyed("a", left_open([amount(1)])))).await;
        assert_eq!(gist(import), "InvalidArgument STREAM_UNSUPPORTED");
        assert_eq!(bank.runs(), 0);
        assert_eq!(caller.gist(charge("a")).await, "ch_1 ran");
    }
}

#[tokio::test]
async fn a_server_stream_with_a_key_runs_once_and_reaches_its_caller_undelayed() {
    for layer in declaring() {
        let (bank, caller) = start(&layer).await;
        let mut updates = watch(&caller, charge("a")).await;
        assert_eq!(next(&mut updates).await, "ch_1");
        assert_eq!(refusal_of_watch(&caller, charge("a")).await, "Unavailable IN_FLIGHT");

        bank.gate.open();
        assert_eq!([next(&mut updates).await, next(&mut updates).await], ["settled", "end"]);
        let retry = caller.stub().watch(charge("a")).await.unwrap_err();
        assert_eq!(failure(&retry), "Unknown RESPONSE_NOT_STORED");
        assert_eq!(retry.get_details_error_info().unwrap().metadata["original_grpc_status"], "0");
        assert_eq!(bank.runs(), 1);
    }
}

#[tokio::test]
async fn a_server_stream_that_its_caller_drops_is_unknown() {
    for layer in declaring() {
        let (_, caller) = start(&layer).await;
        assert_eq!(next(&mut watch(&caller, charge("a")).await).await, "ch_1");
        soon(layer.drain()).await;
        assert_eq!(refusal_of_watch(&caller, charge("a")).await, "Unknown RECONCILE_REQUIRED");
    }
}

#[tokio::test]
async fn a_server_stream_that_fails_after_a_message_does_not_run_again() {
    for layer in declaring() {
        let (bank, caller) = start(&layer.server_errors_have_no_effect()).await;
        bank.gate.open();
        for code in [Code::ResourceExhausted, Code::NotFound, Code::Aborted, Code::Unavailable] {
            let key = format!("{code:?}");
            let mut updates = watch(&caller, charge(&key).with("x-fail", code as i32)).await;
            assert!(next(&mut updates).await.starts_with("ch_"));
            assert_eq!(next(&mut updates).await, key);
            assert_eq!(refusal_of_watch(&caller, charge(&key)).await, "Unknown RECONCILE_REQUIRED");
        }
    }
}

#[tokio::test]
async fn a_server_stream_that_is_refused_before_any_message_frees_its_key() {
    for layer in declaring() {
        let (bank, caller) = start(&layer).await;
        bank.gate.open();
        let refused = keyed("a", amount(0)).with("x-fail", Code::NotFound as i32);
        assert_eq!(next(&mut watch(&caller, refused).await).await, "NotFound");
        assert_eq!(next(&mut watch(&caller, charge("a")).await).await, "ch_2");
    }
}

#[tokio::test]
async fn an_undeclared_request_stream_with_a_key_ends_in_an_error_at_the_read_limit() {
    let (bank, caller) = start(&layer().read_timeout(millis(50))).await;
    let echo = soon(caller.stub().echo(keyed("a", left_open([text("hi")])))).await.unwrap_err();
    assert_eq!(failure(&echo), "Unavailable BODY_STALLED");
    assert!(echo.message().contains("streams its requests"), "{echo:?}");
    assert_eq!(bank.runs(), 0);
}

#[tokio::test]
async fn undeclared_streams_that_end_in_time_are_treated_as_unary() {
    let (bank, caller) = start(&layer()).await;
    let import = async |amounts: [i64; 2]| {
        gist(caller.stub().import(keyed("a", stream::iter(amounts.map(amount)))).await)
    };
    assert_eq!(import([1, 2]).await, "ch_1x2 ran");
    assert_eq!(import([1, 2]).await, "ch_1x2 replay");
    assert_eq!(import([2, 1]).await, "InvalidArgument KEY_REUSED");

    bank.gate.open();
    for _ in 0..2 {
        let mut updates = watch(&caller, charge("b")).await;
        for expected in ["ch_2", "settled", "end"] {
            assert_eq!(next(&mut updates).await, expected);
        }
    }
}

#[tokio::test]
async fn an_undeclared_server_stream_is_not_held_back_and_is_stored() {
    let layer = layer().read_timeout(secs(3600));
    let (bank, caller) = start(&layer).await;
    assert_eq!(next(&mut watch(&caller, charge("a")).await).await, "ch_1");
    bank.gate.open();
    soon(layer.drain()).await;
    let mut replay = watch(&caller, charge("a")).await;
    for expected in ["ch_1", "settled", "end"] {
        assert_eq!(next(&mut replay).await, expected);
    }
}

#[tokio::test]
async fn an_undeclared_server_stream_without_a_message_has_its_head_by_the_read_limit() {
    let (bank, caller) = start(&layer().read_timeout(millis(200))).await;
    // On a loaded machine the request itself can miss so short a limit, which runs nothing.
    let call = async || caller.stub().watch(keyed("a", amount(0))).await.ok();
    let mut updates = eventually("the stream", call).await.into_inner();
    bank.gate.open();
    assert_eq!([next(&mut updates).await, next(&mut updates).await], ["settled", "end"]);
}

#[tokio::test]
async fn a_recorded_server_stream_outlives_its_caller_and_replays_on_another_replica() {
    for (code, last) in [(None, "settled"), (Some(Code::OutOfRange), "OutOfRange")] {
        let store = MemoryStore::new();
        let [first, second] = [store.clone(), store].map(|store| {
            IdempotencyLayer::new(store, Scope::single_tenant())
                .server_stream("/payments.v1.Payments/Watch")
                .record_streams()
        });
        let ((bank, caller), (other_bank, other)) = (start(&first).await, start(&second).await);
        let request = code.iter().fold(charge("a"), |it, &code| it.with("x-fail", code as i32));
        assert_eq!(next(&mut watch(&caller, request).await).await, "ch_1");
        drop(caller);
        assert_eq!(refusal_of_watch(&other, charge("a")).await, "Unavailable IN_FLIGHT");

        bank.gate.open();
        soon(first.drain()).await;
        let replay = other.stub().watch(charge("a")).await.unwrap();
        assert_eq!(origin(replay.metadata()), "replay");
        let mut replay = replay.into_inner();
        for expected in ["ch_1", last, "end"] {
            assert_eq!(next(&mut replay).await, expected);
        }
        assert_eq!((bank.runs(), other_bank.runs()), (1, 0));
    }
}

#[tokio::test]
async fn a_recorded_stream_in_gzip_replays_to_a_retry_that_does_not_accept_it() {
    for layer in declaring() {
        let (bank, caller) = start(&layer.record_streams()).await;
        bank.gate.open();
        let unzipping = caller.stub().accept_compressed(tonic::codec::CompressionEncoding::Gzip);
        for (mut stub, is_zipped) in [(unzipping, true), (caller.stub(), false)] {
            let response = stub.watch(charge("a")).await.unwrap();
            assert_eq!(response.metadata().contains_key("grpc-encoding"), is_zipped);
            let mut updates = response.into_inner();
            for expected in ["ch_1", "settled", "end"] {
                assert_eq!(next(&mut updates).await, expected);
            }
        }
    }
}

#[tokio::test]
async fn a_recorded_stream_that_fails_or_passes_the_limit_is_not_replayed() {
    for layer in declaring() {
        let (bank, caller) = start(&layer.record_streams().max_response_size(15)).await;
        bank.gate.open();
        let failing = charge("b").with("x-fail", Code::Unavailable as i32);
        for (request, key, messages, retry) in [
            (charge("a"), "a", ["ch_1", "settled", "end"], "Unknown RESPONSE_NOT_STORED"),
            (failing, "b", ["ch_2", "Unavailable", "end"], "Unknown RECONCILE_REQUIRED"),
        ] {
            let mut updates = watch(&caller, request).await;
            for expected in messages {
                assert_eq!(next(&mut updates).await, expected);
            }
            assert_eq!(refusal_of_watch(&caller, charge(key)).await, retry);
        }
    }
}

#[tokio::test]
async fn a_method_can_give_its_retries_another_message() {
    let (_, caller) = start(&layer()).await;
    assert_eq!(caller.gist(charge("a").with("x-for-retries", "hidden")).await, "ch_1 ran");
    assert_eq!(caller.gist(charge("a")).await, "hidden replay");
}
