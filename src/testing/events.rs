//! What reaches an operation from outside, and when: its signals and its cancels.

use std::{
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures_util::future::BoxFuture;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Unless a run moves it, it comes when the operation waits.
    Signal,
    /// Unless a run moves it, it does not come.
    Cancel,
}

/// The one event of a run that comes at another time than usual.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moved {
    /// Its place among the events, in the order in which the test gave them.
    pub(super) event: usize,
    pub(super) timing: Timing,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Timing {
    Never,
    At(usize),
    /// At this point, and again at the next.
    TwiceFrom(usize),
}

pub(super) type Deliver = Box<dyn Fn() -> BoxFuture<'static, ()> + Send>;

struct Event {
    kind: Kind,
    deliver: Deliver,
    deliveries: usize,
}

#[derive(Default)]
pub(super) struct Events {
    moved: Option<Moved>,
    all: Mutex<Vec<Event>>,
}

impl Events {
    pub(super) fn new(moved: Option<Moved>) -> Self {
        Self { moved, all: Mutex::default() }
    }

    pub(super) fn add(&self, kind: Kind, deliver: Deliver) {
        self.all().push(Event { kind, deliver, deliveries: 0 });
    }

    /// The moved event, if it is due once `passed` points are behind the operation.
    pub(super) fn due(&self, passed: usize) -> Option<BoxFuture<'static, ()>> {
        let (Moved { event, timing }, mut all) = (self.moved?, self.all());
        let event = all.get_mut(event)?;
        let due_at = match (timing, event.deliveries) {
            (Timing::At(point) | Timing::TwiceFrom(point), 0) => point,
            (Timing::TwiceFrom(point), 1) => point + 1,
            _ => return None,
        };
        (passed >= due_at).then(|| event.send())
    }

    /// The next signal for an operation that waits.
    pub(super) fn next_signal(&self) -> Option<BoxFuture<'static, ()>> {
        let is_moved = |place| self.moved.is_some_and(|moved| moved.event == place);
        let mut all = self.all();
        let mut usual = all.iter_mut().enumerate().filter(|(place, _)| !is_moved(*place));
        let (_, signal) = usual.find(|(_, it)| it.kind == Kind::Signal && it.deliveries == 0)?;
        Some(signal.send())
    }

    /// Drops the events, which hold the application and through its store these very events.
    pub(super) fn take_kinds(&self) -> Vec<Kind> {
        let all = std::mem::take(&mut *self.all());
        all.into_iter().map(|event| event.kind).collect()
    }

    fn all(&self) -> MutexGuard<'_, Vec<Event>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Event {
    fn send(&mut self) -> BoxFuture<'static, ()> {
        self.deliveries += 1;
        (self.deliver)()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("moved", &self.moved).finish_non_exhaustive()
    }
}
