//! Works out what would have become of a request, and acts on none of it.
//!
//! An observer keeps shadow records in a namespace of their own, where no enforcing layer looks. They
//! hold no response, and are stored as settled, so they always expire and no sweep lists them.

mod dry_run;

use std::time::Duration;

use bytes::Bytes;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

pub(crate) use self::dry_run::DryRun;
use super::{
    Engine,
    admission::{MAX_LOST_RACES, evidence},
    limits::Permit,
    telemetry,
};
use crate::{
    decision::{Verdict, decide},
    model::{
        data::{Data, Resumable, Terms},
        end::Outcome,
        record::Reading,
        rejections,
        request::Request,
    },
    rejection::Rejection,
    store::{RecordId, Version, Write, Written},
    timing::unix_millis,
};

/// A shadow record is kept for its layer's retention, and no longer than this.
const LONGEST_RETENTION: Duration = Duration::from_hours(24);

/// Where the shadow records of `namespace` are. It is a digest, because a namespace has a limit in length.
pub(super) fn shadow_namespace(namespace: &str) -> String {
    format!("observed {}", hex::encode(&Sha256::digest(namespace)[..8]))
}

/// Observes one request. It counts as an operation, so observers are bounded and a drain waits for them.
pub(crate) struct Observer {
    engine: Engine,
    _permit: Permit,
}

impl Observer {
    pub(super) fn new(engine: &Engine, scope: &str) -> Result<Self, Rejection> {
        Ok(Self { engine: engine.clone(), _permit: engine.permit(scope)? })
    }

    /// Reports the verdict on `request`. If it would have run, its `outcome` is kept for its retries.
    pub(crate) async fn judge(
        self,
        id: &RecordId,
        request: Request,
        outcome: oneshot::Receiver<Outcome>,
    ) -> Result<(), Rejection> {
        let (records, settings) = (self.engine.records(), self.engine.settings());
        let shadow = RecordId::new(&shadow_namespace(&settings.namespace), id.scope(), id.key())?;
        // A key that has been enforced is judged by its real record, which is only ever read.
        let mut reading = records.read(id).await?;
        let is_enforced = reading.record().is_some();
        if !is_enforced {
            reading = Reading::NotRead;
        }
        for _ in 0..MAX_LOST_RACES {
            reading.allow_correction(&request);
            let decision = decide(&evidence(&self.engine, id, &request, &reading));
            if is_enforced || decision.verdict() != Verdict::ReplaySafe {
                telemetry::observed(id, decision);
                return Ok(());
            }
            let (mut data, version) = (self.claim(&request, &reading), Version::fresh());
            match self.write(&shadow, reading.version(), &data, version).await? {
                Written::Applied => telemetry::observed(id, decision),
                lost => {
                    reading = records.reading_after(&shadow, lost)?;
                    continue;
                }
            }
            // A handler has no outcome if its caller left, and it was dropped. An enforcing layer would
            // have run it to its end, so that counts as a success.
            let outcome = outcome.await.unwrap_or(Outcome::COMMITTED);
            data.end(outcome, Bytes::new());
            // If this fails, the store's own metrics say so, and the shadow record lapses.
            let _ = self.write(&shadow, Some(version), &data, Version::fresh()).await;
            return Ok(());
        }
        Err(rejections::in_flight())
    }

    fn claim(&self, request: &Request, reading: &Reading) -> Data {
        let settings = self.engine.settings();
        let mut data = match reading.record() {
            Some(record) => record.stopped_data(),
            None => Data::unused(request.clone(), unix_millis()),
        };
        let resumable = Resumable { kept_request: None, is_by_finisher: false };
        data.claim(Terms {
            owner: Version::fresh(),
            // Nothing renews it.
            lease: settings.run_timeout,
            reconciler: None,
            retention: None,
            resumable: settings.is_resumable().then_some(resumable),
        });
        data
    }

    async fn write(
        &self,
        id: &RecordId,
        expected: Option<Version>,
        data: &Data,
        version: Version,
    ) -> Result<Written, Rejection> {
        let records = self.engine.records();
        let retention = records.retention.unwrap_or(Duration::MAX).min(LONGEST_RETENTION);
        let bytes = records.encode(id, data, version).bytes().clone();
        let write = Write::settled(bytes, version, Some(retention));
        records.put(id, expected, &write).await.map_err(rejections::store_unavailable)
    }
}
