//! Tests for your own handlers, jobs and reconcilers.
//!
//! | To | See |
//! |---|---|
//! | Show that an operation finishes, with each effect once, wherever it crashes | [`crash_at_every_point`] |
//! | Call a function that takes an [`Attempt`](crate::Attempt) or [`Steps`](crate::Steps) | [`with_attempt`] |
//! | Give a reconciler a [`Record`](crate::Record) | [`unknown_record`] |
//! | Take the store down, or let a lease lapse | [`TestStore`] |

mod clock;
mod crashes;
mod fixtures;
mod points;
mod store;

pub use self::{
    crashes::{Run, crash_at_every_point},
    fixtures::{unknown_record, with_attempt},
    store::TestStore,
};
