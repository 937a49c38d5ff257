//! Turning the layer on in a live API.

mod importing;
mod observing;
