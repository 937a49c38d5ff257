//! Who is calling, and whether their request may change anything. The console shares it.

use axum::extract::Request;
use http::{
    header::{HOST, ORIGIN},
    request::Parts,
};

use super::Failure;

/// Who is calling, for the audit trail, and whether they may change anything.
///
/// The operator routes take it from the request's extensions. Only your authentication can insert it
/// there, so no caller can give another's name.
#[derive(Clone, Debug)]
pub struct Actor {
    pub(crate) name: String,
    pub(crate) may_change: bool,
}

impl Actor {
    /// The person or program with this name, who may change records.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), may_change: true }
    }

    /// One who may only look. Their changes are answered 403.
    pub fn read_only(name: impl Into<String>) -> Self {
        Self { name: name.into(), may_change: false }
    }
}

pub(super) async fn admit(request: Request) -> Result<Request, Failure> {
    let (head, body) = request.into_parts();
    if !head.method.is_safe() {
        allow_change(&head, head.extensions.get())?;
    }
    Ok(Request::from_parts(head, body))
}

pub(crate) fn allow_change(head: &Parts, actor: Option<&Actor>) -> Result<(), Failure> {
    if is_from_another_site(head) {
        return Err(Failure::forbidden("CROSS_SITE", "a page of another site sent this request"));
    }
    actor.map_or(Ok(()), allow_actor)
}

pub(crate) fn allow_actor(actor: &Actor) -> Result<(), Failure> {
    let refusal =
        || Failure::forbidden("READ_ONLY", "you may look at records, and not change them");
    actor.may_change.then_some(()).ok_or_else(refusal)
}

/// A browser adds the operator's cookies or Basic credentials to a form that any site posts here. It also
/// says where the form was: in `Sec-Fetch-Site`, or over plain HTTP only in `Origin`. Other clients send
/// neither.
fn is_from_another_site(head: &Parts) -> bool {
    if let Some(site) = head.headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    let Some(origin) = head.headers.get(ORIGIN) else { return false };
    let origin = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    let host = head.headers.get(HOST).and_then(|host| host.to_str().ok());
    let host = host.or(head.uri.authority().map(|authority| authority.as_str()));
    !origin.zip(host).is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host))
}
