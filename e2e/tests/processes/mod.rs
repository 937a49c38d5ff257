//! The `sandbox` example as real processes, on real stores.

/// Makes one test for each durable store out of `async fn name(rig)`.
macro_rules! on_durable_stores {
    ($(async fn $name:ident($rig:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($rig: Rig) $body

            #[tokio::test]
            async fn redis() {
                run(Rig::new(crate::servers::redis_url().await)).await;
            }

            #[tokio::test]
            async fn postgres() {
                run(Rig::new(crate::servers::postgres_url().await)).await;
            }

            #[tokio::test]
            async fn sqlite() {
                run(Rig::new(crate::servers::sqlite_url().await)).await;
            }
        }
    )*};
}

mod crash_run;
#[cfg(target_os = "linux")]
mod crowds;
mod failover;
mod freezes;
mod interface;
mod orders;
mod outages;
#[cfg(target_os = "linux")]
mod overload;
mod payments;
mod payouts;
mod pooler;
mod reconciling;
mod replicas;
mod rig;
mod rollouts;
#[cfg(target_os = "linux")]
mod stream_memory;
mod streams;
mod traffic;
mod transactions;
