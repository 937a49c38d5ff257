//! Idempotency for queue consumers and other work that is not a request.
//!
//! [`Engine::run`](crate::Engine::run) gives a [`Job`] the same leases, cancellation safety and reconciler as the layer.
//!
//! ```
//! use tower_idempotency::{
//!     Effect, Engine, MemoryStore,
//!     job::{Disposition, Job},
//! };
//!
//! # async fn send_receipt(key: &str) -> std::io::Result<u64> { Ok(7) }
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let engine = Engine::new(MemoryStore::new());
//! let job = Job::json("acme", "order-17", r#"{"to": "billing"}"#).name("send-receipt");
//! let result = engine.run(job, |attempt| async move {
//!     send_receipt(&attempt.derived_key("mail")).await.inspect_err(|error| {
//!         if error.kind() == std::io::ErrorKind::ConnectionRefused {
//!             attempt.mark(Effect::None);
//!         }
//!     })
//! });
//! let disposition = match result.await {
//!     Ok(_) => Disposition::Acknowledge,
//!     Err(error) => error.disposition(),
//! };
//! assert_eq!(disposition, Disposition::Acknowledge);
//! # }
//! ```

use std::{any::type_name, error::Error, fmt, pin::pin, sync::LazyLock, time::Duration};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::Instrument;

use super::{
    Engine,
    admission::{Admitted, Operation, admit, first_reading},
    attempt::{Attempt, Origin},
    execution::{Caller, Delivery, Finished, Work},
    limits, telemetry,
};
use crate::{
    fingerprint::{Content, Fingerprint, Fingerprinter},
    key::{InvalidName, Part},
    model::{
        ending::{Effect, Ending, Exit},
        record::Record,
        rejections::not_stored,
        request::{JOB_METHOD, Protocol, Request},
    },
    rejection::{Code, Rejection},
    store::RecordId,
};

/// One delivery of an operation: its scope, its key and its content.
///
/// The scope must not be empty; a single-tenant consumer passes a constant. A job can run once it has
/// a [`name`](Self::name).
#[derive(Clone)]
#[must_use]
pub struct Job<Name = String> {
    scope: String,
    key: String,
    name: Name,
    payload: Payload,
    fingerprinter: Option<Fingerprinter>,
}

#[derive(Clone)]
enum Payload {
    Json(Bytes),
    Bytes(Bytes),
    Fingerprint(Fingerprint),
}

/// Marks a [`Job`] that has yet to be given its [`name`](Job::name).
#[derive(Clone, Copy, Debug)]
pub struct Unnamed;

impl Job<Unnamed> {
    /// A job whose payload is JSON, in which member order and spelling make no difference.
    pub fn json(
        scope: impl Into<String>,
        key: impl Into<String>,
        payload: impl Into<Bytes>,
    ) -> Self {
        Self::new(scope.into(), key.into(), Payload::Json(payload.into()))
    }

    /// A job whose payload counts byte for byte.
    pub fn bytes(
        scope: impl Into<String>,
        key: impl Into<String>,
        payload: impl Into<Bytes>,
    ) -> Self {
        Self::new(scope.into(), key.into(), Payload::Bytes(payload.into()))
    }

    /// A job whose content has been hashed already. The fingerprint is used as it is.
    pub fn precomputed(
        scope: impl Into<String>,
        key: impl Into<String>,
        fingerprint: Fingerprint,
    ) -> Self {
        Self::new(scope.into(), key.into(), Payload::Fingerprint(fingerprint))
    }

    fn new(scope: String, key: String, payload: Payload) -> Self {
        Self { scope, key, name: Unnamed, payload, fingerprinter: None }
    }
}

impl<Name> Job<Name> {
    /// Names the kind of job, as a path names an endpoint: the same key under another name is a
    /// conflict, and never a replay. The reconciler finds it in [`Record::path`](crate::Record::path).
    ///
    /// Two consumers of one message need a key each, such as `pay:17` and `mail:17`.
    pub fn name(self, name: impl Into<String>) -> Job {
        let Self { scope, key, payload, fingerprinter, .. } = self;
        Job { scope, key, name: name.into(), payload, fingerprinter }
    }

    /// Fingerprints the payload with other settings than the default, such as a field selection.
    pub fn fingerprinter(mut self, fingerprinter: Fingerprinter) -> Self {
        self.fingerprinter = Some(fingerprinter);
        self
    }
}

impl Job {
    pub(crate) fn id(&self, engine: &Engine) -> Result<RecordId, InvalidName> {
        Part::Scope.check(&self.scope)?;
        engine.id(&self.scope, &self.key)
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

    pub(crate) fn request(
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

impl<Name: fmt::Debug> fmt::Debug for Job<Name> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("scope", &self.scope)
            .field("key", &self.key)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

pub(crate) async fn run<F, Fut, T, E>(
    engine: &Engine,
    job: Job,
    work: F,
) -> Result<Completed<T>, JobError<E>>
where
    F: FnOnce(Attempt) -> Fut + Send + 'static,
    Fut: Future<Output = Result<T, E>> + Send,
    T: Serialize + DeserializeOwned + Send + 'static,
    E: Send + 'static,
{
    let result = match admit_job(engine, job.clone(), Closure { job, work }).await {
        Ok(Admitted::Ran(result)) => return Ok(Completed { value: result?, is_replay: false }),
        Ok(Admitted::Undone(reply)) => {
            let value =
                serde_json::from_slice(&reply).map_err(|_| undone_as_another_type::<T>())?;
            return Ok(Completed { value, is_replay: false });
        }
        Ok(Admitted::Replay(record, reply)) => stored_value(&record, &reply),
        Err(rejection) => Err(rejection),
    };
    Ok(Completed { value: result.inspect_err(telemetry::rejected)?, is_replay: true })
}

async fn admit_job<W: Work>(
    engine: &Engine,
    job: Job,
    work: W,
) -> Result<Admitted<W::Output>, Rejection> {
    let id = job.id(engine)?;
    let span = telemetry::spans::request(&id);
    let admitted = async {
        let reading = first_reading(engine, &id, job.size()).await?;
        let needs_outline = engine.settings().needs_outlines();
        let (job, reading, request) = if limits::is_large(job.size()) {
            let hash = move || {
                let request = job.request(reading.request(), needs_outline);
                (job, reading, request)
            };
            Box::pin(limits::off_the_workers(hash)).await?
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
            origin: Origin {
                route: Some(format!("{JOB_METHOD} {}", job.name)),
                ..Origin::default()
            },
            kept_request: None,
            resumes: None,
        };
        admit(engine, operation, work).await
    };
    admitted.instrument(span.clone()).await
}

struct Closure<F> {
    job: Job,
    work: F,
}

impl<F, Fut, T, E> Work for Closure<F>
where
    F: FnOnce(Attempt) -> Fut + Send + 'static,
    Fut: Future<Output = Result<T, E>> + Send,
    T: Serialize + Send + 'static,
    E: Send + 'static,
{
    type Output = Result<T, JobError<E>>;

    /// Jobs did not always need a name, and a record without one is that of the job with its content.
    fn request_for(&self, recorded: &Request) -> Option<Request> {
        let is_unnamed = recorded.method_and_path() == (JOB_METHOD, "");
        is_unnamed.then(|| self.job.clone().name("").request(Some(recorded), false).ok())?
    }

    async fn run(self, attempt: Attempt, _: &mut Caller<Self>) -> Finished<Self::Output> {
        let result = {
            let work = pin!((self.work)(attempt.clone()));
            attempt.watch(work).await
        };
        let failure = Ending::without_status(Exit::Failure);
        attempt.conclude(if result.is_ok() { Ending::SUCCESS } else { failure }).await;
        let engine = attempt.hold().engine();
        let json = result.as_ref().ok().and_then(|value| serde_json::to_vec(value).ok());
        let json = json.filter(|json| json.len() <= engine.settings().max_response_size);
        let end = attempt.end(match result {
            Ok(_) => Ending { is_whole: json.is_some(), ..Ending::SUCCESS },
            Err(_) => failure,
        });
        let effect = end.outcome.effect();
        let result = match result {
            // Its message would be acknowledged, and lost if the effect turned out not to have happened.
            Ok(_) if effect == Effect::Unknown => return Finished::without_answer(end),
            Ok(value) => Ok(value),
            Err(error) => {
                let retry_after = (effect == Effect::Unknown)
                    .then(|| attempt.hold().unfinished().retry_after())
                    .flatten();
                Err(JobError::Failed { error, effect, retry_after })
            }
        };
        // No JSON text is empty, so an empty reply means that the value was not stored.
        Finished { end, reply: json.unwrap_or_default().into(), delivery: Delivery::Whole(result) }
    }
}

fn stored_value<T: DeserializeOwned>(record: &Record, reply: &Bytes) -> Result<T, Rejection> {
    if reply.is_empty() {
        return Err(not_stored(record, "it was an error, too large, or had no JSON form"));
    }
    // serde's message would quote the value, and a rejection is logged.
    serde_json::from_slice(reply).map_err(|_| {
        not_stored(record, format_args!("it is of another type than `{}`", type_name::<T>()))
    })
}

fn undone_as_another_type<T>() -> Rejection {
    let message = format!(
        "This job has been undone, and its reply is of another type than `{}`.",
        type_name::<T>()
    );
    Rejection::new(Code::ResponseNotStored, message)
}

/// A job's value, fresh or stored. Acknowledge the message.
#[derive(Clone, Debug)]
pub struct Completed<T> {
    value: T,
    is_replay: bool,
}

impl<T> Completed<T> {
    /// What the closure returned, now or the first time.
    pub fn value(&self) -> &T {
        &self.value
    }

    /// Takes the value.
    pub fn into_value(self) -> T {
        self.value
    }

    /// Whether the value was stored, and the closure did not run.
    pub fn is_replay(&self) -> bool {
        self.is_replay
    }
}

/// A job that gave no value. [`disposition`](Self::disposition) says what to do with its message.
///
/// It is an [`Error`] for any `E` that can be displayed, so the closure may fail with a boxed error
/// or `anyhow`'s, which are not errors themselves.
#[derive(Debug)]
#[non_exhaustive]
pub enum JobError<E> {
    /// The closure ran and returned an error.
    #[non_exhaustive]
    Failed {
        /// The closure's error.
        error: E,
        /// What the closure [marked](crate::Attempt::mark). Otherwise it is unknown, or none where
        /// the job's transaction was rolled back.
        effect: Effect,
        /// After an unknown effect, when a delivery can get further: by resuming the job, or because the
        /// reconciler may know more.
        retry_after: Option<Duration>,
    },
    /// The engine did not run the closure, or had to stop it.
    Rejected(Rejection),
}

impl<E> JobError<E> {
    /// What to do with the message.
    pub fn disposition(&self) -> Disposition {
        match self {
            Self::Failed { effect: Effect::Committed, .. } => Disposition::Acknowledge,
            Self::Failed { effect: Effect::Refused, .. } => Disposition::DeadLetter,
            Self::Failed { effect: Effect::None, .. } => Disposition::Redeliver,
            Self::Rejected(r) if r.code() == Code::ResponseNotStored => Disposition::Acknowledge,
            _ if self.retry_after().is_some() => Disposition::Redeliver,
            _ => Disposition::DeadLetter,
        }
    }

    /// How long to hold a redelivery back, where the engine knows.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Failed { retry_after, .. } => *retry_after,
            Self::Rejected(rejection) => rejection.retry_after(),
        }
    }
}

impl<E: fmt::Display> fmt::Display for JobError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (error, effect) = match self {
            Self::Failed { error, effect, .. } => (error, effect),
            Self::Rejected(rejection) => return rejection.fmt(f),
        };
        f.write_str(match effect {
            Effect::Committed => "the job failed after its effect: ",
            Effect::Refused => "the job was refused: ",
            Effect::None => "the job failed with no effect: ",
            Effect::Unknown => "the job failed, and may have had its effect: ",
        })?;
        error.fmt(f)
    }
}

impl<E: fmt::Debug + fmt::Display> Error for JobError<E> {}

impl<E> From<Rejection> for JobError<E> {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

/// What a consumer should do with a message.
///
/// The list is closed on purpose: a wildcard arm would have to guess, and could lose a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Disposition {
    /// The operation is done.
    Acknowledge,
    /// Another delivery may succeed, or learn the outcome. It cannot repeat the effect.
    Redeliver,
    /// No delivery can succeed until a person has looked.
    DeadLetter,
}
