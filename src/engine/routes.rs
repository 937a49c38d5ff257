//! What the engine knows of routes: those that an application names, and how their handlers behave.

use std::{panic::RefUnwindSafe, sync::Arc};

use dashmap::{DashMap, DashSet};
use matchit::{Match, Router};

use crate::model::request::JOB_METHOD;

/// Where routes are known only by their paths, there is no end to them.
const MAX_ROUTES: usize = 4096;

/// A set of endpoints and jobs.
#[derive(Clone, Debug, Default)]
pub(super) struct Endpoints {
    /// Each method with one pattern. In a router together, two patterns could conflict.
    routes: Vec<(String, Router<()>)>,
    jobs: Vec<String>,
}

// A router keeps its values in cells, but changes none through a shared reference.
impl RefUnwindSafe for Endpoints {}

impl Endpoints {
    /// Adds a method and a path, as in `POST /orders/{id}`, or `JOB` and a name.
    #[track_caller]
    pub(super) fn add(&mut self, endpoint: &str) {
        let (method, path) = endpoint.trim().split_once(' ').unwrap_or_default();
        if method == JOB_METHOD {
            return self.add_job(path.trim_start().to_owned());
        }
        let (path, mut router) = (path.trim_start(), Router::new());
        assert!(
            path.starts_with('/') && !path.contains("{*") && router.insert(path, ()).is_ok(),
            "the endpoint {endpoint:?} is not a method and a path, as in \"POST /orders/{{id}}\""
        );
        self.routes.push((method.to_ascii_uppercase(), router));
    }

    pub(super) fn add_job(&mut self, name: String) {
        self.jobs.push(name);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.routes.is_empty() && self.jobs.is_empty()
    }

    pub(super) fn contain(&self, method: &str, path: &str) -> bool {
        if method == JOB_METHOD {
            return self.jobs.iter().any(|name| name == path);
        }
        // The router lets a parameter in the middle of a path be empty.
        let is_filled = |found: Match<'_, '_, _>| found.params.iter().all(|(_, it)| !it.is_empty());
        let mut routes = self.routes.iter().filter(|(known, _)| known == method);
        routes.any(|(_, router)| router.at(path).is_ok_and(is_filled))
    }
}

/// Whether a route's handler takes the steps or the transaction that its mode offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Habit {
    /// It has asked its attempt for them, which it might not do on every branch.
    Asks,
    /// It has been seen to work without them.
    GoesWithout,
    /// It takes them as an extractor, or is declared to take them, and so never runs without them.
    Extracts,
}

/// What this process has seen of each route.
#[derive(Default)]
pub(crate) struct Routes {
    habits: DashMap<String, Habit>,
    warned: DashSet<(String, &'static str)>,
    /// The routes that metrics have named, each with its steps.
    #[cfg(feature = "metrics")]
    labels: DashMap<Arc<str>, Vec<Arc<str>>>,
}

#[cfg(feature = "testing")]
tokio::task_local! {
    /// Lets the engines of a crash test stand for one server, which has served its routes before.
    pub(crate) static SHARED_ROUTES: Arc<Routes>;
}

impl Routes {
    pub(super) fn new() -> Arc<Self> {
        #[cfg(feature = "testing")]
        if let Ok(shared) = SHARED_ROUTES.try_get() {
            return shared;
        }
        Arc::default()
    }

    pub(super) fn habit(&self, route: &str) -> Option<Habit> {
        self.habits.get(route).map(|habit| *habit)
    }

    /// An extractor proves the most, and one run without steps outweighs any number with them.
    pub(super) fn learn(&self, route: &str, seen: Habit) {
        let is_news = match (self.habit(route), seen) {
            (None, _) => self.habits.len() < MAX_ROUTES,
            (Some(known), _) => known != seen && (known == Habit::Asks || seen == Habit::Extracts),
        };
        if is_news {
            self.habits.insert(route.to_owned(), seen);
        }
    }

    /// The labels of a step's metrics. Paths and names can hold ids, so only a name's first word counts, and
    /// past a limit every new one is `other`.
    #[cfg(feature = "metrics")]
    pub(super) fn labels(&self, route: &str, step: &str) -> (Arc<str>, Arc<str>) {
        const MAX_LABELLED_ROUTES: usize = 64;
        const MAX_LABELLED_STEPS: usize = 16;

        if !self.labels.contains_key(route) && self.labels.len() < MAX_LABELLED_ROUTES {
            self.labels.entry(route.into()).or_default();
        }
        let Some(mut steps) = self.labels.get_mut(route) else {
            return ("other".into(), "other".into());
        };
        let word = step.split_whitespace().next().unwrap_or_default();
        let step = match steps.iter().find(|known| ***known == *word) {
            Some(known) => known.clone(),
            None if steps.len() < MAX_LABELLED_STEPS => steps.push_mut(word.into()).clone(),
            None => "other".into(),
        };
        (steps.key().clone(), step)
    }

    /// Logs `advice`, once for each route.
    pub(crate) fn warn_once(&self, route: &str, advice: &'static str) {
        if self.warned.len() < MAX_ROUTES && self.warned.insert((route.to_owned(), advice)) {
            tracing::warn!(route, "{advice}");
        }
    }
}
