//! Two processes on one store.

use futures_util::future::join_all;

use super::rig::{Rig, SHORT_LEASE, id_in, race, runs_among};
use crate::{
    servers::sqlite_url,
    support::{Edit, keyed},
};

on_durable_stores! {
    async fn racing_duplicates_run_once(rig) {
        let (first, second) = rig.pair("", "").await;
        for key in ["a", "b", "c", "d", "e"] {
            assert_eq!(runs_among(&race([&first, &second], key).await, &rig, key).await, 1);
        }
    }

    async fn a_response_survives_a_kill_and_replays_from_the_other_process(rig) {
        let (first, second) = rig.pair("", "").await;
        let original = first.send(keyed("k")).await;
        first.process.kill().await;
        let replay = second.send(keyed("k")).await;
        assert_eq!([original.gist(), replay.gist()], ["201 ran", "201 replay"]);
        assert_eq!(replay.body, original.body);
        assert_eq!(replay.headers.get_all("link"), original.headers.get_all("link"));
        assert_eq!(second.gist(keyed("k").carrying("{}")).await, "409 KEY_REUSED");
        assert_eq!(rig.ids("k").await, [id_in(&original)]);
    }

    async fn a_killed_owners_key_must_be_reconciled(rig) {
        let (owner, other) = rig.pair(SHORT_LEASE, "").await;
        owner.hold("paid", "after=hold").await;
        owner.hold("unpaid", "before=hold").await;
        owner.process.kill().await;
        for (key, effects) in [("paid", 1), ("unpaid", 0)] {
            other.sees(key, "unconfirmed").await;
            assert_eq!(other.gist(keyed(key)).await, "500 RECONCILE_REQUIRED");
            assert_eq!(rig.ids(key).await.len(), effects);
        }
    }

    async fn duplicates_wait_for_an_owner_in_the_other_process(rig) {
        let (owner, other) = rig.pair("", "--wait-ms 60000").await;
        let first = owner.hold("k", "before=hold").await;
        assert_eq!(owner.gist(keyed("k")).await, "429 IN_FLIGHT");
        let duplicates = tokio::spawn(join_all((0..8).map(|_| other.send(keyed("k")))));
        other.reaches("operations", 8).await;
        owner.release().await;
        assert_eq!(first.await.unwrap().unwrap().gist(), "201 ran");
        assert_eq!(runs_among(&duplicates.await.unwrap(), &rig, "k").await, 0);
    }
}

#[tokio::test]
async fn fifty_writers_on_one_sqlite_file_see_no_lock_error() {
    let rig = Rig::new(sqlite_url().await);
    let servers: [_; 2] = rig.pair("", "").await.into();
    let write = async |writer: usize| {
        for n in 0..4 {
            let key = format!("{writer}-{n}");
            assert_eq!(servers[writer % 2].gist(keyed(&key)).await, "201 ran");
            assert_eq!(servers[1 - writer % 2].gist(keyed(&key)).await, "201 replay");
        }
    };
    join_all((0..50).map(write)).await;
    assert_eq!(rig.effects().await.len(), 200);
}
