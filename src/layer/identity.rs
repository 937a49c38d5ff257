//! Which record a request's key names.

use http::request::Parts;

use super::config::Config;
use crate::{rejection::Rejection, store::RecordId};

impl Config {
    pub(super) fn record_id(&self, head: &Parts, key: &str) -> Result<RecordId, Rejection> {
        Ok(self.engine.id(&self.scope.of(head)?, key)?)
    }
}
