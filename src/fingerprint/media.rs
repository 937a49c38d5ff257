//! What a `Content-Type` says about a body.

use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use mime::{Mime, Name};

use super::hasher::Hasher;

/// The kinds of body that are treated differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Media {
    Json,
    Form,
    Multipart,
    Grpc { protobuf: bool },
    GrpcWeb,
    EventStream,
    Other,
}

impl Media {
    /// Goes by the type and subtype alone, so no parameter, however odd, changes the answer.
    pub(super) fn of(content_type: &[u8]) -> Self {
        if content_type == b"application/json" {
            return Self::Json;
        }
        let (essence, _) = split(content_type);
        let is = |name: &str| essence.eq_ignore_ascii_case(name.as_bytes());
        let part_is = |part: Option<&[u8]>, text: &str| {
            part.is_some_and(|part| part.eq_ignore_ascii_case(text.as_bytes()))
        };
        let starts = |prefix: &str| part_is(essence.get(..prefix.len()), prefix);
        let ends = |suffix: &str| part_is(essence.rchunks(suffix.len()).next(), suffix);

        if is("application/grpc") || is("application/grpc+proto") {
            Self::Grpc { protobuf: true }
        } else if starts("application/grpc+") {
            Self::Grpc { protobuf: false }
        } else if starts("application/grpc-web") {
            Self::GrpcWeb
        } else if is("application/json") || ends("+json") {
            Self::Json
        } else if is("application/x-www-form-urlencoded") {
            Self::Form
        } else if starts("multipart/") {
            Self::Multipart
        } else if is("text/event-stream") {
            Self::EventStream
        } else {
            Self::Other
        }
    }

    fn in_headers(headers: &HeaderMap) -> Self {
        Self::of(content_type(headers))
    }
}

/// The value of the header, or nothing.
pub(crate) fn content_type(headers: &HeaderMap) -> &[u8] {
    headers.get(CONTENT_TYPE).map_or(&[], HeaderValue::as_bytes)
}

/// Whether the content type is `application/grpc` or `application/grpc+…`.
pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    matches!(Media::in_headers(headers), Media::Grpc { .. })
}

/// Whether the content type starts with `application/grpc-web`.
pub(crate) fn is_grpc_web(headers: &HeaderMap) -> bool {
    Media::in_headers(headers) == Media::GrpcWeb
}

/// Whether the content type is `application/connect+…`, that of a streaming Connect call.
pub(crate) fn is_connect_stream(headers: &HeaderMap) -> bool {
    // This is no kind of `Media`, because `application/connect+json` is fingerprinted as JSON.
    const PREFIX: &[u8] = b"application/connect+";
    let start = content_type(headers).trim_ascii_start().get(..PREFIX.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

/// Whether the content type is that of gRPC or of gRPC-Web.
pub(crate) fn is_any_grpc(headers: &HeaderMap) -> bool {
    matches!(Media::in_headers(headers), Media::Grpc { .. } | Media::GrpcWeb)
}

/// Whether the content type is `text/event-stream`.
pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    Media::in_headers(headers) == Media::EventStream
}

/// Whether `body` means what it would in UTF-8: it is ASCII, or no other charset is declared.
pub(super) fn reads_as_utf8(content_type: &[u8], body: &[u8]) -> bool {
    let (_, parameters) = split(content_type);
    parameters.is_empty()
        || parameters.eq_ignore_ascii_case(b"charset=utf-8")
        || body.is_ascii()
        || parameter(parameters, mime::CHARSET).is_none_or(|charset| is_utf8(&charset))
}

fn is_utf8(charset: &str) -> bool {
    charset.eq_ignore_ascii_case("utf-8") || charset.eq_ignore_ascii_case("utf8")
}

pub(super) fn is_form_data(content_type: &[u8]) -> bool {
    split(content_type).0.eq_ignore_ascii_case(b"multipart/form-data")
}

pub(super) fn boundary(content_type: &[u8]) -> Option<String> {
    parameter(split(content_type).1, mime::BOUNDARY)
}

/// The types that a fingerprint tells from each other, and from all the rest.
const TOLD_BY_FINGERPRINT: [&[u8]; 3] =
    [b"application/json", b"application/x-www-form-urlencoded", b"application/grpc"];

/// A shortcut to [`MediaType::is_told_by_fingerprint`] for the usual spellings.
pub(super) fn is_commonest(content_type: &[u8]) -> bool {
    let (essence, parameters) = split(content_type);
    TOLD_BY_FINGERPRINT.contains(&essence)
        && (parameters.is_empty() || parameters.eq_ignore_ascii_case(b"charset=utf-8"))
}

/// A content type, less all that makes no difference to how its body is read.
pub(super) struct MediaType {
    essence: Vec<u8>,
    /// Each is `name=value`, in order of name.
    parameters: Vec<Vec<u8>>,
}

impl MediaType {
    /// `body` is `None` if a digest stands for it.
    pub(super) fn parse(content_type: &[u8], body: Option<&[u8]>) -> Self {
        let media = Media::of(content_type);
        let (essence, parameters) = split(content_type);
        let essence = match media {
            Media::Grpc { protobuf: true } => b"application/grpc".to_vec(),
            _ => essence.to_ascii_lowercase(),
        };
        let Some(mime) = parse_parameters(parameters) else {
            return Self { essence, parameters: vec![parameters.to_vec()] };
        };
        let is_ascii_json = media == Media::Json && body.is_some_and(<[u8]>::is_ascii);
        let mut parameters: Vec<_> = mime.params().collect();
        parameters.retain(|(name, value)| match name.as_str() {
            "boundary" => media != Media::Multipart,
            "charset" => !is_ascii_json && !is_utf8(value.as_str()),
            _ => true,
        });
        parameters.sort_by_key(|(name, _)| name.as_str());
        let spell = |(name, value)| format!("{name}={value}").into_bytes();
        Self { essence, parameters: parameters.into_iter().map(spell).collect() }
    }

    pub(super) fn is_told_by_fingerprint(&self) -> bool {
        self.parameters.is_empty() && TOLD_BY_FINGERPRINT.contains(&&self.essence[..])
    }

    pub(super) fn write(&self, hasher: &mut Hasher) {
        hasher.framed(&self.essence);
        hasher.list(&self.parameters);
    }
}

fn split(content_type: &[u8]) -> (&[u8], &[u8]) {
    let mut halves = content_type.splitn(2, |&byte| byte == b';').map(<[u8]>::trim_ascii);
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
}

fn parameter(parameters: &[u8], name: Name<'_>) -> Option<String> {
    parse_parameters(parameters)?.get_param(name).map(|value| value.as_str().to_owned())
}

/// `mime` gets the parameters alone, as it refuses the space that HTTP allows before the first `;`.
fn parse_parameters(parameters: &[u8]) -> Option<Mime> {
    format!("a/b;{}", str::from_utf8(parameters).ok()?).parse().ok()
}
