//! Orders that are interrupted at each point of each step.

mod interface;
mod interruptions;

use std::fmt;

use super::rig::{Effect, Rig, SHORT_LEASE, Sandbox, id_in, order};
use crate::support::Answer;

/// One side of a step's effect. It is also the key of the order that is interrupted there.
#[derive(Clone, Copy)]
struct Point {
    is_after: bool,
    step: &'static str,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", if self.is_after { "after" } else { "before" }, self.step)
    }
}

impl Point {
    fn all(rig: &Rig) -> Vec<Self> {
        let sides = |&step| [false, true].map(|is_after| Self { is_after, step });
        rig.steps().iter().flat_map(sides).collect()
    }

    /// How often `step` has had its effect when an order stops here. A transaction is rolled back.
    fn effects_so_far(self, rig: &Rig, step: &str) -> usize {
        let is_passed = rig.steps().iter().take_while(|&&it| it != self.step).any(|&it| it == step);
        usize::from(is_passed || (self.is_after && step == self.step && step != "order"))
    }

    /// How often in all. Only a repeatable step that was interrupted after its effect has it again.
    fn effects_in_all(self, step: &str) -> usize {
        1 + usize::from(self.is_after && step == self.step && matches!(step, "reserve" | "receipt"))
    }

    /// Checks that the order has got as far as this point, and no further.
    async fn assert_stopped(self, rig: &Rig) {
        let effects = rig.effects_of_orders().await;
        for step in rig.steps() {
            let count = self.own(&effects, step).len();
            assert_eq!(count, self.effects_so_far(rig, step), "{step}, stopped {self}");
        }
    }

    /// Checks that the order has had one charge, which `answer` names, and one row.
    async fn assert_finished(self, rig: &Rig, answer: &Answer) {
        let effects = rig.effects_of_orders().await;
        for step in rig.steps() {
            let own = self.own(&effects, step);
            assert_eq!(own.len(), self.effects_in_all(step), "{step}, resumed {self}");
            assert!(own.iter().all(|effect| effect.r#ref == own[0].r#ref), "{own:?}");
        }
        assert_eq!(id_in(answer), self.own(&effects, "charge")[0].id);
    }

    fn own<'a>(self, effects: &'a [Effect], step: &str) -> Vec<&'a Effect> {
        let of_order = effects.iter().filter(|effect| effect.key == Some(self.to_string()));
        of_order.filter(|effect| effect.step.as_deref() == Some(step)).collect()
    }

    fn request(self, path: &str, action: Option<&str>) -> http::Request<axum::body::Body> {
        let switch = action.map(|action| format!("{self}={action}")).unwrap_or_default();
        crate::support::Edit::at(order(&self.to_string(), &switch), path)
    }
}

/// Has an order fail at each of the points.
async fn fail_at(points: &[Point], server: &Sandbox, path: &str) {
    for point in points {
        assert_eq!(server.gist(point.request(path, Some("fail"))).await, "500 ran", "{point}");
    }
}

/// Holds an order at each of the points, and kills its server.
///
/// On SQLite an open transaction stops every other write, so it is held last, and once for each server.
async fn kill_at(points: &[Point], rig: &Rig, flags: &str, path: &str) {
    let (in_transaction, mut first): (Vec<Point>, Vec<_>) =
        points.iter().partition(|point| point.step == "order");
    let mut in_transaction = in_transaction.into_iter();
    first.extend(in_transaction.next());
    let mut victims = Vec::new();
    for group in [first].into_iter().chain(in_transaction.map(|point| vec![point])) {
        victims.push((rig.start(&format!("{flags} {SHORT_LEASE}")).await, group));
    }
    for (victim, group) in victims {
        for point in group {
            victim.hold_request(|| point.request(path, Some("hold"))).await;
        }
        victim.process.kill().await;
    }
}
