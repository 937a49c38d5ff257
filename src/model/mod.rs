//! Every rule about what may run, and the stored form of a record. Nothing here does I/O, reads a clock or
//! knows HTTP.
//!
//! | The question | The place |
//! |---|---|
//! | What does a record hold, and how can that change? | `data`, `journal`, `request`, `trace` |
//! | What is kept outside it? | `parts` |
//! | What does a reading of it say? | `record` |
//! | May this step run? | `plan` |
//! | What does the end of an attempt mean? | `end`, from the facts in `ending` |
//! | Which signal ends a wait, and does an operation turn back? | `signal`, `undo` |
//! | What does someone's word on a doubt change? | `resolution` |
//! | When is a record due, and for what? | `schedule` |
//! | What is stored, and what is a caller told? | `codec`, `rejections` |

pub(crate) mod codec;
pub(crate) mod data;
pub(crate) mod end;
pub(crate) mod ending;
pub(crate) mod journal;
pub(crate) mod parts;
pub(crate) mod plan;
pub(crate) mod record;
pub(crate) mod rejections;
pub(crate) mod request;
pub(crate) mod resolution;
pub(crate) mod schedule;
pub(crate) mod signal;
pub(crate) mod trace;
pub(crate) mod undo;
