use super::{Tour, stop_cleanly};
use crate::{
    example::Example,
    support::{Edit, eventually, keyed},
};

#[tokio::test]
async fn a_retry_finds_the_charge_and_the_sweep_settles_one_that_is_never_retried() {
    let mut tour = Tour::of("reconcile");
    assert_eq!(tour.step().await.gist(), "504 ran");
    let retry = tour.step().await;
    assert_eq!(retry.gist(), "201 replay");
    assert_eq!(retry.json()["id"], "ch_1");

    let abandoned = tour.next_line().await;
    assert_eq!(abandoned.send().await.gist(), "504 ran");
    let state = tour.next_line().await;
    eventually("the sweep", async || (state.send().await.json() == "committed").then_some(()))
        .await;
    // The provider numbers every call, so a second charge for the first order would show here.
    assert_eq!(abandoned.send().await.json()["id"], "ch_2");
}

#[tokio::test]
async fn one_account_never_finds_the_charge_of_another() {
    let server = Example::start("reconcile", &[]).await;
    let charge = |token: &str| {
        let request = keyed("k").with("authorization", token).carrying(r#"{"amount":5000}"#);
        server.client().send(request)
    };
    for (token, id) in [("Bearer alice", "ch_1"), ("Bearer bob", "ch_2")] {
        assert_eq!(charge(token).await.status, 504);
        assert_eq!(charge(token).await.json()["id"], id);
    }
    let prompt = server.client().send(keyed("small").with("authorization", "Bearer bob")).await;
    assert_eq!((prompt.status, &prompt.json()["id"]), (201, &"ch_3".into()));
    stop_cleanly(server).await;
}
