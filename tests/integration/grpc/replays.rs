//! A replay is the first response again.

use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use tonic::{Code, metadata::MetadataMap};

use super::{bank::RECEIPT, *};
use crate::support::{App, serve};

fn assert_has_the_metadata_of_the_first_run(metadata: &MetadataMap) {
    assert_eq!(metadata.get_all("x-step").iter().collect::<Vec<_>>(), ["authorized", "ch_1"]);
    assert_eq!(metadata.get_bin("x-receipt-bin").unwrap().to_bytes().unwrap(), RECEIPT);
    assert_eq!(metadata.get("idempotency-key").unwrap(), "a");
}

#[tokio::test]
async fn a_replay_has_the_message_and_its_repeated_and_binary_metadata() {
    let (_, caller) = start(&layer()).await;
    for expected in ["ch_1 ran", "ch_1 replay"] {
        let response = caller.charge(charge("a")).await.unwrap();
        assert_has_the_metadata_of_the_first_run(response.metadata());
        assert_eq!(gist(Ok(response)), expected);
    }
}

#[tokio::test]
async fn a_stored_error_keeps_its_message_details_and_metadata_and_stays_trailers_only() {
    let (_, caller) = start(&layer()).await;
    let request = || raw_charge("a", framed(&amount(100))).with("x-fail", "9");
    let first = trailers_only(&caller.raw(request()).await);
    let on_the_wire = trailers_only(&caller.raw(request()).await);
    let through_tonic = caller.charge(charge("a")).await.unwrap_err();
    for (status, expected) in [(first, "ran"), (on_the_wire, "replay"), (through_tonic, "replay")] {
        assert_eq!(
            (status.code(), origin(status.metadata())),
            (Code::FailedPrecondition, expected)
        );
        assert_eq!(status.message(), "100% refusé");
        assert_eq!(status.get_details_resource_info().unwrap().resource_name, "ch_1");
        assert_has_the_metadata_of_the_first_run(status.metadata());
    }
}

/// tonic's handlers cannot add trailers to a success, but other servers and middleware can.
async fn ending_in(status: &'static str) -> Caller {
    let app = App::with(&layer(), move |run, _| async move {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", status.parse().unwrap());
        trailers.insert("x-cost", run.into());
        let message = framed(&ChargeResponse { id: format!("ch_{run}") });
        let body = Full::from(message).with_trailers(async { Some(Ok(trailers)) });
        ([("content-type", "application/grpc")], Body::new(body))
    });
    Caller::new(serve(app.router).await)
}

#[tokio::test]
async fn trailers_are_replayed_as_trailers() {
    let caller = ending_in("0").await;
    let first = caller.raw(raw_charge("a", framed(&amount(100)))).await;
    let replay = caller.raw(raw_charge("a", framed(&amount(100)))).await;
    assert_eq!(first.trailers.as_ref().unwrap()["x-cost"], "1");
    assert_eq!((&replay.body, &replay.trailers), (&first.body, &first.trailers));
    assert_eq!(replay.header("grpc-status"), None);
    assert_eq!(caller.gist(charge("a")).await, "ch_1 replay");
}

#[tokio::test]
async fn a_failure_in_the_trailers_is_not_taken_for_a_200() {
    let caller = ending_in("13").await;
    assert_eq!(caller.gist(charge("a")).await, "Internal ran");
    assert_eq!(caller.gist(charge("a")).await, "Unknown RECONCILE_REQUIRED");
}

#[tokio::test]
async fn a_response_past_the_size_limit_reaches_its_caller_and_does_not_run_again() {
    let (bank, caller) = start(&layer().max_response_size(4)).await;
    assert_eq!(caller.gist(charge("a")).await, "ch_1 ran");
    assert_eq!(caller.gist(charge("a")).await, "Unknown RESPONSE_NOT_STORED");
    assert_eq!(bank.runs(), 1);
}
