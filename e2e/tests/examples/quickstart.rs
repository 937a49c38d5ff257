use super::{Tour, stop_cleanly};
use crate::{
    example::Example,
    support::{Edit, keyed},
};

#[tokio::test]
async fn its_curl_lines_charge_replay_and_conflict() {
    let mut tour = Tour::of("quickstart");
    let (first, retry) = (tour.step().await, tour.step().await);
    assert_eq!([first.gist(), retry.gist()], ["201 ran", "201 replay"]);
    assert_eq!(first.body, retry.body);
    assert_eq!(tour.step().await.gist(), "409 KEY_REUSED");
}

#[tokio::test]
async fn a_replay_is_only_for_its_account_and_sigterm_exits_cleanly() {
    let server = Example::start("quickstart", &[]).await;
    let send = |token: &str| server.client().send(keyed("k").with("authorization", token));
    assert_eq!(send("Bearer alice").await.json()["id"], "ch_1");
    assert_eq!(send("Bearer bob").await.json()["id"], "ch_2");
    assert_eq!(send("Bearer nobody").await.status, 401);
    stop_cleanly(server).await;
}
