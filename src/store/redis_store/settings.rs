//! The server's settings: those under which it loses records, and the longest value that it takes.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use redis::{ErrorKind, FromRedisValue, InfoDict, RedisResult, Value};

use super::connection::Connection;

const TIMEOUT: Duration = Duration::from_secs(5);

/// The default of `proto-max-bulk-len`.
const MAX_VALUE: usize = 512 << 20;

/// The losses that the application has accepted by name.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Accepted {
    pub(super) eviction: bool,
    pub(super) loss_on_restart: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    /// Under this policy.
    Eviction(String),
    NoAppendOnlyFile,
}

impl Risk {
    /// The option that accepts this risk, unless the application has used it.
    fn missing_option(&self, accepted: Accepted) -> Option<&'static str> {
        match self {
            Self::Eviction(_) => (!accepted.eviction).then_some("accept_eviction"),
            Self::NoAppendOnlyFile => {
                (!accepted.loss_on_restart).then_some("accept_loss_on_restart")
            }
        }
    }
}

impl fmt::Display for Risk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Eviction(policy) => write!(
                f,
                "Redis may evict idempotency records under {policy}, and their requests would then \
                 run again; set maxmemory-policy to noeviction"
            ),
            Self::NoAppendOnlyFile => f.write_str(
                "Redis keeps no append-only file (AOF), so a restart loses idempotency records, \
                 and their requests would then run again; set appendonly to yes",
            ),
        }
    }
}

pub(super) struct Settings {
    /// What the last check found, so that each risk is logged only when it appears.
    risks: Mutex<BTreeSet<Risk>>,
    max_value: AtomicUsize,
}

impl Settings {
    /// Fails if a server is known to lose records in a way that the application has not accepted.
    pub(super) async fn check(connection: &Connection, accepted: Accepted) -> RedisResult<Self> {
        let (risks, is_complete) = risks(connection).await;
        let refusals: Vec<_> = risks
            .iter()
            .filter_map(|risk| {
                Some(format!("{risk}, or use `RedisOptions::{}`", risk.missing_option(accepted)?))
            })
            .collect();
        if !refusals.is_empty() {
            let summary = "the server can lose records";
            return Err((ErrorKind::InvalidClientConfig, summary, refusals.join(". ")).into());
        }
        if !is_complete {
            tracing::warn!(
                "could not check that Redis's maxmemory-policy is noeviction and appendonly is yes"
            );
        }
        let max_value = max_value(connection).await.unwrap_or(MAX_VALUE).into();
        let settings = Self { risks: Mutex::default(), max_value };
        settings.warn_of(risks);
        Ok(settings)
    }

    /// A risk that appears while the store runs is only logged, since work that has begun must end.
    pub(super) async fn check_again(&self, connection: &Connection) {
        if let (risks, true) = risks(connection).await {
            self.warn_of(risks);
        }
        // Only a low limit is asked for again, so that an ACL without CONFIG logs one denial.
        if self.max_value() < MAX_VALUE
            && let Some(bytes) = max_value(connection).await
        {
            self.max_value.store(bytes, Relaxed);
        }
    }

    /// The server answers a longer value by closing the connection, with every call that is on it.
    pub(super) fn max_value(&self) -> usize {
        self.max_value.load(Relaxed)
    }

    fn warn_of(&self, found: BTreeSet<Risk>) {
        let mut known = self.risks.lock().unwrap_or_else(PoisonError::into_inner);
        for risk in found.difference(&known) {
            tracing::warn!("{risk}");
        }
        *known = found;
    }
}

/// The risks of every primary, and whether all of them told. They are read from INFO, because hosted
/// servers often disable CONFIG.
async fn risks(connection: &Connection) -> (BTreeSet<Risk>, bool) {
    let replies = connection.ask_each_primary(&redis::cmd("INFO"), TIMEOUT).await;
    let nodes = replies.into_iter().flat_map(|reply| match reply {
        // The driver's cluster connection has asked each node.
        Some(Value::Map(nodes)) => nodes.into_iter().map(|(_, info)| Some(info)).collect(),
        info => vec![info],
    });
    let (mut risks, mut is_complete) = (BTreeSet::new(), true);
    for info in nodes {
        let info = info.and_then(|info| InfoDict::from_redis_value(info).ok());
        let setting = |name| info.as_ref().and_then(|info| info.get::<String>(name));
        match setting("maxmemory_policy") {
            Some(policy) if policy == "noeviction" => {}
            Some(policy) => _ = risks.insert(Risk::Eviction(policy)),
            None => is_complete = false,
        }
        match setting("aof_enabled").as_deref() {
            Some("0") => _ = risks.insert(Risk::NoAppendOnlyFile),
            Some(_) => {}
            None => is_complete = false,
        }
    }
    (risks, is_complete)
}

async fn max_value(connection: &Connection) -> Option<usize> {
    let mut limits = Vec::new();
    for name in ["proto-max-bulk-len", "client-query-buffer-limit"] {
        let mut get = redis::cmd("CONFIG");
        for reply in connection.ask_each_primary(get.arg("GET").arg(name), TIMEOUT).await {
            limits.extend(HashMap::<String, usize>::from_redis_value(reply?).ok()?.into_values());
        }
    }
    limits.into_iter().min()
}
