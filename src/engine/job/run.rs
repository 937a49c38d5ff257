//! Runs a job's closure as the engine's work.

use std::{
    any::type_name,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use super::{Completed, Job, JobError, Payload};
use crate::{
    engine::{
        admission::{Admitted, Operation, admit, first_reading},
        attempt::{Attempt, Origin},
        context::Context,
        hashing,
        outcome::{Effect, Ending, Exit},
        record::{JOB_METHOD, Protocol, Record, Request},
        rejections::not_stored,
        reply::Reply,
        telemetry,
        work::{Caller, Delivery, Finished, Work},
    },
    fingerprint::{Content, Fingerprinter},
    key::{InvalidName, Part},
    rejection::Rejection,
    store::RecordId,
};

pub(in crate::engine) async fn run<F, Fut, T, E>(
    context: &Arc<Context>,
    job: Job,
    work: F,
) -> Result<Completed<T>, JobError<E>>
where
    F: FnOnce(Attempt) -> Fut + Send + 'static,
    Fut: Future<Output = Result<T, E>> + Send,
    T: Serialize + DeserializeOwned + Send + 'static,
    E: Send + 'static,
{
    let result = match admit_job(context, job, Closure(work)).await {
        Ok(Admitted::Ran(result)) => return Ok(Completed { value: result?, is_replay: false }),
        Ok(Admitted::Replay(record, reply)) => decode(&record, &reply),
        Err(rejection) => Err(rejection),
    };
    Ok(Completed { value: result.inspect_err(telemetry::rejected)?, is_replay: true })
}

async fn admit_job<W: Work>(
    context: &Arc<Context>,
    job: Job,
    work: W,
) -> Result<Admitted<W::Output>, Rejection> {
    let id = job.id(context)?;
    let span = telemetry::span(&id);
    let admitted = async {
        let reading = first_reading(context, &id).await?;
        let needs_outline = context.settings.needs_outlines();
        let (job, reading, request) = if hashing::is_large(job.size()) {
            let hash = move || {
                let request = job.request(reading.request(), needs_outline);
                (job, reading, request)
            };
            Box::pin(hashing::off_the_workers(hash)).await?
        } else {
            let request = job.request(reading.request(), needs_outline);
            (job, reading, request)
        };
        let request = request?;
        let fingerprinter = job.fingerprinter_or_default();
        let operation = Operation {
            id,
            request,
            reading,
            fingerprinter,
            span: &span,
            origin: Origin::default(),
            kept_request: None,
            resumes: None,
        };
        admit(context, operation, work).await
    };
    admitted.instrument(span.clone()).await
}

impl Job {
    pub(in crate::engine) fn id(&self, context: &Context) -> Result<RecordId, InvalidName> {
        Part::Scope.check(&self.scope)?;
        context.id(&self.scope, &self.key)
    }

    fn fingerprinter_or_default(&self) -> &Fingerprinter {
        static DEFAULT: LazyLock<Fingerprinter> = LazyLock::new(Fingerprinter::new);
        self.fingerprinter.as_ref().unwrap_or(&DEFAULT)
    }

    fn size(&self) -> usize {
        match &self.payload {
            Payload::Json(payload) | Payload::Bytes(payload) => payload.len(),
            Payload::Fingerprint(_) => 0,
        }
    }

    pub(in crate::engine) fn request(
        &self,
        recorded: Option<&Request>,
        needs_outline: bool,
    ) -> Result<Request, Rejection> {
        let content = match &self.payload {
            Payload::Json(payload) => Content::new(JOB_METHOD, &self.name, payload).json(),
            Payload::Bytes(payload) => Content::new(JOB_METHOD, &self.name, payload),
            Payload::Fingerprint(fingerprint) => {
                return Ok(Request::precomputed(
                    Protocol::Job,
                    (JOB_METHOD, &self.name),
                    *fingerprint,
                ));
            }
        };
        Ok(Request::of(
            Protocol::Job,
            content,
            self.fingerprinter_or_default(),
            recorded,
            needs_outline,
        )?)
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
        let context = attempt.hold().context();
        let json = result.as_ref().ok().and_then(|value| serde_json::to_vec(value).ok());
        let json = json.filter(|json| json.len() <= context.settings.max_response_size);
        let outcome = attempt.end(match result {
            Ok(_) => Ending {
                inferred: Effect::Committed,
                is_whole: json.is_some(),
                ..Ending::without_status(Exit::Success)
            },
            Err(_) => Ending::without_status(Exit::Failure),
        });
        let effect = outcome.effect();
        let result = match result {
            // Its message would be acknowledged, and lost if the effect turned out not to have happened.
            Ok(_) if effect == Effect::Unknown => return Finished::without_answer(outcome),
            Ok(value) => Ok(value),
            Err(error) => {
                let retry_after = (effect == Effect::Unknown)
                    .then(|| attempt.hold().unfinished().retry_after())
                    .flatten();
                Err(JobError::Failed { error, effect, retry_after })
            }
        };
        // No JSON text is empty, so an empty reply means that the value was not stored.
        Finished {
            outcome,
            reply: json.unwrap_or_default().into(),
            delivery: Delivery::Whole(result),
        }
    }
}

fn decode<T: DeserializeOwned>(record: &Record, reply: &Bytes) -> Result<T, Rejection> {
    if reply.is_empty() {
        return Err(not_stored(record, "it was an error, too large, or had no JSON form"));
    }
    // serde's message would quote the value, and a rejection is logged.
    serde_json::from_slice(reply).map_err(|_| {
        not_stored(record, format_args!("it is of another type than `{}`", type_name::<T>()))
    })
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
