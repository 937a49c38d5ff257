//! Runs a job's closure as the engine's work.

use std::sync::LazyLock;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use super::{Completed, Job, JobError, Payload};
use crate::{
    engine::{
        Admitted, Arrival, Attempt, Caller, Delivery, Effect, Ending, Engine, Finished, Outcome,
        Protocol, Record, Reply, Work, not_stored, telemetry,
    },
    fingerprint::{Content, Fingerprinter},
    key::Part,
    rejection::Rejection,
};

/// Stands where a request has its method, in fingerprints and records.
const METHOD: &str = "JOB";

impl Engine {
    /// Runs `work` unless this job has run, and returns its value or the stored one.
    ///
    /// An `Ok` value is stored as JSON. After an `Err` or a panic the effect is unknown, unless the
    /// closure says otherwise with [`Attempt::mark`]. Once the job is claimed, `work` runs in a task
    /// of its own, to its end, even if this future is dropped. See the [`job`](crate::job) module.
    pub async fn run<F, Fut, T, E>(&self, job: Job, work: F) -> Result<Completed<T>, JobError<E>>
    where
        F: FnOnce(Attempt) -> Fut + Send + 'static,
        Fut: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        let result = match self.admit_job(job, Closure(work)).await {
            Ok(Admitted::Ran(result)) => return Ok(Completed { value: result?, is_replay: false }),
            Ok(Admitted::Replay(record, reply)) => decode(&record, &reply),
            Err(rejection) => Err(rejection),
        };
        Ok(Completed { value: result.inspect_err(telemetry::rejected)?, is_replay: true })
    }

    async fn admit_job<W: Work>(
        &self,
        job: Job,
        work: W,
    ) -> Result<Admitted<W::Output>, Rejection> {
        static DEFAULT: LazyLock<Fingerprinter> = LazyLock::new(Fingerprinter::new);
        Part::Scope.check(&job.scope)?;
        let id = self.id(&job.scope, &job.key)?;
        let span = telemetry::span(&id);
        let arrival = Arrival {
            id,
            protocol: Protocol::Job,
            fingerprinter: job.fingerprinter.as_ref().unwrap_or(&DEFAULT),
            span: &span,
        };
        let admitted = async {
            let content = |payload| Content::new(METHOD, &job.name, payload);
            let mut operation = match &job.payload {
                Payload::Json(payload) => self.identify(arrival, content(payload).json()).await?,
                Payload::Bytes(payload) => self.identify(arrival, content(payload)).await?,
                Payload::Fingerprint(fingerprint) => {
                    arrival.with_fingerprint((METHOD, &job.name), *fingerprint)
                }
            };
            self.admit(&mut operation, work).await
        };
        admitted.instrument(span.clone()).await
    }
}

struct Closure<F>(F);

impl<F, Fut, T, E> Work for Closure<F>
where
    F: FnOnce(Attempt) -> Fut + Send + 'static,
    Fut: Future<Output = Result<T, E>> + Send,
    T: Serialize + Send + 'static,
    E: Send + 'static,
{
    type Output = Result<T, JobError<E>>;

    async fn run(self, attempt: Attempt, _: &mut Caller<Self>) -> Finished<Self::Output> {
        let result = (self.0)(attempt.clone()).await;
        let limit = attempt.0.engine.settings().max_response_size;
        let json = result.as_ref().ok().and_then(|value| serde_json::to_vec(value).ok());
        let json = json.filter(|json| json.len() <= limit);
        let ending = match result {
            Ok(_) => Ending {
                inferred: Effect::Committed,
                is_success: true,
                is_whole: json.is_some(),
                ..Ending::ERROR
            },
            Err(_) => Ending::ERROR,
        };
        // No JSON text is empty, so an empty reply means that the value was not stored.
        let outcome = attempt.outcome(ending, || json.unwrap_or_default().into());
        let effect = match outcome {
            Outcome::Committed { .. } => Effect::Committed,
            Outcome::Refused => Effect::Refused,
            Outcome::NoEffect => Effect::None,
            Outcome::Unknown(_) => Effect::Unknown,
        };
        let result = result.map_err(|error| {
            let retry_after = match effect {
                Effect::Unknown => attempt.0.engine.reconcile_required(None).retry_after(),
                _ => None,
            };
            JobError::Failed { error, effect, retry_after }
        });
        Finished { outcome, delivery: Delivery::Whole(result) }
    }
}

fn decode<T: DeserializeOwned>(record: &Record, reply: &Bytes) -> Result<T, Rejection> {
    if reply.is_empty() {
        return Err(not_stored(record, "it was an error, too large, or had no JSON form"));
    }
    serde_json::from_slice(reply)
        .map_err(|error| not_stored(record, format_args!("it is of another type ({error})")))
}

impl Reply {
    /// The value of a job, as its closure would have returned it.
    ///
    /// # Errors
    ///
    /// If `value` has no JSON form.
    pub fn value(value: &impl Serialize) -> Result<Self, serde_json::Error> {
        Ok(Self::new(Protocol::Job, serde_json::to_vec(value)?.into()))
    }
}
