//! Turning the layer on in a live API.

mod dry_runs;
mod importing;
mod observing;
