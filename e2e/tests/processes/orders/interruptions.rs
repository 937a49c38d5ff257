//! Every order finishes with one charge, one row and no operator.

use futures_util::future::join_all;

use super::*;

const PATH: &str = "/v1/orders";

/// Retries each order on two servers at once, as soon as it can be resumed.
async fn finish_by_retries(points: &[Point], rig: &Rig, flags: &str) {
    let (first, second) = rig.pair(flags, flags).await;
    for point in points {
        first.sees(&point.to_string(), "interrupted").await;
        point.assert_stopped(rig).await;
        let other_content = crate::support::Edit::carrying(point.request(PATH, None), "{}");
        assert_eq!(first.gist(other_content).await, "409 KEY_REUSED");

        let retries = [&first, &second].repeat(2).into_iter();
        let answers = join_all(retries.map(|it| it.send(point.request(PATH, None)))).await;
        let mut gists: Vec<_> = answers.iter().map(Answer::gist).collect();
        gists.retain(|gist| gist != "429 IN_FLIGHT" && gist != "201 replay");
        assert_eq!(gists, ["201 ran"], "{point}");
        for answer in answers.iter().filter(|answer| answer.status == 201) {
            point.assert_finished(rig, answer).await;
        }
    }
}

/// Sends nothing until the records show that the finishers of two servers are done.
async fn finish_without_clients(points: &[Point], rig: &Rig) {
    let (first, second) = rig.pair("--reconcile --finish", "--reconcile --finish").await;
    for point in points {
        assert_eq!(first.sees(&point.to_string(), "committed").await["attempts"], 2, "{point}");
        let replay = second.send(point.request(PATH, None)).await;
        assert_eq!(replay.gist(), "201 replay");
        point.assert_finished(rig, &replay).await;
    }
}

on_durable_stores! {
    async fn a_retry_finishes_an_order_that_was_killed_at_any_point(rig) {
        let points = Point::all(&rig);
        kill_at(&points, &rig, "--reconcile", PATH).await;
        finish_by_retries(&points, &rig, "--reconcile").await;
    }

    async fn a_retry_finishes_an_order_that_failed_at_any_point(rig) {
        let points = Point::all(&rig);
        fail_at(&points, &rig.start("--reconcile").await, PATH).await;
        finish_by_retries(&points, &rig, "--reconcile").await;
    }

    async fn the_finisher_finishes_an_order_that_was_killed_at_any_point(rig) {
        let points = Point::all(&rig);
        kill_at(&points, &rig, "--reconcile --finish", PATH).await;
        finish_without_clients(&points, &rig).await;
    }

    async fn the_finisher_finishes_an_order_that_failed_at_any_point(rig) {
        let (points, server) = (Point::all(&rig), rig.start("--reconcile --finish").await);
        fail_at(&points, &server, PATH).await;
        finish_without_clients(&points, &rig).await;
    }

    async fn without_a_look_up_an_interrupted_charge_waits_for_a_person(rig) {
        let [before, after, receipt] = [(false, "charge"), (true, "charge"), (false, "receipt")]
            .map(|(is_after, step)| Point { is_after, step });
        kill_at(&[before, after, receipt], &rig, "--finish", PATH).await;
        let server = rig.start("--finish").await;
        // This one shows that the finisher has been by.
        server.sees(&receipt.to_string(), "committed").await;
        for point in [before, after] {
            server.sees(&point.to_string(), "unconfirmed").await;
            let answer = server.send(point.request(PATH, None)).await;
            assert_eq!(answer.gist(), "500 RECONCILE_REQUIRED");
            assert!(answer.message().contains("\"charge\""), "{answer:?}");
            point.assert_stopped(&rig).await;
        }
    }
}

#[tokio::test]
async fn every_driver_writes_an_interrupted_order_once() {
    let on_driver = async |driver: &str| {
        let flags = format!("--reconcile --driver {driver}");
        let rig = Rig::new(crate::servers::postgres_url().await);
        let [killed, failed] =
            [(true, "order"), (false, "receipt")].map(|(is_after, step)| Point { is_after, step });
        kill_at(&[killed], &rig, &flags, PATH).await;
        fail_at(&[failed], &rig.start(&flags).await, PATH).await;
        finish_by_retries(&[killed, failed], &rig, &flags).await;
    };
    join_all(["deadpool", "diesel", "sea-orm"].map(on_driver)).await;
}
