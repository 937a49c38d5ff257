//! Lets steps wait until their changes to the record are in the store.
//!
//! Steps only change the owner's copy and ask for a save. The lease's keeper makes the write, once
//! the handler has nothing more to do. So one step's value and the next one's intent share a write,
//! steps that run side by side share theirs, and a step that is dropped cancels none.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Saves {
    /// How many saves have been asked for, and how many of those an acknowledged write covers.
    asked: AtomicU32,
    made: AtomicU32,
    on_asked: Notify,
    on_made: Notify,
    /// Whether the keeper has gone, so that no more saves are made.
    is_closed: AtomicBool,
    on_closed: Notify,
}

/// Stands for all that had been asked for at one moment.
#[derive(Clone, Copy)]
pub(super) struct Ticket(u32);

impl Saves {
    pub(super) fn ask(&self) {
        self.asked.fetch_add(1, SeqCst);
        self.wake_keeper();
    }

    pub(super) fn wake_keeper(&self) {
        self.on_asked.notify_waiters();
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.on_closed.notify_waiters();
    }

    pub(super) async fn until_closed(&self) {
        until(&self.on_closed, || self.is_closed.load(SeqCst)).await;
    }

    /// A write takes this before it looks at the record.
    pub(super) fn ticket(&self) -> Ticket {
        Ticket(self.asked.load(SeqCst))
    }

    pub(super) fn made(&self, ticket: Ticket) {
        self.made.fetch_max(ticket.0, SeqCst);
        self.on_made.notify_waiters();
    }

    pub(super) fn is_due(&self) -> bool {
        self.made.load(SeqCst) < self.asked.load(SeqCst)
    }

    pub(super) async fn until_due(&self) {
        until(&self.on_asked, || self.is_due()).await;
    }

    /// Waits for all that has been asked for so far.
    pub(super) async fn until_made(&self) {
        let ticket = self.ticket();
        until(&self.on_made, || self.made.load(SeqCst) >= ticket.0).await;
    }
}

async fn until(notify: &Notify, holds: impl Fn() -> bool) {
    loop {
        let notified = notify.notified();
        if holds() {
            return;
        }
        notified.await;
    }
}
