//! Which record a request's key names.

use http::request::Parts;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use super::{Dialect, config::Config, content::full_uri};
use crate::{
    key::{InvalidName, Part},
    rejection::Rejection,
    store::RecordId,
};

/// With these escaped, the first space ends the path, and different paths stay different.
const ESCAPED_IN_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

impl Config {
    pub(super) fn record_id(&self, head: &Parts, key: &str) -> Result<RecordId, Rejection> {
        let scope = self.scope.of(head)?;
        Ok(match self.renderer.dialect {
            Dialect::AgenticCommerce => {
                self.engine.id(&scope, &key_at(full_uri(head).path(), key)?)
            }
            _ => self.engine.id(&scope, key),
        }?)
    }
}

/// The key of a record that belongs to one path. The path does not go into the scope, because
/// budgets and erasure must still cover a whole tenant.
fn key_at(path: &str, key: &str) -> Result<String, InvalidName> {
    Part::Key.check(key)?;
    // A retry that escapes the path differently must find the record, or it would run again.
    let path: Vec<u8> = percent_decode_str(path).collect();
    let joined = format!("{} {key}", percent_encode(&path, ESCAPED_IN_PATH));
    let fits = Part::Key.check(&joined).is_ok();
    Ok(if fits { joined } else { hex::encode(Sha256::digest(joined)) })
}
