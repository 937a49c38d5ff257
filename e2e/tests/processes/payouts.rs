//! A payout whose server is killed midway.

use std::collections::HashSet;

use super::rig::{Rig, SHORT_LEASE, switched};
use crate::support::{Edit, eventually};

on_durable_stores! {
    async fn killed_again_and_again_it_pays_each_seller_once(rig) {
        let sellers = std::env::var("SELLERS").map_or(2_000, |it| it.parse().unwrap());
        let body = format!(r#"{{"sellers": {sellers}, "memo": "{}"}}"#, "x".repeat(60_000));
        // The pause lies between a payment and its record, so each kill leaves some in doubt.
        let request = || switched("k", "after:pay=40").at("/v1/payouts").carrying(body.clone());
        let flags = format!("{SHORT_LEASE} --reconcile");
        for quarter in 1..=2 {
            let server = rig.start(&flags).await;
            let paid = || rig.lines().len();
            let mut pending = tokio::spawn(server.try_send(request()));
            eventually("a part of the payout", async || {
                if pending.is_finished() {
                    pending = tokio::spawn(server.try_send(request()));
                }
                (paid() >= sellers * quarter / 4).then_some(())
            })
            .await;
            server.process.kill().await;
            assert!(paid() < sellers);
        }

        let server = rig.start(&format!("{flags} --finish")).await;
        server.sees("k", "committed").await;
        let replay = server.send(request()).await;
        assert_eq!((replay.gist().as_str(), &replay.json()["paid"]), ("201 replay", &sellers.into()));
        let keys: HashSet<_> = rig.lines().into_iter().map(|(_, line)| line.r#ref).collect();
        assert_eq!((rig.lines().len(), keys.len()), (sellers, sellers));
    }
}
