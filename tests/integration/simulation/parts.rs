//! Runs whose journals grow large enough to be kept in parts.

use fastrand::Rng;
use tower_idempotency::store::RecordId;

use super::{
    history::Event,
    node::{Node, pass},
    plan::{END, LEASE, MS, pick},
};

/// What a run adds to its journals. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bulk {
    /// How many bytes pad each step's value, and each request.
    pub(super) value: usize,
    pub(super) request: usize,
    /// How many items run at once, if some steps are run as the items of a list.
    pub(super) items_at_once: Option<usize>,
}

impl Bulk {
    /// It has a generator of its own, so that four seeds in five run as they would without it.
    pub(super) fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        if rng.u8(..5) > 0 {
            return Self::default();
        }
        Self {
            // A part then holds three steps, two or one.
            value: pick(rng, [2_800, 4_200, 4_200, 8_200, 8_200]),
            // A request then moves out at its second step, at its first, or before its claim.
            request: pick(rng, [0, 0, 0, 0, 11_000, 16_500, 33_000, 33_000]),
            items_at_once: pick(rng, [None, None, Some(1), Some(2)]),
        }
    }
}

pub(super) fn is_part(id: &RecordId) -> bool {
    id.attachment().is_some_and(|name| name.starts_with("part-"))
}

pub(super) fn is_request(id: &RecordId) -> bool {
    is_part(id) && id.attachment().is_some_and(|name| name.ends_with("-0"))
}

/// Gives recovery until the run is almost over to remove the parts of the operations that have ended.
pub(super) async fn audit(node: &Node) {
    let spent = async || node.observe(|world| world.database.keys_with_spent_parts()).await;
    if !node.plan.has_loop_that_lists() {
        return;
    }
    while !spent().await.is_empty() && node.now() < END - 1000 * MS {
        pass(LEASE).await;
    }
    spent().await.into_iter().for_each(|key| node.log(Event::PartLeft(key)));
}
