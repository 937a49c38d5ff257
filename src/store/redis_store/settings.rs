//! Warns of server settings under which records are lost.

use std::{collections::BTreeSet, sync::Mutex, time::Duration};

use redis::{FromRedisValue, InfoDict, Value};

use super::{connection::Connection, failure::Failure, link::Lane};
use crate::{BoxError, store::StoreError};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    /// Under this policy.
    Eviction(String),
    NoAppendOnlyFile,
}

/// The risks that the last check found, so that each is logged only when it appears.
#[derive(Default)]
pub(super) struct Risks(Mutex<BTreeSet<Risk>>);

impl Risks {
    pub(super) async fn check(&self, connection: &Connection) -> Result<(), StoreError> {
        let found = tokio::time::timeout(TIMEOUT, find(connection)).await;
        let found = found.map_err(StoreError::unavailable)?.map_err(StoreError::unavailable)?;
        let mut known = self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        for risk in found.difference(&known) {
            match risk {
                Risk::Eviction(policy) => tracing::warn!(
                    policy,
                    "Redis may evict idempotency records, and their requests would then run \
                     again; set maxmemory-policy to noeviction"
                ),
                Risk::NoAppendOnlyFile => tracing::warn!(
                    "Redis keeps no append-only file (AOF), so a restart loses idempotency records, \
                     and their requests would then run again; set appendonly to yes"
                ),
            }
        }
        *known = found;
        Ok(())
    }
}

/// The risks of every node. They are read from INFO, because hosted servers often disable CONFIG.
async fn find(connection: &Connection) -> Result<BTreeSet<Risk>, BoxError> {
    let nodes = match connection.send(Lane::Small, &redis::cmd("INFO")).await {
        Ok(Value::Map(nodes)) => nodes.into_iter().map(|(_, info)| info).collect(),
        Ok(info) => vec![info],
        Err(Failure::NotSent(error)) => return Err(error),
        Err(Failure::Sent(error)) => return Err(error.into()),
    };
    let mut risks = BTreeSet::new();
    for info in nodes {
        let info = InfoDict::from_redis_value(info)?;
        let policy = info.get("maxmemory_policy").unwrap_or_else(|| "not reported".to_owned());
        if policy != "noeviction" {
            risks.insert(Risk::Eviction(policy));
        }
        if info.get("aof_enabled") == Some(0) {
            risks.insert(Risk::NoAppendOnlyFile);
        }
    }
    Ok(risks)
}
