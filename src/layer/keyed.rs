//! One keyed request, from its head to its response.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, request::Parts};
use http_body::Body;
use tower_service::Service;
use tracing::Instrument;

use super::{
    BodyDigest, RequestBody, ResponseBody, ResponseFuture, body::BoxError, config::Config,
    handler::Handler, intake::Intake, key_source::Key, nesting::is_held_by_a_transaction,
    protocol::Call, stream::LAST_EVENT_ID, upload::Loan,
};
use crate::{
    engine::{self, Admitted, Attempt, Operation, Origin, Resumption, hashing},
    headers::IDEMPOTENCY_KEY,
    rejection::Rejection,
    store::RecordId,
};

pub(super) async fn serve<Inner, ReqBody, ResBody>(
    config: Arc<Config>,
    mut handler: Box<Handler<Inner, ReqBody>>,
    intake: Intake,
) -> Result<Response<ResponseBody<ResBody>>, Inner::Error>
where
    Inner: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    Inner::Future: Send,
    Inner::Error: Send + 'static,
    ReqBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (call, mut echo) = (intake.call, None);
    let outer = handler.head.extensions.get().map(Attempt::attempt_id);
    let id = match prepare(&config, intake, &handler.head, &mut handler.body, &mut echo).await {
        Ok(Some(id)) => id,
        Ok(None) => {
            let response = handler.inner.call(Request::from_parts(handler.head, handler.body));
            return Box::pin(ResponseFuture::passing(response, outer)).await;
        }
        Err(rejection) => {
            Box::pin(config.make_way_for_refusal(&handler.head, &mut handler.body, call)).await;
            let response = config.reject(rejection, call, outer, Some(&handler.head.headers));
            return Ok(with_echo(response.map(ResponseBody::buffered), echo, call));
        }
    };

    let upload = handler.body.loan().and_then(Loan::upload);
    let last_event = handler.head.headers.get(LAST_EVENT_ID).cloned();
    let span = engine::span(&id);
    let admitted = async {
        let reading = config.engine.first_reading(&id).await?;
        let (mut handler, reading, request) =
            if hashing::is_large(call.weight(&handler.head.headers, handler.body.bytes())) {
                let hash = move || {
                    let request = handler.request(&reading);
                    (handler, reading, request)
                };
                Box::pin(hashing::off_the_workers(hash)).await?
            } else {
                let request = handler.request(&reading);
                (handler, reading, request)
            };
        let (mut request, fingerprinter) = (request?, &config.fingerprinter);
        config.identify(&mut request, &id, &handler.head)?;
        let origin = Origin {
            outer: handler.head.extensions.get().cloned(),
            layer: Some(config.clone()),
            is_dry_run: false,
        };
        let resumes = handler.head.extensions.remove().map(|it: Resumption| it.version);
        let kept_request = handler.keep(&id);
        let is_held_outside = outer.is_some() && is_held_by_a_transaction(&id, &handler.head);
        let operation = Operation {
            id,
            request,
            reading,
            fingerprinter,
            span: &span,
            origin,
            kept_request,
            resumes,
        };
        let admitted = if is_held_outside {
            Box::pin(config.admit_inside_a_transaction(operation, handler)).await?
        } else {
            config.engine.admit(operation, handler).await?
        };
        Ok(match admitted {
            Admitted::Ran(result) => result,
            Admitted::Replay(record, reply) => {
                // So far only the client says that this is the same content.
                if let Some(upload) = &upload {
                    Box::pin(upload.verify()).await?;
                }
                let replay = config.replay(&record, &reply, call, last_event.as_ref())?;
                Ok(replay.map(ResponseBody::buffered))
            }
        })
    };
    let response = pin!(admitted).instrument(span.clone()).await.unwrap_or_else(|rejection| {
        let response = span.in_scope(|| config.reject(rejection, call, outer, None));
        Ok(response.map(ResponseBody::buffered))
    });
    if let Some(upload) = upload {
        let is_success = response.as_ref().is_ok_and(|it| it.status().is_success());
        Box::pin(upload.make_way_for_answer(is_success)).await;
    }
    Ok(with_echo(response?, echo, call))
}

/// Reads a request and checks all that can be wrong with it, before anything is claimed. Gives no id
/// for one that turns out to pass through, and sets `echo` once the key is known to be valid.
pub(super) async fn prepare<B>(
    config: &Arc<Config>,
    intake: Intake,
    head: &Parts,
    body: &mut RequestBody<B>,
    echo: &mut Option<HeaderValue>,
) -> Result<Option<RecordId>, Rejection>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let Intake { call, key_in_head, looks_in_body } = intake;
    let mut key = key_in_head?;
    let mut name = |key: &Key| -> Result<RecordId, Rejection> {
        let id = config.record_id(head, &key.text()?)?;
        *echo = Some(key.0.clone());
        Ok(id)
    };
    let mut id = key.as_ref().map(&mut name).transpose()?;
    // An HTTP request whose body may hold no key is refused only once one is found there.
    let is_checked_later = looks_in_body && id.is_none() && matches!(call, Call::Http);
    if !is_checked_later {
        call.check_head(&head.headers)?;
    }

    // Before the body is read, since the outer layer's limits are the ones that apply to it.
    if !looks_in_body
        && let (Some(id), Some(key)) = (&mut id, &key)
        && is_in_question(head, key)
        && !Box::pin(is_this_layers(config, head, key, id)).await?
    {
        return Ok(None);
    }

    let is_fingerprinted = id.is_some() && head.extensions.get::<BodyDigest>().is_none();
    if is_fingerprinted || looks_in_body {
        config.take_body(head, body, call, !looks_in_body).await?;
    }
    if is_fingerprinted {
        call.check_body(body.bytes())?;
    }
    if looks_in_body {
        config.key_source.find_in_body(
            (head, body.bytes()),
            call.protocol(),
            &config.fingerprinter,
            &mut key,
        )?;
        id = key.as_ref().map(name).transpose()?;
        if is_checked_later && id.is_some() {
            call.check_head(&head.headers)?;
        }
        if let (Some(id), Some(key)) = (&mut id, &key)
            && is_in_question(head, key)
            && !Box::pin(is_this_layers(config, head, key, id)).await?
        {
            return Ok(None);
        }
    }
    if head.extensions.get().is_some_and(|it: &Resumption| id.as_ref() != Some(&it.id)) {
        return Err(engine::misconfigured(
            "the finisher's request does not have the namespace, scope and key that it was recorded with; \
             keep the headers and the caller that they come from",
        ));
    }
    if id.is_none() && config.requires_key_of(head) {
        return Err(config.key_missing());
    }
    Ok(id)
}

/// Whether the request may belong to another record or another layer, which is rare.
fn is_in_question(head: &Parts, key: &Key) -> bool {
    key.may_be_respelled() || head.extensions.get::<Attempt>().is_some()
}

/// Settles which record `key` names, and says whether this layer is the one to claim it.
async fn is_this_layers(
    config: &Arc<Config>,
    head: &Parts,
    key: &Key,
    id: &mut RecordId,
) -> Result<bool, Rejection> {
    if let Some(earlier) = earlier_record(config, head, key).await? {
        *id = earlier;
    }
    match head.extensions.get() {
        Some(outer) => Ok(!config.is_claimed_outside(id, head, outer).await?),
        None => Ok(true),
    }
}

/// The record that `key` has under one of its earlier spellings, if any.
async fn earlier_record(
    config: &Config,
    head: &Parts,
    key: &Key,
) -> Result<Option<RecordId>, Rejection> {
    let ids = key.earlier_spellings().map(|it| Ok((it, config.record_id(head, it)?)));
    for (spelling, id) in ids.collect::<Result<Vec<_>, Rejection>>()? {
        // During a deploy, an older replica would look for this request's record here, and find none.
        let is_taken = if key.joined() == Some(spelling) && !config.observes(head) {
            !config.engine.raise_barrier(&id).await?
        } else {
            config.engine.has_record(&id).await?
        };
        if is_taken {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

fn with_echo<B>(mut response: Response<B>, key: Option<HeaderValue>, call: Call) -> Response<B> {
    if let Some(key) = key.filter(|key| call.can_echo(key)) {
        // A header map that is full goes without.
        let _ = response.headers_mut().try_insert(IDEMPOTENCY_KEY, key);
    }
    response
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use tower::util::BoxCloneService;

    use super::*;

    type Inner = BoxCloneService<Request<RequestBody<String>>, Response<String>, Infallible>;

    /// Each keyed request allocates this future and moves it into place, which is why rare paths are boxed.
    #[test]
    fn the_future_of_a_keyed_request_stays_small() {
        fn size<F>(_: impl FnOnce(Arc<Config>, Box<Handler<Inner, String>>, Intake) -> F) -> usize {
            size_of::<F>()
        }
        let size = size(serve);
        assert!(size <= 1792, "{size} bytes");
    }
}
