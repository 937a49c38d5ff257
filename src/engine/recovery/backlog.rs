//! The ids that one loop has in hand, and whose turn it is.
//!
//! Scopes take turns at being read. What is ready then waits by route and by scope, where two rules hold:
//!
//! - **The last places are kept for those who have none**, so tries that hang cannot shut others out.
//! - **Each route has an allowance of tries**, which success doubles. A provider that is down gets a
//!   trickle, and one that comes back gets more only as it copes.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    model::{record::Record, schedule::Chore},
    store::RecordId,
    timing::Backoff,
};

/// How many records are read at once.
const READS: usize = 16;

/// Past this many routes, the rest share one.
const MAX_ROUTES: usize = 256;

/// Allowances are topped up this often, or in every interval if that is shorter.
const REFILL: Duration = Duration::from_secs(1);

/// What a record turned out to need.
pub(super) enum Finding {
    Nothing,
    /// It stays due for some other loop, so this one reads it less and less often.
    NotOurs,
    Ready(Chore, Box<Record>),
}

/// What came of a turn.
#[derive(Clone, Copy)]
pub(super) enum Tried {
    /// Someone else had the record.
    NotAtAll,
    InVain,
    /// The provider has answered.
    Well,
}

/// The right to work on one id. Whoever holds it fills in the result.
pub(super) enum Ticket {
    Read { id: RecordId, finding: Finding },
    Try { id: RecordId, route: RouteName, tried: Tried },
}

/// Stands for the provider behind a record: its reconciler, or its endpoint.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct RouteName(Chore, String);

pub(super) struct Backlog {
    concurrency: usize,
    interval: Duration,
    known: HashMap<RecordId, Known>,
    unread: Rota,
    reads: usize,
    /// In the order of their turns.
    routes: VecDeque<Route>,
    /// The tries under way.
    running: Vec<(RouteName, RecordId)>,
    refilled_at: Instant,
}

struct Known {
    /// `None` while the id is queued or worked on.
    left_until: Option<Instant>,
    /// Whether it has been woken while it was worked on.
    is_stale: bool,
    pauses: Backoff,
}

struct Route {
    name: RouteName,
    ready: Rota,
    allowance: usize,
}

/// Ids in a queue for each scope. The scopes take turns.
#[derive(Default)]
struct Rota {
    turns: VecDeque<String>,
    queues: HashMap<String, VecDeque<RecordId>>,
}

impl Backlog {
    pub(super) fn new(concurrency: usize, interval: Duration) -> Self {
        Self {
            concurrency,
            interval,
            known: HashMap::new(),
            unread: Rota::default(),
            reads: 0,
            routes: VecDeque::new(),
            running: Vec::new(),
            refilled_at: Instant::now(),
        }
    }

    /// Queues `id`, unless it is in hand or is being left to others.
    pub(super) fn add(&mut self, id: RecordId) {
        if self.admit(&id, Some(Instant::now())) {
            self.unread.queue_of(id.scope()).push_back(id);
        }
    }

    /// Queues `id` ahead of its scope's others, because its record has just changed.
    pub(super) fn add_first(&mut self, id: RecordId) {
        if self.admit(&id, None) {
            self.unread.queue_of(id.scope()).push_front(id);
        } else if let Some(known) = self.known.get_mut(&id) {
            known.is_stale = true;
        }
    }

    /// Forgets the ids that a pass which began at `time` would have queued, had they still been due.
    pub(super) fn forget_left_until(&mut self, time: Instant) {
        self.known.retain(|_, known| known.left_until.is_none_or(|until| until > time));
        self.known.shrink_to(self.known.len() * 2);
    }

    /// The next thing to start, if there is room for one.
    pub(super) fn next(&mut self) -> Option<Ticket> {
        self.next_try().or_else(|| self.next_read())
    }

    /// When a route that has spent its allowance gets more.
    pub(super) fn refills_in(&self) -> Option<Duration> {
        let is_waiting = self.routes.iter().any(|route| route.allowance == 0);
        is_waiting.then(|| self.interval.min(REFILL).saturating_sub(self.refilled_at.elapsed()))
    }

    pub(super) fn finish(&mut self, ticket: Ticket) {
        match ticket {
            Ticket::Read { id, finding } => {
                self.reads -= 1;
                match finding {
                    Finding::Nothing => self.release(id),
                    Finding::NotOurs => self.leave(id),
                    Finding::Ready(chore, record) => {
                        let route = self.route(RouteName::of(chore, &record));
                        route.ready.queue_of(id.scope()).push_back(id);
                    }
                }
            }
            Ticket::Try { id, route, tried } => {
                self.running.retain(|(_, running)| *running != id);
                self.release(id);
                let earned = match tried {
                    Tried::InVain => 0,
                    Tried::NotAtAll => 1,
                    Tried::Well => 2,
                };
                let most = self.concurrency;
                let route = self.route(route);
                route.allowance = route.allowance.saturating_add(earned).min(most);
            }
        }
    }

    /// Takes `id` in hand. One that is left to others is taken only after its pause, if `now` is given.
    fn admit(&mut self, id: &RecordId, now: Option<Instant>) -> bool {
        if let Some(known) = self.known.get_mut(id) {
            return known.left_until.take_if(|until| now.is_none_or(|now| *until <= now)).is_some();
        }
        let pauses = Backoff::new(self.interval, self.interval * 64);
        self.known.insert(id.clone(), Known { left_until: None, is_stale: false, pauses });
        true
    }

    fn release(&mut self, id: RecordId) {
        if self.known.remove(&id).is_some_and(|known| known.is_stale) {
            self.add_first(id);
        }
    }

    fn leave(&mut self, id: RecordId) {
        match self.known.get_mut(&id) {
            Some(known) if !known.is_stale => {
                known.left_until = Some(Instant::now() + known.pauses.next());
            }
            _ => self.release(id),
        }
    }

    fn next_read(&mut self) -> Option<Ticket> {
        if self.reads == READS {
            return None;
        }
        let id = self.unread.pop(|_| true)?;
        self.reads += 1;
        Some(Ticket::Read { id, finding: Finding::Nothing })
    }

    fn next_try(&mut self) -> Option<Ticket> {
        self.refill();
        let (places, running) = (self.concurrency, &self.running);
        let free = places - running.len();
        // The last quarter of the places needs an idle route or an idle scope, and the last eighth both.
        let idleness_needed = usize::from(free <= places / 4) + usize::from(free <= places / 8);
        let (position, id) = self.routes.iter_mut().enumerate().find_map(|(position, route)| {
            let is_idle = !running.iter().any(|(name, _)| *name == route.name);
            let scope_has_room = |scope: &str| {
                let own = || running.iter().filter(|(_, id)| id.scope() == scope);
                let on_route = own().filter(|(name, _)| *name == route.name).count();
                usize::from(is_idle) + usize::from(own().next().is_none()) >= idleness_needed
                    && on_route < route.name.most_for_one_scope(places)
            };
            if free == 0 || route.allowance == 0 || (idleness_needed == 2 && !is_idle) {
                return None;
            }
            Some((position, route.ready.pop(scope_has_room)?))
        })?;
        let mut route = self.routes.remove(position)?;
        route.allowance -= 1;
        let name = route.name.clone();
        self.routes.push_back(route);
        self.running.push((name.clone(), id.clone()));
        Some(Ticket::Try { id, route: name, tried: Tried::InVain })
    }

    fn refill(&mut self) {
        if self.refilled_at.elapsed() >= self.interval.min(REFILL) {
            self.refilled_at = Instant::now();
            let least = self.least_allowance();
            self.routes.retain(|route| !route.ready.turns.is_empty());
            self.routes.iter_mut().for_each(|route| route.allowance = route.allowance.max(least));
        }
    }

    fn least_allowance(&self) -> usize {
        self.concurrency.div_ceil(4)
    }

    fn route(&mut self, mut name: RouteName) -> &mut Route {
        let position = |name: &RouteName| self.routes.iter().position(|route| route.name == *name);
        if self.routes.len() >= MAX_ROUTES && position(&name).is_none() {
            name.1.clear();
        }
        let position = position(&name).unwrap_or_else(|| {
            let allowance = self.least_allowance();
            self.routes.push_back(Route { name, ready: Rota::default(), allowance });
            self.routes.len() - 1
        });
        &mut self.routes[position]
    }
}

impl RouteName {
    fn of(chore: Chore, record: &Record) -> Self {
        // A segment with a digit is taken for an id, as in `/orders/17/pay`.
        let segments = record.path().split('/');
        let fixed = segments.filter(|segment| !segment.contains(|c: char| c.is_ascii_digit()));
        let name = match (chore, record.reconciler()) {
            (Chore::Reconcile, Some(name)) => name.to_owned(),
            _ => fixed.collect::<Vec<_>>().join("/"),
        };
        Self(chore, name)
    }

    /// Providers allow one account far fewer searches than payments.
    fn most_for_one_scope(&self, places: usize) -> usize {
        match self.0 {
            Chore::Reconcile => places.div_ceil(8),
            Chore::Resume => places,
        }
    }
}

impl Rota {
    fn queue_of(&mut self, scope: &str) -> &mut VecDeque<RecordId> {
        match self.queues.entry(scope.to_owned()) {
            Entry::Occupied(queue) => queue.into_mut(),
            Entry::Vacant(vacant) => {
                self.turns.push_back(vacant.key().clone());
                vacant.insert(VecDeque::new())
            }
        }
    }

    /// The first id of the first scope that has room, which then goes last.
    fn pop(&mut self, has_room: impl Fn(&str) -> bool) -> Option<RecordId> {
        let scope = self.turns.remove(self.turns.iter().position(|scope| has_room(scope))?)?;
        let queue = self.queues.get_mut(&scope)?;
        let id = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&scope);
        } else {
            self.turns.push_back(scope);
        }
        id
    }
}
