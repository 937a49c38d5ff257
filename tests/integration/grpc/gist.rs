//! A gRPC answer in a few words.

use tonic::{Status, metadata::MetadataMap};
use tonic_types::StatusExt;

/// The code, and then the layer's reason or else the status's origin.
pub(crate) fn failure(status: &Status) -> String {
    let info = status.get_details_error_info();
    let reason = info.as_ref().and_then(|info| info.reason.strip_prefix("IDEMPOTENCY_"));
    format!("{:?} {}", status.code(), reason.unwrap_or(origin(status.metadata())))
}

pub(crate) fn origin(metadata: &MetadataMap) -> &'static str {
    let is_replay = metadata.get("idempotent-replayed").is_some_and(|it| it == "true");
    if is_replay { "replay" } else { "ran" }
}
