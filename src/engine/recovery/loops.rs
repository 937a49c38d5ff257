//! How an engine wakes its recovery loops, and how a drain stops them.

use std::{sync::OnceLock, time::Duration};

use tokio::{
    sync::{broadcast, watch},
    time::{Instant, sleep_until},
};

use crate::store::RecordId;

/// What an engine and its clones share with the loops that run on them.
#[derive(Default)]
pub(crate) struct Loops {
    /// It is made by the first loop, so that an engine without one pays nothing.
    wakes: OnceLock<broadcast::Sender<RecordId>>,
    drains: watch::Sender<Drains>,
    /// Each request on its way from a finisher holds a receiver.
    sending: watch::Sender<()>,
}

#[derive(Default)]
struct Drains {
    waiting: usize,
    last_ended: Option<Instant>,
}

/// Which drains concern a loop, and for how long.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub(super) began: Instant,
    pub(super) rest_after_drain: Duration,
}

/// No loop starts anything while this lives.
pub(crate) struct Drain<'a>(&'a Loops);

impl Loops {
    /// Has this process's loops look at `id` now, and not at their next pass.
    pub(crate) fn wake(&self, id: &RecordId) {
        if let Some(wakes) = self.wakes.get() {
            let _ = wakes.send(id.clone());
        }
    }

    pub(crate) fn begin_drain(&self) -> Drain<'_> {
        self.drains.send_modify(|drains| drains.waiting += 1);
        Drain(self)
    }

    pub(super) fn wakes(&self) -> broadcast::Receiver<RecordId> {
        self.wakes.get_or_init(|| broadcast::Sender::new(1024)).subscribe()
    }

    /// Counts a request that a finisher is about to send, unless a drain has stopped its loop.
    pub(super) fn begin_sending(&self, life: Life) -> Option<watch::Receiver<()>> {
        let (sending, drains) = (self.sending.subscribe(), self.drains.borrow());
        (drains.waiting == 0 && drains.rests_until(life).is_none()).then_some(sending)
    }

    pub(super) async fn until_undrained(&self, life: Life) {
        let mut drains = self.drains.subscribe();
        loop {
            let ended = drains.wait_for(|drains| drains.waiting == 0).await;
            let Some(until) = ended.ok().and_then(|drains| drains.rests_until(life)) else {
                return;
            };
            sleep_until(until).await;
        }
    }
}

impl Drains {
    /// A process exits soon after its drain, and must start nothing until then. One that is still there
    /// a while later has gone on with its work, and so must its loops.
    fn rests_until(&self, life: Life) -> Option<Instant> {
        let until = self.last_ended.filter(|&ended| ended > life.began)? + life.rest_after_drain;
        (Instant::now() < until).then_some(until)
    }
}

impl Drain<'_> {
    /// Waits for the requests that finishers had already set out to send.
    pub(crate) async fn until_sent(&self) {
        self.0.sending.closed().await;
    }
}

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        self.0.drains.send_modify(|drains| {
            drains.waiting -= 1;
            drains.last_ended = Some(Instant::now());
        });
    }
}
