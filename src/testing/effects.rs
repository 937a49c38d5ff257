//! The effects that a test's fakes report, and whether they balance.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

#[derive(Debug, Default)]
pub(super) struct Effects(Mutex<BTreeMap<String, Tally>>);

#[derive(Debug, Default)]
struct Tally {
    done: usize,
    undone: usize,
}

impl Effects {
    pub(super) fn did(&self, name: &str) {
        self.all().entry(name.to_owned()).or_default().done += 1;
    }

    pub(super) fn undid(&self, name: &str) {
        self.all().entry(name.to_owned()).or_default().undone += 1;
    }

    /// What is wrong with them, once the operation has ended. `is_undone` is `None` if there is no telling.
    pub(super) fn fault(&self, is_undone: Option<bool>) -> Option<String> {
        self.all().iter().find_map(|(name, &Tally { done, undone })| {
            let fault = match (done, undone, is_undone) {
                (2.., ..) => format!("happened {done} times"),
                (0, ..) => "was taken back, and had not happened".into(),
                (_, 2.., _) => format!("was taken back {undone} times"),
                (_, 0, Some(true)) => "is left standing, though the operation was undone".into(),
                (_, 0, None) => {
                    "cannot be checked against a sealed record: leave `seal` off".into()
                }
                _ => return None,
            };
            Some(format!("the effect {name:?} {fault}"))
        })
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<String, Tally>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
