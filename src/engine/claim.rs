//! One attempt's hold on its record, and the owner's writes to it.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{
    Attempt, Effect, Engine, Outcome,
    admission::Operation,
    record::{Data, Phase, codec},
    telemetry,
    timing::Backoff,
};
use crate::{
    fingerprint::Fingerprint,
    store::{Entry, RecordId, StoreError, Version, Write, Written},
};

/// How often one write follows a record that is found at another version, but still its owner's.
const MAX_CATCH_UPS: usize = 4;

pub(super) struct Claim {
    pub(super) engine: Engine,
    pub(super) id: RecordId,
    pub(super) fingerprint: Fingerprint,
    pub(super) number: u32,
    /// The version of the claiming write, which stays in the record as the owner's id.
    pub(super) owner: Version,
    /// Held across each write, so that an owner's writes are serial.
    pub(super) held: tokio::sync::Mutex<Held>,
    progress: Mutex<Progress>,
    pub(super) transaction: std::sync::OnceLock<super::transaction::Lent>,
}

/// The record as its owner wants it, and the version at which it was last seen.
pub(super) struct Held {
    pub(super) data: Data,
    pub(super) version: Option<Version>,
}

/// What the handler and the lease's keeper tell each other without waiting.
pub(super) struct Progress {
    /// When the last acknowledged write was sent; `None` once the record is another's.
    pub(super) renewed_at: Option<Instant>,
    pub(super) effect: Option<Effect>,
    pub(super) resource_id: Option<String>,
    /// From then on no status can say that the attempt had no effect.
    pub(super) has_begun: bool,
    /// The attempt of a layer further out, on another store, that this one is part of.
    pub(super) outer: Option<Attempt>,
}

impl Progress {
    pub(super) fn begin_work(&mut self) {
        self.has_begun = true;
        self.effect.take_if(|mark| matches!(mark, Effect::None | Effect::Refused));
    }
}

pub(super) enum WriteError {
    /// Someone else has changed the record.
    Lost,
    Store(StoreError),
}

impl Claim {
    /// Prepares a claim on what `operation` last saw. Nothing is written yet.
    pub(super) fn new(engine: &Engine, operation: &Operation<'_>) -> Self {
        let (settings, owner) = (engine.settings(), Version::fresh());
        let phase = Phase::InFlight { owner, lease: settings.lease };
        let reconciler = settings.reconciler.as_ref().map(|installed| installed.name.clone());
        let mut data = match operation.sight.record() {
            Some(earlier) => {
                Data { phase, reconciler, note: None, resource_id: None, ..earlier.data.clone() }
            }
            None => Data {
                phase,
                request: operation.request.clone(),
                recorded_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis()
                    as u64,
                attempts: 0,
                failures: 0,
                reconciler,
                note: None,
                resource_id: None,
                unknown_fields: Vec::new(),
            },
        };
        data.attempts = data.attempts.saturating_add(1);
        Self {
            engine: engine.clone(),
            id: operation.id.clone(),
            fingerprint: data.request.fingerprint,
            number: data.attempts,
            owner,
            held: tokio::sync::Mutex::new(Held { data, version: operation.sight.version() }),
            progress: Mutex::new(Progress {
                renewed_at: None,
                effect: None,
                resource_id: None,
                has_begun: false,
                outer: None,
            }),
            transaction: std::sync::OnceLock::new(),
        }
    }

    pub(super) fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The write that claims the record, and the version that it is conditional on.
    pub(super) async fn opening(&self) -> (Option<Version>, Write) {
        let held = self.held.lock().await;
        (held.version, self.engine.encode(&held.data, self.owner))
    }

    /// Makes the claiming write. If it is applied, the lease is live.
    pub(super) async fn open(&self) -> Result<Written, StoreError> {
        let mut held = self.held.lock().await;
        let (write, sent) = (self.engine.encode(&held.data, self.owner), Instant::now());
        let written = self.engine.put(&self.id, held.version, &write).await?;
        if let Written::Applied = written {
            held.version = Some(self.owner);
            self.progress().renewed_at = Some(sent);
            if self.has_lapsed() {
                let error = StoreError::unavailable("the claim took longer than the lease");
                telemetry::store_failed("insert", &error);
                return Err(error);
            }
        }
        Ok(written)
    }

    /// Whether `entry` is this attempt's, still in flight.
    pub(super) fn owns(&self, entry: &Entry) -> bool {
        let data = codec::decode(entry.bytes());
        matches!(data, Ok(Some(Data { phase: Phase::InFlight { owner, .. }, .. })) if owner == self.owner)
    }

    /// A recent one is left alone, or all the claims that an outage failed would race to renew it.
    fn is_old_tombstone(&self, entry: &Entry) -> bool {
        entry.age() > self.engine.settings().store_timeout
            && matches!(codec::decode(entry.bytes()), Ok(None))
    }

    /// The record as it stands, under a new version.
    pub(super) fn snapshot(&self, held: &mut Held) -> Write {
        if let Some(resource_id) = self.progress().resource_id.take() {
            held.data.resource_id = Some(resource_id);
        }
        self.engine.encode(&held.data, Version::fresh())
    }

    /// Rewrites the in-flight record, which restarts its lease.
    pub(super) async fn renew(&self, held: &mut Held) -> Result<(), WriteError> {
        let (sent, mut write) = (Instant::now(), self.snapshot(held));
        let result = self.write(held, &mut write).await;
        match result {
            Ok(()) => self.progress().renewed_at = Some(sent),
            Err(WriteError::Lost) => self.progress().renewed_at = None,
            Err(WriteError::Store(_)) => {}
        }
        result
    }

    /// Ends the attempt with `outcome`, and gives the final write.
    pub(super) fn close(&self, held: &mut Held, outcome: Outcome) -> Write {
        let (write, effect) = self.final_write(held, outcome);
        self.count(effect);
        write
    }

    /// The final write of `outcome`, and how that counts.
    pub(super) fn final_write(&self, held: &mut Held, outcome: Outcome) -> (Write, Effect) {
        let effect = match outcome {
            Outcome::Committed { reply, .. } => {
                held.data.phase = Phase::Committed(reply);
                Effect::Committed
            }
            Outcome::Refused => {
                held.data.phase = Phase::Released;
                Effect::Refused
            }
            Outcome::NoEffect => {
                self.progress().resource_id = None;
                held.data.fail();
                Effect::None
            }
            Outcome::Unknown(doubt) => {
                tracing::warn!(id = ?self.id, doubt = doubt.as_str(), "an attempt's effect is unknown");
                held.data.phase = Phase::Unconfirmed(doubt);
                Effect::Unknown
            }
        };
        (self.snapshot(held), effect)
    }

    /// Counts the attempt in the metrics and against its scope's budget.
    pub(super) fn count(&self, effect: Effect) {
        let (name, is_failure) = match effect {
            Effect::Committed => ("committed", false),
            Effect::Refused => ("refused", false),
            Effect::None => ("none", true),
            Effect::Unknown => ("unknown", true),
        };
        telemetry::attempt_ended(name);
        if is_failure && let Some(budget) = self.engine.settings().budget {
            self.engine.0.budgets.spend(budget, &self.id);
        }
    }

    /// Frees a claim whose handler never started, whether or not that claim has landed. If it has
    /// not, this write takes its place, so that it cannot land later.
    pub(super) async fn withdraw(&self) {
        let mut held = self.held.lock().await;
        held.data.phase = Phase::Released;
        held.data.attempts -= 1;
        let mut write = self.snapshot(&mut held);
        if let Err(WriteError::Store(_)) = self.write(&mut held, &mut write).await {
            self.keep_writing(&mut held, &mut write).await;
        }
    }

    /// Retries a final write that failed, for a bounded time.
    pub(super) async fn keep_writing(&self, held: &mut Held, write: &mut Write) {
        let until = Instant::now() + self.engine.settings().write_patience();
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
        while Instant::now() < until {
            backoff.pause().await;
            if !matches!(self.write(held, write).await, Err(WriteError::Store(_))) {
                return;
            }
        }
        tracing::error!(id = ?self.id, "gave up a final write; the key may be left unknown");
    }

    /// Writes, if the record is still this owner's.
    ///
    /// Where `write` may have landed and gone since, it gets a new version: one that came back would
    /// let in the late writes that are conditional on it.
    pub(super) async fn write(&self, held: &mut Held, write: &mut Write) -> Result<(), WriteError> {
        for _ in 0..MAX_CATCH_UPS {
            match self.engine.put(&self.id, held.version, write).await.map_err(WriteError::Store)? {
                Written::Applied => {
                    held.version = Some(write.version());
                    return Ok(());
                }
                // An earlier write of this owner's landed, and its reply was lost.
                Written::Mismatch(Some(entry)) if self.owns(&entry) => {
                    held.version = Some(entry.version());
                }
                // Another's tombstone keeps this owner's claim out only until it expires.
                Written::Mismatch(Some(entry))
                    if held.data.is_free() && self.is_old_tombstone(&entry) =>
                {
                    (held.version, *write) = (Some(entry.version()), self.snapshot(held));
                }
                Written::Mismatch(Some(_)) => return Err(WriteError::Lost),
                // The store has lost the record. Putting it back keeps a retry from running.
                Written::Mismatch(None) => (held.version, *write) = (None, self.snapshot(held)),
                Written::Locked => break,
            }
        }
        Err(WriteError::Store(StoreError::unavailable("the record is locked or keeps changing")))
    }
}
