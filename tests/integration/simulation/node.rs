//! Nodes, and the scheduler that keeps them in step.
//!
//! Each node is a tokio runtime with a paused clock of its own. So a crash drops the runtime, a pause
//! moves its clock while none of its tasks run, and clocks can drift apart.
//!
//! A node runs ahead freely until it needs to see the world. It may look only once no other node is
//! behind it, because one that is could still change what it would see.

use std::{
    future::poll_fn,
    mem,
    sync::{Arc, Mutex, MutexGuard},
    task::{Poll, Waker},
};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, sleep},
};

use super::{
    application,
    history::{Event, History},
    plan::{Breach, CALM, END, Family, MS, OutageKind, Plan, Time, ms, pick},
    transaction::Sessions,
    world::World,
};

/// Runs one seed, and gives its history in the order of time.
pub(super) fn run(family: Family, seed: u64, breach: Option<Breach>) -> (Plan, History) {
    // The engine's jitter comes from this thread's generator.
    fastrand::seed(seed);
    let mut rng = Rng::with_seed(seed);
    let (plan, clock) = (Plan::draw(&mut rng, family, seed, breach), paused_runtime());
    let world = Arc::new(Mutex::new(World::new(plan, rng, clock.handle().clone())));
    let mut processes: Vec<_> = (0..plan.nodes).map(|n| Process::start(&world, n, 0)).collect();
    loop {
        processes.sort_by_key(|process| process.now);
        let horizon = processes[1].now;
        let process = &mut processes[0];
        if process.now >= END {
            break;
        }
        match process.run_until(horizon) {
            None => {}
            Some(Halt::Pause(length)) => process.pause(length),
            Some(Halt::Crash { downtime }) => {
                process.crash();
                *process = Process::start(&world, process.node.index, process.now + downtime * MS);
            }
            Some(Halt::Done) => break,
        }
    }
    let mut history = mem::take(&mut world.lock().unwrap().history);
    history.sort_by_key(|&(time, _)| time);
    (plan, history)
}

fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// One life of a node, as the scheduler holds it.
struct Process {
    runtime: Runtime,
    node: Arc<Node>,
    /// How far it has run.
    now: Time,
}

impl Process {
    fn start(world: &Arc<Mutex<World>>, index: usize, born: Time) -> Self {
        let runtime = paused_runtime();
        let _context = runtime.enter();
        let (plan, tick) = {
            let mut world = world.lock().unwrap();
            let tick = match world.plan.breach {
                Some(Breach::ClockRunsSlow) if index == 0 => 4 * MS,
                _ => pick(&mut world.rng, [MS, MS, MS * 9 / 10, MS * 11 / 10]),
            };
            (world.plan, tick)
        };
        let (world, origin, turn) = (world.clone(), Instant::now(), Mutex::default());
        let sessions = Sessions::default();
        let node = Arc::new(Node { index, plan, sessions, world, born, origin, tick, turn });
        runtime.spawn(application::serve(node.clone()));
        // A node with nothing left to do still has to hand over.
        let idle = node.clone();
        runtime.spawn(async move {
            idle.sleep_until(END).await;
            idle.halt(Halt::Done);
        });
        Self { runtime, node, now: born }
    }

    /// Runs until the node halts, or needs to see the world at a time past `horizon`.
    fn run_until(&mut self, horizon: Time) -> Option<Halt> {
        let mut resumed = {
            let mut turn = self.node.turn();
            turn.horizon = horizon;
            mem::take(&mut turn.waiting)
        };
        self.now = self.runtime.block_on(poll_fn(|cx| {
            resumed.drain(..).for_each(Waker::wake);
            let mut turn = self.node.turn();
            if turn.halt.is_none() && turn.waiting.is_empty() {
                turn.scheduler = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(self.node.now())
        }));
        self.node.turn().halt.take().filter(|_| self.now < END)
    }

    /// A runtime drops its tasks in no fixed order, so they must have nothing left to say.
    fn crash(&self) {
        let _context = self.runtime.enter();
        self.node.sessions.close_all(&self.node);
        self.node.log(Event::Crashed(self.node.index));
        self.node.turn().is_dead = true;
    }

    fn pause(&mut self, length: u64) {
        let _context = self.runtime.enter();
        // The clock moves on the first poll.
        tokio::time::advance(ms(length)).now_or_never();
        self.now = self.node.now();
    }
}

/// One life of a node, as its own tasks see it.
pub(super) struct Node {
    pub(super) index: usize,
    pub(super) plan: Plan,
    pub(super) sessions: Sessions,
    world: Arc<Mutex<World>>,
    born: Time,
    origin: Instant,
    /// How long one millisecond of this node's clock really is.
    tick: Time,
    turn: Mutex<Turn>,
}

#[derive(Default)]
struct Turn {
    /// No other node is behind this.
    horizon: Time,
    /// The tasks that need to see the world at a later time.
    waiting: Vec<Waker>,
    halt: Option<Halt>,
    is_dead: bool,
    scheduler: Option<Waker>,
}

pub(super) enum Halt {
    Pause(u64),
    Crash { downtime: u64 },
    Done,
}

impl Node {
    pub(super) fn now(&self) -> Time {
        self.after(0)
    }

    /// When a sleep of this length would end.
    pub(super) fn after(&self, milliseconds: u64) -> Time {
        self.born + (self.origin.elapsed().as_millis() as u64 + milliseconds) * self.tick
    }

    pub(super) async fn sleep_until(&self, time: Time) {
        pass(time.saturating_sub(self.now()).div_ceil(self.tick)).await;
    }

    /// The world, to draw numbers from and to send to. To look at it, [`observe`](Self::observe).
    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// Looks at the world as it is at this node's present.
    pub(super) async fn observe<T>(&self, look: impl FnOnce(&mut World) -> T) -> T {
        let now = poll_fn(|cx| {
            let (now, mut turn) = (self.now(), self.turn());
            if now <= turn.horizon && turn.halt.is_none() {
                return Poll::Ready(now);
            }
            turn.waiting.push(cx.waker().clone());
            turn.scheduler.take().into_iter().for_each(Waker::wake);
            Poll::Pending
        })
        .await;
        let mut world = self.world();
        world.catch_up(now);
        look(&mut world)
    }

    pub(super) fn log(&self, event: Event) {
        if !self.turn().is_dead {
            self.world().history.push((self.now(), event));
        }
    }

    pub(super) fn saw(&self, label: &'static str) {
        self.log(Event::Saw(self.index, label));
    }

    pub(super) fn pick<T: Copy, const N: usize>(&self, choices: [T; N]) -> T {
        pick(&mut self.world().rng, choices)
    }

    /// A number below one of `bounds`.
    pub(super) fn below<const N: usize>(&self, bounds: [u64; N]) -> u64 {
        let bound = self.pick(bounds);
        self.world().rng.u64(..bound)
    }

    /// Whether a fault of this likelihood strikes now.
    pub(super) fn strikes(&self, percent: u32) -> bool {
        self.world().rng.u32(..100) < percent && self.now() < CALM
    }

    /// The outage that is going on, and how many milliseconds of it are left.
    pub(super) fn outage(&self) -> Option<(OutageKind, u64)> {
        let (outage, now) = (self.plan.outage?, self.now());
        let is_on = (outage.from..outage.until).contains(&now);
        is_on.then(|| (outage.kind, (outage.until - now).div_ceil(self.tick)))
    }

    /// Logs an event about the claim that the current task owns, if it owns one.
    pub(super) fn log_as_owner(&self, event: fn(usize) -> Event) {
        let owner = self.world().owner(tokio::task::id());
        owner.into_iter().for_each(|owner| self.log(event(owner)));
    }

    /// Perhaps crashes or pauses this node, as soon as its tasks wait.
    pub(super) fn risk_mishap(&self) {
        if !self.strikes(self.plan.mishaps) || self.turn().halt.is_some() {
            return;
        }
        let in_transaction = !self.sessions.is_empty();
        if self.pick([true, false, false]) {
            if in_transaction {
                self.saw("node: crashed in a transaction");
            }
            self.halt(Halt::Crash { downtime: self.below([5, 100]) });
        } else {
            self.saw("node: paused");
            if in_transaction {
                self.saw("node: paused in a transaction");
            }
            self.halt(Halt::Pause(self.below([100, 300, 300, 700])));
        }
    }

    pub(super) fn halt(&self, halt: Halt) {
        let mut turn = self.turn();
        turn.halt = Some(halt);
        turn.scheduler.take().into_iter().for_each(Waker::wake);
    }

    fn turn(&self) -> MutexGuard<'_, Turn> {
        self.turn.lock().unwrap()
    }
}

/// Lets time pass on the current node. No time at all does not even yield.
pub(super) async fn pass(milliseconds: u64) {
    if milliseconds > 0 {
        sleep(ms(milliseconds)).await;
    }
}
