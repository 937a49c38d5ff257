//! Makes a password costly to guess from a record, and cheap for its owner to send again.

use std::{
    collections::HashMap,
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use argon2::{Algorithm, Argon2, Params, Version};
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use crate::{
    rejection::{Code, Rejection},
    store::RecordId,
};

type Hash = [u8; 32];

/// 19 MiB and two passes. Stored digests depend on them, so they are not the library's defaults.
const COST: Params = match Params::new(19 << 10, 2, 1, None) {
    Ok(params) => params,
    Err(_) => panic!("the cost is within Argon2's limits"),
};

/// How long a new password waits for its turn.
const PATIENCE: Duration = Duration::from_secs(5);

/// At least this many of the latest passwords are remembered, and at most twice as many.
const GENERATION: usize = 16_384;

/// Hashes each password once, and one at a time, off the runtime's workers. So a flood of new passwords
/// takes one thread, and holds up only other new passwords.
#[derive(Clone)]
pub(crate) struct SlowHash {
    turn: Arc<Semaphore>,
    known: Arc<Mutex<Known>>,
}

/// Slow hashes, by a fast hash of their input.
#[derive(Default)]
struct Known {
    recent: HashMap<Hash, Hash>,
    older: HashMap<Hash, Hash>,
}

impl SlowHash {
    pub(crate) fn new() -> Self {
        Self { turn: Arc::new(Semaphore::new(1)), known: Arc::default() }
    }

    /// The salt is that of the record's scope. One of each record would cost every request a hash.
    pub(crate) async fn of(&self, credentials: Bytes, id: &RecordId) -> Result<Hash, Rejection> {
        let scope = id.as_str().strip_suffix(id.key()).unwrap_or_default();
        let salt = format!("tower-idempotency password 1\0{scope}");
        let name = Sha256::new_with_prefix(&salt).chain_update(&credentials).finalize().into();
        if let Some(hash) = self.known().get(name) {
            return Ok(hash);
        }
        let busy = || {
            Rejection::not_now(Code::Overloaded, "the server has too many new passwords to hash")
        };
        let turn =
            timeout(PATIENCE, self.turn.clone().acquire_owned()).await.map_err(|_| busy())?;
        if let Some(hash) = self.known().get(name) {
            return Ok(hash);
        }
        let this = self.clone();
        let hashed = spawn_blocking(move || {
            // The turn lasts as long as the work, which goes on if the request is dropped.
            let (_turn, mut hash) = (turn, Hash::default());
            let argon2 = Argon2::new(Algorithm::Argon2id, Version::V0x13, COST);
            argon2.hash_password_into(&credentials, salt.as_bytes(), &mut hash).ok()?;
            this.known().insert(name, hash);
            Some(hash)
        });
        // Otherwise the runtime is shutting down, or memory has run out.
        hashed.await.ok().flatten().ok_or_else(busy)
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Known {
    fn get(&mut self, name: Hash) -> Option<Hash> {
        if let Some(hash) = self.older.remove(&name) {
            self.insert(name, hash);
        }
        self.recent.get(&name).copied()
    }

    fn insert(&mut self, name: Hash, hash: Hash) {
        if self.recent.len() == GENERATION {
            self.older = mem::take(&mut self.recent);
        }
        self.recent.insert(name, hash);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_busy_hasher_holds_up_only_new_passwords() {
        let (slow_hash, id) = (SlowHash::new(), |key| RecordId::new("", "acme", key).unwrap());
        let first = slow_hash.of("ann:secret".into(), &id("a")).await.unwrap();
        let _busy = slow_hash.turn.acquire().await;
        assert_eq!(slow_hash.of("ann:secret".into(), &id("b")).await.unwrap(), first);
        let refused = slow_hash.of("bob:secret".into(), &id("a")).await.unwrap_err();
        assert_eq!(refused.code(), Code::Overloaded);
    }

    #[test]
    fn a_flood_neither_grows_the_memory_nor_pushes_out_a_password_in_use() {
        let (mut known, in_use) = (Known::default(), [255; 32]);
        known.insert(in_use, [1; 32]);
        for n in 0..5 * GENERATION {
            known.insert(Sha256::digest(n.to_le_bytes()).into(), [0; 32]);
            assert!(n % 10_000 != 0 || known.get(in_use) == Some([1; 32]));
        }
        assert!(known.recent.len() + known.older.len() <= 2 * GENERATION);
    }
}
