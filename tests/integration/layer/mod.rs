//! The layer's behaviour over HTTP. What involves a store runs on every store.

mod agentic_commerce;
mod bad_input;
mod composition;
mod content;
mod dialects;
mod earlier_spellings;
mod interpretations;
mod kept_requests;
mod keys;
mod leases;
mod limits;
mod matching;
mod nesting;
mod outages;
mod outcomes;
mod races;
mod real_requests;
mod replays;
mod retention;
mod shares;
mod store_faults;
mod uploads;
mod who_frees;
