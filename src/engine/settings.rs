//! The engine's settings: their defaults, and their setters.

use std::{sync::Arc, time::Duration};

use super::{
    Engine,
    limits::Budget,
    recovery::reconciler::{NamedReconciler, Reconciler},
    routes::Endpoints,
};
use crate::{
    decision::FailureLimit,
    key::Part,
    model::{ending::Mode, plan::JournalLimits, record::Record, request::Request},
    validate::{CENTURY, nonzero},
};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) mode: Mode,
    pub(super) namespace: String,
    pub(super) lease: Duration,
    pub(super) wait: Duration,
    pub(super) failure_limit: FailureLimit,
    pub(super) budget: Option<Budget>,
    pub(super) run_timeout: Duration,
    pub(super) reconciler_timeout: Duration,
    pub(super) max_operations: usize,
    pub(super) max_buffered_bytes: usize,
    pub(crate) max_response_size: usize,
    pub(super) journal_limits: JournalLimits,
    pub(super) deadline: Option<Duration>,
    pub(super) takes_steps: Endpoints,
    /// Whether some requests run without leaving a record.
    pub(super) is_observing: bool,
    /// In the order in which they were installed.
    pub(super) reconcilers: Vec<NamedReconciler>,
    pub(super) recovery_concurrency: usize,
    /// How many JSON pointers a conflict may name.
    pub(super) max_differing_fields: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Lease,
            namespace: String::new(),
            lease: Duration::from_secs(30),
            wait: Duration::ZERO,
            failure_limit: FailureLimit::default(),
            budget: None,
            run_timeout: Duration::from_mins(10),
            reconciler_timeout: Duration::from_secs(30),
            max_operations: 65_536,
            max_buffered_bytes: 512 << 20,
            max_response_size: 4 << 20,
            journal_limits: JournalLimits { steps: 100_000, bytes: 16 << 20 },
            deadline: None,
            takes_steps: Endpoints::default(),
            is_observing: false,
            reconcilers: Vec::new(),
            recovery_concurrency: 32,
            max_differing_fields: 0,
        }
    }
}

impl Settings {
    pub(crate) fn is_resumable(&self) -> bool {
        self.mode == Mode::Resumable
    }

    pub(crate) fn needs_outlines(&self) -> bool {
        self.max_differing_fields > 0
    }

    /// The reconciler that a claim for `request` names.
    pub(super) fn reconciler_at(&self, request: &Request) -> Option<&NamedReconciler> {
        self.latest_reconciler(request, |_| true)
    }

    /// The reconciler that may answer for `record`.
    pub(super) fn reconciler_for(&self, record: &Record) -> Option<&NamedReconciler> {
        let may_answer = |named: &NamedReconciler| match record.reconciler() {
            Some(name) => name == named.name,
            None => named.reconciler.adopts_older_records(),
        };
        // The steps of a resumable handler speak for themselves.
        self.latest_reconciler(&record.data.request, may_answer).filter(|_| !record.is_resumable())
    }

    /// The latest that `fits`, of those that answer for the endpoint or the job of `request`.
    fn latest_reconciler(
        &self,
        request: &Request,
        fits: impl Fn(&NamedReconciler) -> bool,
    ) -> Option<&NamedReconciler> {
        self.reconcilers.iter().rev().find(|named| {
            let (method, path) = request.method_and_path();
            fits(named) && named.reconciler.answers_for(method, path)
        })
    }
}

/// A shorter lease would lapse while a durable store was still writing the claim.
const MIN_LEASE: Duration = Duration::from_millis(50);

/// Settings. Each panics at once on a value that makes no sense, such as a zero lease.
impl Engine {
    /// Separates environments that share a store, such as `staging`. At most 64 characters.
    #[track_caller]
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        let namespace = namespace.into();
        if let Err(error) = Part::Namespace.check(&namespace) {
            panic!("{error}");
        }
        self.configure(|it| it.settings.namespace = namespace)
    }

    /// How long a key stays in flight after its owner was last heard from. The default is 30 s.
    ///
    /// The lease is renewed while the handler runs, so it need not cover the handler's run time. One
    /// below 50 ms counts as 50 ms.
    #[track_caller]
    pub fn lease(self, lease: Duration) -> Self {
        let lease = nonzero(lease, "lease").max(MIN_LEASE);
        self.configure(|it| it.settings.lease = lease)
    }

    /// How long a record is kept once it is settled; `None` is for ever. After that its key runs anew.
    ///
    /// The default is for ever, or 24 hours in memory. In-flight and unknown records never expire.
    #[track_caller]
    pub fn retention(self, retention: impl Into<Option<Duration>>) -> Self {
        let retention = retention.into();
        assert!(retention != Some(Duration::ZERO), "the retention must not be zero");
        self.configure(|it| it.records.retention = retention)
    }

    /// How long a duplicate waits for the in-flight result before it is braked. The default is zero.
    pub fn wait(self, wait: Duration) -> Self {
        self.configure(|it| it.settings.wait = wait.min(CENTURY))
    }

    /// Once a key has failed `failures` times with no effect, each failure brakes it for `cool_down`.
    /// The default is 5 and 30 s.
    #[track_caller]
    pub fn failure_limit(self, failures: u32, cool_down: Duration) -> Self {
        assert!(failures > 0, "the failure limit must not be zero");
        let cool_down = nonzero(cool_down, "cool-down");
        self.configure(|it| it.settings.failure_limit = FailureLimit { failures, cool_down })
    }

    /// Once `attempts` of one scope have failed or become unknown within `window`, that scope starts
    /// nothing new, while its replays go on. It is counted per process, and off by default.
    #[track_caller]
    pub fn budget(self, attempts: u32, window: Duration) -> Self {
        assert!(attempts > 0, "the budget must not be zero");
        let window = nonzero(window, "budget's window");
        self.configure(|it| it.settings.budget = Some(Budget { attempts, window }))
    }

    /// How long a handler may run, with its response's body, before it is stopped and its effect is
    /// unknown. The default is 10 minutes.
    #[track_caller]
    pub fn run_timeout(self, timeout: Duration) -> Self {
        let timeout = nonzero(timeout, "run timeout");
        self.configure(|it| it.settings.run_timeout = timeout)
    }

    /// How long one store call may take. The default is 5 s.
    ///
    /// A final write that fails is retried in the background until the store answers.
    #[track_caller]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        let timeout = nonzero(timeout, "store timeout");
        self.configure(|it| it.records.timeout = timeout)
    }

    /// How many operations may run or wait at once, across all clones. The default is 65,536.
    ///
    /// The last quarter is kept for scopes that have few, so that no scope can shut the others out.
    #[track_caller]
    pub fn max_operations(self, operations: usize) -> Self {
        assert!(operations > 0, "the limit on operations must not be zero");
        self.configure(|it| it.settings.max_operations = operations)
    }

    /// How many bytes of requests and responses may be in memory at once, across all clones. The
    /// default is 512 MiB. Scopes share it as they do [`max_operations`](Self::max_operations).
    ///
    /// Past it, requests and replays of more than 4 KiB are answered `OVERLOADED`.
    #[track_caller]
    pub fn max_buffered_bytes(self, bytes: usize) -> Self {
        assert!(bytes > 0, "the limit on buffered bytes must not be zero");
        self.configure(|it| it.settings.max_buffered_bytes = bytes)
    }

    /// The largest response body or job result that is stored, in bytes. The default is 4 MiB.
    ///
    /// A larger one still reaches its first caller, and its retries are told that it was not stored.
    pub fn max_response_size(self, bytes: usize) -> Self {
        self.configure(|it| it.settings.max_response_size = bytes)
    }

    /// Lets jobs take [steps](crate::Steps), inside which they must then have every effect. Such a job that
    /// is interrupted or fails is not unknown: its next delivery goes on where it stopped.
    ///
    /// This takes the place of transactional mode, if that was set.
    pub fn resumable(self) -> Self {
        self.configure(|it| (it.settings.mode, it.transactions) = (Mode::Resumable, None))
    }

    /// Asks for the [undo](crate::Steps::on_undo) of a resumable operation that has not ended this long
    /// after its first step, as a cancel does. By default there is no such limit.
    #[track_caller]
    pub fn deadline(self, limit: Duration) -> Self {
        let limit = nonzero(limit, "deadline");
        self.configure(|it| it.settings.deadline = Some(limit))
    }

    pub(crate) fn observing(self) -> Self {
        self.configure(|it| it.settings.is_observing = true)
    }

    /// Says that the handler of an endpoint takes steps, as in `POST /orders/{id}` or `JOB send-receipt`.
    ///
    /// A process finds that out by itself, when the handler first takes them. Until then, a crash between
    /// a claim and the next write leaves that key unknown. This closes the gap.
    ///
    /// # Panics
    ///
    /// If `endpoint` is not of either form.
    #[track_caller]
    pub fn takes_steps(self, endpoint: &str) -> Self {
        let mut endpoints = self.settings().takes_steps.clone();
        endpoints.add(endpoint);
        self.configure(|it| it.settings.takes_steps = endpoints)
    }

    /// How many steps one operation may have, and how many bytes their names and values may take. The
    /// default is 100,000 and 16 MiB. An attempt holds all of them in memory.
    #[track_caller]
    pub fn journal_limits(self, steps: usize, bytes: usize) -> Self {
        assert!(steps > 0 && bytes > 0, "the journal's limits must not be zero");
        self.configure(|it| it.settings.journal_limits = JournalLimits { steps, bytes })
    }

    /// Adds what finds out whether an unknown effect happened. It replaces one of the same name. Of
    /// several that answer for an endpoint, the last is used.
    ///
    /// Records carry the `name`, and only that reconciler is asked about them; keep it the same across
    /// deploys.
    ///
    /// A call that a dead handler had already sent may still land. So [`Resolution::NotApplied`]
    /// counts only once `quiet_period` has passed since the handler stopped: make it longer than such
    /// a call can take to show up where the reconciler looks.
    ///
    /// [`Resolution::NotApplied`]: crate::Resolution::NotApplied
    #[track_caller]
    pub fn reconciler(
        self,
        name: impl Into<String>,
        quiet_period: Duration,
        reconciler: impl Reconciler,
    ) -> Self {
        let name = name.into();
        assert!(!name.trim().is_empty(), "the reconciler's name must not be blank");
        let reconciler = NamedReconciler { name, quiet_period, reconciler: Arc::new(reconciler) };
        self.configure(|it| {
            it.settings.reconcilers.retain(|other| other.name != reconciler.name);
            it.settings.reconcilers.push(reconciler);
        })
    }

    /// How many records one finisher or [sweep](Self::sweep) tries at once. The default is 32.
    ///
    /// The last quarter is kept for scopes and routes that have no try under way. A reconciler is asked
    /// about an eighth as many records of one scope.
    #[track_caller]
    pub fn recovery_concurrency(self, tries: usize) -> Self {
        assert!(tries > 0, "recovery's concurrency must not be zero");
        self.configure(|it| it.settings.recovery_concurrency = tries)
    }

    /// How long the reconciler may take over one record. The default is 30 s.
    #[track_caller]
    pub fn reconciler_timeout(self, timeout: Duration) -> Self {
        let timeout = nonzero(timeout, "reconciler timeout");
        self.configure(|it| it.settings.reconciler_timeout = timeout)
    }
}

/// Settings that keep records from whoever can read the store.
#[cfg(feature = "sealing")]
impl Engine {
    /// Encrypts each record, with its response, note, step values and kept request, and binds it to its
    /// key. Records that were stored unsealed still open.
    ///
    /// A record that no key opens is refused with `STORE_UNAVAILABLE`, and never runs again. So keep an
    /// old key in the ring until its records have expired or are [resealed](crate::operator::Operator::reseal).
    pub fn seal(self, keys: crate::KeyRing) -> Self {
        self.configure(|it| it.records.keys.sealing = Some(keys))
    }

    /// Keeps content from being guessed offline from its fingerprint. Conflicts and operators then see
    /// fingerprints only under the first of `keys`.
    ///
    /// Records hold fingerprints too, so they are sealed: under these keys, unless [`seal`](Self::seal)
    /// gives others. Which requests match, and their derived keys, stay as they were.
    pub fn keyed_fingerprints(self, keys: crate::KeyRing) -> Self {
        self.configure(|it| it.records.keys.fingerprints = Some(keys))
    }

    /// Has a conflict name up to `limit` JSON pointers at which the bodies differ, and never a value.
    ///
    /// # Panics
    ///
    /// Unless [`keyed_fingerprints`](Self::keyed_fingerprints) comes first. Records then hold a digest of
    /// each field, from which its value is easily guessed.
    #[track_caller]
    pub fn name_differing_fields(self, limit: usize) -> Self {
        let is_keyed = self.records().keys.fingerprints.is_some();
        assert!(is_keyed, "name_differing_fields needs keyed_fingerprints to be set first");
        self.configure(|it| it.settings.max_differing_fields = limit)
    }
}
