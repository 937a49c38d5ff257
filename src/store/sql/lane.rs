//! Group commit: the calls that are waiting go to the database together.
//!
//! Nothing waits for company. A call that finds the lane idle starts a worker, and whatever arrives
//! while the worker is busy forms its next batch. Workers are tasks of their own, so a caller that
//! gives up only leaves the queue, and disturbs no connection.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::{BoxError, store::StoreError};

const MAX_BATCH_CALLS: usize = 256;

/// A record that is larger than this goes alone.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// How long a call waits behind a busy worker before it starts another, and then between tries.
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LATER_WAIT: Duration = Duration::from_millis(500);

/// What a lane sends its batches to.
pub(crate) trait Server: Sized + Send + Sync + 'static {
    type Call: Clone + Send + Sync + 'static;
    type Answer: Send + Sync + 'static;
    type Connection: Send;

    /// How many batches may be under way at once.
    const WORKERS: usize;

    /// Whether `other` may share a batch with `first`.
    fn joins(first: &Self::Call, other: &Self::Call) -> bool;

    /// How many bytes of record the call carries.
    fn size(call: &Self::Call) -> usize;

    /// Does all the waiting that can be done before a call is sent. `is_awaited` tells whether the
    /// call that was first in line is still there.
    fn connect(
        &self,
        is_awaited: impl Fn() -> bool + Send + Sync,
    ) -> impl Future<Output = Result<Self::Connection, BoxError>> + Send;

    /// Sends a batch and answers it. It is empty if its callers left during [`Server::connect`].
    fn serve(
        &self,
        connection: Self::Connection,
        batch: Batch<Self>,
    ) -> impl Future<Output = ()> + Send;
}

pub(crate) struct Lane<S: Server>(Arc<Shared<S>>);

struct Shared<S: Server> {
    server: S,
    queue: Mutex<Queue<S>>,
}

struct Queue<S: Server> {
    jobs: BTreeMap<Place, Job<S>>,
    arrivals: u64,
    workers: usize,
}

/// Work that has begun comes before new claims, and otherwise the earlier call does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_new_claim: bool,
    arrival: u64,
}

struct Job<S: Server> {
    call: S::Call,
    goes_alone: bool,
    caller: oneshot::Sender<Reply<S>>,
}

enum Reply<S: Server> {
    Done(Result<S::Answer, StoreError>),
    /// The call changed nothing, and should queue again.
    Again {
        alone: bool,
    },
}

impl<S: Server> Clone for Lane<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Server> Lane<S> {
    pub(crate) fn new(server: S) -> Self {
        let queue = Mutex::new(Queue { jobs: BTreeMap::new(), arrivals: 0, workers: 0 });
        Self(Arc::new(Shared { server, queue }))
    }

    /// Makes a call. One with a `send_by` is a new claim, and fails if it is still queued then.
    pub(crate) async fn call(
        &self,
        call: S::Call,
        send_by: Option<Instant>,
    ) -> Result<S::Answer, StoreError> {
        let mut goes_alone = false;
        loop {
            let (caller, reply) = oneshot::channel();
            let ticket = self.join(Job { call: call.clone(), goes_alone, caller }, send_by);
            match ticket.wait(reply, send_by).await {
                Reply::Done(result) => return result,
                Reply::Again { alone } => goes_alone |= alone,
            }
        }
    }

    fn join(&self, job: Job<S>, send_by: Option<Instant>) -> Ticket<'_, S> {
        let mut queue = self.0.queue();
        queue.arrivals += 1;
        let place = Place { is_new_claim: send_by.is_some(), arrival: queue.arrivals };
        queue.jobs.insert(place, job);
        self.0.staff(queue, 1);
        Ticket { lane: &self.0, place }
    }
}

impl<S: Server> Shared<S> {
    fn queue(&self) -> MutexGuard<'_, Queue<S>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a worker if there are fewer than `wanted`.
    fn staff(self: &Arc<Self>, mut queue: MutexGuard<'_, Queue<S>>, wanted: usize) {
        if queue.workers < wanted {
            queue.workers += 1;
            drop(queue);
            tokio::spawn(Worker { lane: self.clone(), is_counted: true }.run());
        }
    }
}

/// A caller's place in the queue, which it gives up when it is dropped.
struct Ticket<'a, S: Server> {
    lane: &'a Arc<Shared<S>>,
    place: Place,
}

impl<S: Server> Ticket<'_, S> {
    async fn wait(
        self,
        mut reply: oneshot::Receiver<Reply<S>>,
        send_by: Option<Instant>,
    ) -> Reply<S> {
        let mut pause = FIRST_WAIT;
        let reply = loop {
            let next_look = Instant::now() + pause;
            let next_look = send_by.map_or(next_look, |send_by| send_by.min(next_look));
            if let Ok(reply) = timeout_at(next_look, &mut reply).await {
                break reply;
            }
            {
                let mut queue = self.lane.queue();
                if queue.jobs.contains_key(&self.place) {
                    if send_by == Some(next_look) {
                        queue.jobs.remove(&self.place);
                        let cause = "no connection was free for the claim in time";
                        return Reply::Done(Err(StoreError::not_sent(cause)));
                    }
                    self.lane.staff(queue, S::WORKERS);
                    pause = LATER_WAIT;
                    continue;
                }
            }
            break reply.await;
        };
        reply.unwrap_or_else(|_| Reply::Done(Err(StoreError::unavailable("its task was stopped"))))
    }
}

impl<S: Server> Drop for Ticket<'_, S> {
    fn drop(&mut self) {
        self.lane.queue().jobs.remove(&self.place);
    }
}

struct Worker<S: Server> {
    lane: Arc<Shared<S>>,
    /// Whether [`Queue::workers`] includes this one.
    is_counted: bool,
}

impl<S: Server> Worker<S> {
    async fn run(mut self) {
        while let Some(first) = self.first_in_line() {
            let lane = &self.lane;
            match lane.server.connect(|| lane.queue().jobs.contains_key(&first)).await {
                Ok(connection) => {
                    let batch = lane.queue().take_batch();
                    lane.server.serve(connection, batch).await;
                }
                Err(error) => return self.give_up(error),
            }
        }
    }

    /// If there is none, the worker leaves under the same lock, so that no call is left without one.
    fn first_in_line(&mut self) -> Option<Place> {
        let mut queue = self.lane.queue();
        let first = queue.jobs.keys().next().copied();
        if first.is_none() {
            self.is_counted = false;
            queue.workers -= 1;
        }
        first
    }

    /// Fails the waiting calls, unless another worker may yet serve them.
    fn give_up(mut self, error: BoxError) {
        let mut queue = self.lane.queue();
        self.is_counted = false;
        queue.workers -= 1;
        if queue.workers == 0 {
            let stranded = Batch(std::mem::take(&mut queue.jobs).into_values().collect());
            drop(queue);
            stranded.fail(StoreError::not_sent, error);
        }
    }
}

/// A worker ends early if its runtime shuts down. Those who wait then start another.
impl<S: Server> Drop for Worker<S> {
    fn drop(&mut self) {
        if self.is_counted {
            self.lane.queue().workers -= 1;
        }
    }
}

impl<S: Server> Queue<S> {
    fn take_batch(&mut self) -> Batch<S> {
        let Some((_, first)) = self.jobs.pop_first() else { return Batch(Vec::new()) };
        let mut bytes = S::size(&first.call);
        let mut joins = |job: &Job<S>| {
            let together = bytes + S::size(&job.call);
            let joins = !(first.goes_alone || job.goes_alone)
                && together <= MAX_BATCH_BYTES
                && S::joins(&first.call, &job.call);
            bytes = if joins { together } else { bytes };
            joins
        };
        let others = self.jobs.iter().take(MAX_BATCH_CALLS - 1).filter(|(_, job)| joins(job));
        let others: Vec<Place> = others.map(|(place, _)| *place).collect();
        let others = others.iter().filter_map(|place| self.jobs.remove(place));
        Batch([first].into_iter().chain(others).collect())
    }
}

/// Calls that have left the queue, and so may take effect. One id may be among them twice.
pub(crate) struct Batch<S: Server>(Vec<Job<S>>);

impl<S: Server> Batch<S> {
    pub(crate) fn calls(&self) -> Vec<&S::Call> {
        self.0.iter().map(|job| &job.call).collect()
    }

    /// Whether any caller still waits.
    #[cfg(feature = "postgres-core")]
    pub(crate) fn is_awaited(&self) -> bool {
        self.0.iter().any(|job| !job.caller.is_closed())
    }

    /// Gives each call its answer, in order.
    pub(crate) fn answer(self, answers: impl IntoIterator<Item = Result<S::Answer, StoreError>>) {
        for (job, answer) in self.0.into_iter().zip(answers) {
            let _ = job.caller.send(Reply::Done(answer));
        }
    }

    /// Fails every call with one cause.
    pub(crate) fn fail(self, kind: fn(BoxError) -> StoreError, cause: BoxError) {
        if self.0.len() == 1 {
            return self.answer([Err(kind(cause))]);
        }
        let cause = Arc::<dyn std::error::Error + Send + Sync>::from(cause);
        self.answer(std::iter::repeat_with(|| Err(kind(cause.clone().into()))));
    }

    /// For a batch that the database refused whole. One call may be to blame, so each goes again
    /// by itself.
    pub(crate) fn refuse(self, error: StoreError) {
        if self.0.len() == 1 {
            return self.answer([Err(error)]);
        }
        self.send_back(true);
    }

    /// Has calls that changed nothing queue again, with or without company.
    pub(crate) fn send_back(self, alone: bool) {
        for job in self.0 {
            let _ = job.caller.send(Reply::Again { alone });
        }
    }
}
