//! Each scope's recent failed and unknown attempts, in this process.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use dashmap::DashMap;
use tokio::time::Instant;

use crate::{
    decision::Evidence,
    store::{
        RecordId,
        reclaimer::{Reclaim, Reclaimer},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Budget {
    pub(super) attempts: u32,
    pub(super) window: Duration,
}

#[derive(Default)]
pub(super) struct Budgets {
    /// When each spent attempt comes back, soonest first. Only the latest `attempts` are kept.
    refills: DashMap<Account, VecDeque<Instant>>,
    reclaimer: Reclaimer,
}

/// Routes with the same budget draw on one account for a scope.
#[derive(PartialEq, Eq, Hash)]
struct Account {
    budget: Budget,
    namespace: String,
    scope: String,
}

impl Account {
    fn new(budget: Budget, id: &RecordId) -> Self {
        Self { budget, namespace: id.namespace().to_owned(), scope: id.scope().to_owned() }
    }
}

impl Budgets {
    pub(super) fn spend(self: &Arc<Self>, budget: Budget, id: &RecordId) {
        let mut refills = self.refills.entry(Account::new(budget, id)).or_default();
        if refills.len() == budget.attempts as usize {
            refills.pop_front();
        }
        refills.push_back(Instant::now() + budget.window);
        drop(refills);
        self.keep_reclaiming();
    }

    /// Adds the state of the scope's budget to `evidence`.
    pub(super) fn add_to(&self, budget: Budget, id: &RecordId, evidence: Evidence) -> Evidence {
        let Some(refills) = self.refills.get(&Account::new(budget, id)) else { return evidence };
        let now = Instant::now();
        let refilled = refills.partition_point(|&at| at <= now);
        let refills_in = refills.get(refilled).map_or(Duration::ZERO, |&at| at - now);
        evidence.budget(budget.attempts, (refills.len() - refilled) as u32, refills_in)
    }
}

impl Reclaim for Budgets {
    fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    fn pause(&self) -> Duration {
        Duration::from_secs(5)
    }

    async fn reclaim(&self) {
        let now = Instant::now();
        self.refills.retain(|_, refills| refills.back().is_some_and(|&at| at > now));
        self.refills.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn accounts_are_bounded_and_go_once_they_have_refilled() {
        let budgets = Arc::<Budgets>::default();
        let budget = Budget { attempts: 2, window: Duration::from_secs(60) };
        for n in 0..3000 {
            budgets.spend(budget, &RecordId::new("", &(n % 1000).to_string(), "k").unwrap());
        }
        tokio::time::sleep(Duration::from_secs(59)).await;
        assert_eq!(budgets.refills.len(), 1000);
        assert!(budgets.refills.iter().all(|refills| refills.len() == 2));
        tokio::time::sleep(Duration::from_secs(7)).await;
        assert_eq!((budgets.refills.len(), budgets.refills.capacity()), (0, 0));
    }
}
