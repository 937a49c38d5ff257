use futures_util::StreamExt;
use serde_json::Value;

use super::{Tour, stop_cleanly};
use crate::{
    example::Example,
    support::{Edit, events, keyed, soon},
};

#[tokio::test]
async fn its_curl_lines_drop_resume_and_replay_one_answer() {
    let mut tour = Tour::of("streaming");
    let dropped = events(tour.next_line().await.open().await.into_body());
    let mut seen: Vec<_> = soon(dropped.take(3).collect()).await;
    let rest = tour.next_line().await.open().await;
    assert_eq!(rest.headers()["idempotent-replayed"], "true");
    seen.extend(events(rest.into_body()).collect::<Vec<_>>().await);
    let whole: Vec<_> = events(tour.next_line().await.open().await.into_body()).collect().await;
    assert_eq!(seen, whole);

    let mut text = String::new();
    for (_, data) in seen {
        let data: Value = serde_json::from_str(&data).unwrap();
        assert_eq!(data["answer"], 1);
        text += data["token"].as_str().unwrap();
    }
    assert_eq!(text, "A retry gets the rest of this answer, which is made once.");
}

#[tokio::test]
async fn an_answer_is_only_for_its_account_and_sigterm_exits_cleanly() {
    let server = Example::start("streaming", &[]).await;
    let ask =
        |token| server.client().open(keyed("k").at("/v1/answers").with("authorization", token));
    for (token, answer) in [("Bearer alice", 1), ("Bearer bob", 2)] {
        let (_, data) = events(ask(token).await.unwrap().into_body()).next().await.unwrap();
        assert_eq!(serde_json::from_str::<Value>(&data).unwrap()["answer"], answer);
    }
    assert_eq!(ask("Bearer nobody").await.unwrap().status(), 401);
    stop_cleanly(server).await;
}
