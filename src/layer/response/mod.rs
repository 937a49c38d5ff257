//! The three answers to a keyed request: its handler's, which is captured, a replay and a rejection.

mod body;
mod capture;
mod classify;
mod ready;
mod render;
mod replay;
pub(crate) mod stored;
mod stream;

pub use self::{body::ResponseBody, render::Dialect, stream::Streamed};
pub(crate) use self::{
    capture::Handler,
    classify::{Classifier, Speaker, SpokeFor, Statement},
    render::{Renderer, json_response, rewritten},
    replay::{Retry, given_ahead, interim},
};
