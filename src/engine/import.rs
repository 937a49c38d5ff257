//! Records for operations that another system has already run.

use super::{
    audit::{Actor, Event, Impact},
    context::Context,
    record::{Change, Data, Request},
    records::Reading,
    rejections,
    reply::Reply,
    timing::unix_millis,
};
use crate::{
    rejection::Rejection,
    store::{RecordId, Version, Written},
};

/// Stores `reply` as the result of `request`, unless its key has a record. Gives whether it did.
pub(super) async fn import(
    context: &Context,
    id: &RecordId,
    request: Request,
    reply: Reply,
) -> Result<bool, Rejection> {
    if reply.protocol != request.protocol {
        let (needed, given) = (request.protocol, reply.protocol);
        return Err(rejections::misconfigured(format_args!(
            "the imported request needs {needed}, and its reply is {given}"
        )));
    }
    let mut data = Data::unused(request, unix_millis());
    data.apply(Change::Commit(reply.encoded));
    (data.attempts, data.resource_id) = (1, reply.resource_id);
    data.settled_by = Some(Actor::Import.to_string().into());

    let mut event = Event {
        actor: Actor::Import,
        reason: None,
        action: "applied",
        namespace: &context.settings.namespace,
        scope: Some(id.scope()),
        key: Some(id.key()),
        step: None,
        impact: Impact::Unchanged,
    };
    let (records, mut expected) = (&context.records, None);
    let write = records.encode(id, &data, Version::fresh());
    loop {
        let written = event.watch(records.put(id, expected, &write)).await;
        expected = match written.map_err(rejections::store_unavailable)? {
            Written::Applied => return Ok(true),
            lost => match records.reading_after(id, lost)? {
                Reading::Vacant(tombstone) => tombstone,
                Reading::Found(_) => return Ok(false),
                // That transaction may still roll back, and leave the key without a record.
                Reading::Locked | Reading::NotRead => return Err(rejections::in_flight()),
            },
        };
    }
}
