//! One keyed request, from its head to its response.

use std::{mem, pin::pin, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, request::Parts};
use http_body::Body;
use tower_service::Service;
use tracing::Instrument;

use super::{
    BodyDigest, RequestBody, ResponseBody,
    body::{BoxError, Buffered},
    config::Config,
    grpc,
    handler::Handler,
    intake::Intake,
    key_source::Key,
};
use crate::{
    engine::{self, Admitted, Arrival, Attempt, Protocol},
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
    let (protocol, mut echo) = (intake.protocol, None);
    let id = match prepare(&config, intake, &handler.head, &mut handler.body, &mut echo).await {
        Ok(Some(id)) => id,
        Ok(None) => {
            let response = handler.inner.call(Request::from_parts(handler.head, handler.body));
            return Ok(Box::pin(response).await?.map(ResponseBody::unread));
        }
        Err(rejection) => {
            let response = config.renderer.render(rejection, protocol, Some(&handler.head.headers));
            return Ok(with_echo(response.map(ResponseBody::buffered), echo, protocol));
        }
    };

    let span = engine::span(&id);
    let admitted = async {
        let head = &handler.head;
        let content = config.content(head, handler.body.bytes())?;
        let arrival = Arrival { id, protocol, fingerprinter: &config.fingerprinter, span: &span };
        let mut operation = config.engine.identify(arrival, content).await?;

        let accepts_gzip =
            protocol == Protocol::Grpc && grpc::accept_gzip_at_most(&mut handler.head.headers);
        Ok(match config.engine.admit(&mut operation, handler).await? {
            Admitted::Ran(result) => result,
            Admitted::Replay(record, reply) => {
                Ok(config.replay(&record, &reply, accepts_gzip)?.map(ResponseBody::buffered))
            }
        })
    };
    let response = pin!(admitted).instrument(span.clone()).await.unwrap_or_else(|rejection| {
        let response = span.in_scope(|| config.renderer.render(rejection, protocol, None));
        Ok(response.map(ResponseBody::buffered))
    })?;
    Ok(with_echo(response, echo, protocol))
}

/// Reads a request and checks all that can be wrong with it, before anything is claimed. Gives no id
/// for one that turns out to pass through, and sets `echo` once the key is known to be valid.
async fn prepare<B>(
    config: &Config,
    intake: Intake,
    head: &Parts,
    body: &mut RequestBody<B>,
    echo: &mut Option<HeaderValue>,
) -> Result<Option<RecordId>, Rejection>
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
{
    if let Some(outer) = head.extensions.get::<Attempt>()
        && Box::pin(outer.is_claimed_on(&config.engine)).await?
    {
        return Ok(None);
    }
    let Intake { protocol, streaming, key_in_head, looks_in_body } = intake;
    let mut key = key_in_head?;
    let mut name = |key: &Key| -> Result<RecordId, Rejection> {
        let id = config.record_id(head, &key.text()?)?;
        *echo = Some(key.0.clone());
        Ok(id)
    };
    let mut id = key.as_ref().map(&mut name).transpose()?;
    if protocol == Protocol::Grpc {
        grpc::check_call(&head.headers, streaming)?;
    }

    let is_fingerprinted = id.is_some() && head.extensions.get::<BodyDigest>().is_none();
    if is_fingerprinted || looks_in_body {
        let unread = mem::replace(body, RequestBody::buffered(Buffered::default()));
        *body = RequestBody::buffered(config.read_body(unread, protocol).await?);
    }
    if is_fingerprinted && protocol == Protocol::Grpc {
        grpc::check_body(body.bytes())?;
    }
    if looks_in_body {
        config.key_source.find_in_body(
            (head, body.bytes()),
            protocol,
            &config.fingerprinter,
            &mut key,
        )?;
        id = key.as_ref().map(name).transpose()?;
    }
    if id.is_none() && config.requires_key_of(head) {
        return Err(config.key_missing());
    }
    Ok(id)
}

fn with_echo<B>(
    mut response: Response<B>,
    key: Option<HeaderValue>,
    protocol: Protocol,
) -> Response<B> {
    // gRPC metadata is ASCII, and some clients fail a call over anything else.
    if let Some(key) = key.filter(|key| protocol != Protocol::Grpc || key.as_bytes().is_ascii()) {
        // A header map that is full goes without.
        let _ = response.headers_mut().try_insert(IDEMPOTENCY_KEY, key);
    }
    response
}
