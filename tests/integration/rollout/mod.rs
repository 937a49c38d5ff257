//! Turning the layer on in a live API.

mod dry_runs;
mod enforced_keys;
mod importing;
mod observing;
