//! The answers to a request whose key is bound to another request.

use std::iter;

use serde_json::json;

use super::{
    context::Context,
    record::{Record, Request, rfc3339},
    rejections::with_resource,
};
use crate::{
    fingerprint::Fingerprinter,
    rejection::{Code, Rejection},
};

pub(super) fn key_reused(
    context: &Context,
    submitted: &Request,
    record: &Record,
    fingerprinter: &Fingerprinter,
) -> Rejection {
    let recorded = &record.data.request;
    let differs_in: Vec<_> = if recorded.endpoint == submitted.endpoint {
        let fields = recorded.differing_fields(submitted);
        iter::once("content").chain(fields.take(context.settings.max_differing_fields)).collect()
    } else {
        vec!["endpoint"]
    };
    let [covers, excludes, ignores] = fingerprinter.get_selection().published();
    #[cfg(feature = "grpc")]
    let excludes =
        [excludes, fingerprinter.get_descriptors().map(|d| d.excluded()).unwrap_or_default()]
            .concat();
    let remedy = json!({
        "to_record_this_request":
            "If this is another operation than the recorded one, send it with a new key.",
        "to_replay_the_recorded_response":
            "Send the original request again, to the same endpoint and with this key.",
    });
    let fingerprint = context.records.keys.show(record.id(), submitted.fingerprint);
    let rejection = Rejection::new(
        Code::KeyReused,
        "This request did not run, because its idempotency key was already used for a request with \
         other content or another endpoint. Send the original request to get its response, or use a \
         new key for a new operation.",
    )
    .with_detail("differs_in", differs_in)
    .with_detail("submitted_request_fingerprint", fingerprint.to_string())
    .with_detail("recorded_request_fingerprint", record.fingerprint().to_string())
    .with_detail("existing_recorded_at", rfc3339(record.recorded_at()))
    .with_detail("fingerprint_covers", covers)
    .with_detail("fingerprint_excludes", excludes)
    .with_detail("fingerprint_ignores", ignores)
    .with_detail("fingerprint_note", r#"The lists hold JSON pointers, and "" is the whole body."#)
    .with_detail("remedy", remedy);
    with_resource(rejection, record)
}

/// It says nothing of the recorded request, not even whether the rest of its content is the same.
pub(crate) fn bound_to_another_caller() -> Rejection {
    let message = "This request did not run, because its idempotency key was already used by another \
                   caller. Use a new key for a new operation.";
    Rejection::new(Code::KeyReused, message).with_detail("differs_in", ["content"].as_slice())
}

pub(super) fn fingerprint_changed(record: &Record) -> Rejection {
    let rejection = Rejection::new(
        Code::FingerprintChanged,
        "This request did not run. Its idempotency key was used before the server changed how it \
         compares requests, so it cannot tell whether this is the same one, and that one may have \
         had its effect. Send the original request byte for byte, or look its outcome up before you \
         use a new key.",
    );
    with_resource(
        rejection.with_detail("existing_recorded_at", rfc3339(record.recorded_at())),
        record,
    )
}
