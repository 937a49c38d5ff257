//! Where a request's scope comes from.

use std::{borrow::Cow, fmt, sync::Arc};

use http::{HeaderName, header::HOST, request::Parts, uri::Authority};

use crate::{
    key::{InvalidName, Part, Problem},
    rejection::{Code, Rejection},
    validate::header_name,
};

/// Requests without a valid scope share this one's part of the limits.
pub(crate) const UNKNOWN_SCOPE: &str = "?";

type Getter = Arc<dyn Fn(&Parts) -> Option<String> + Send + Sync>;

/// Whose keys a request's key is among: its user, account or tenant.
///
/// **A replay skips everything inside the layer, authentication too.** So authenticate outside the
/// layer, and take the scope from the result:
///
/// ```
/// use tower_idempotency::Scope;
///
/// // Inserted into the request's extensions by an authenticating layer.
/// #[derive(Clone)]
/// struct User {
///     id: u64,
/// }
///
/// let scope = Scope::extension(|user: &User| user.id);
/// ```
///
/// Where several users share a scope, [`bind_caller`](crate::IdempotencyLayer::bind_caller) keeps
/// their responses apart. Without it, [`header`](Self::header) and
/// [`single_tenant`](Self::single_tenant) answer a key only for the
/// [credentials](crate::manual::security#who-gets-a-response) that first used it.
///
/// A scope is 1 to 255 characters, with no control characters. A keyed request without a valid one
/// is refused; it never falls into a shared scope.
#[derive(Clone)]
pub struct Scope(Source);

#[derive(Clone)]
enum Source {
    SingleTenant,
    Header(HeaderName),
    Extension(Getter),
    Closure(Getter),
}

impl Scope {
    /// From a typed request extension.
    pub fn extension<T, R>(scope: impl Fn(&T) -> R + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        R: fmt::Display,
    {
        let get = move |head: &Parts| head.extensions.get().map(|value| scope(value).to_string());
        Self(Source::Extension(Arc::new(get)))
    }

    /// From a header, such as one that a gateway sets. Each key is bound to its first credentials.
    ///
    /// `host` also reads the authority, which HTTP/2 sends in that header's place.
    ///
    /// # Panics
    ///
    /// If `name` is not a valid header name.
    #[track_caller]
    pub fn header(name: impl AsRef<str>) -> Self {
        Self(Source::Header(header_name(name.as_ref())))
    }

    /// From a closure over the request's head.
    pub fn from_fn(scope: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static) -> Self {
        Self(Source::Closure(Arc::new(scope)))
    }

    /// One scope for all requests. Each key is bound to its first credentials.
    pub fn single_tenant() -> Self {
        Self(Source::SingleTenant)
    }

    pub(crate) fn can_be_named_by_anyone(&self) -> bool {
        matches!(self.0, Source::SingleTenant | Source::Header(_))
    }

    pub(crate) fn is_extension(&self) -> bool {
        matches!(self.0, Source::Extension(_))
    }

    pub(crate) fn header_name(&self) -> Option<&HeaderName> {
        if let Source::Header(name) = &self.0 { Some(name) } else { None }
    }

    pub(crate) fn of<'a>(&self, head: &'a Parts) -> Result<Cow<'a, str>, Rejection> {
        self.find(head, Part::Scope).map_err(|error| self.refusal(error))
    }

    pub(crate) fn as_caller_of<'a>(&self, head: &'a Parts) -> Result<Cow<'a, str>, Rejection> {
        self.find(head, Part::Caller).map_err(|error| self.refusal(error))
    }

    fn refusal(&self, error: InvalidName) -> Rejection {
        let source = match &self.0 {
            Source::Header(name) => format!(" (it is read from the {name} header)"),
            Source::Extension(_) => " (it comes from the request's authentication)".to_owned(),
            Source::Closure(_) | Source::SingleTenant => String::new(),
        };
        Rejection::bad_input(Code::ScopeInvalid, format_args!("{error}{source}"))
    }

    fn find<'a>(&self, head: &'a Parts, part: Part) -> Result<Cow<'a, str>, InvalidName> {
        let invalid = |problem| part.invalid(problem);
        let scope = match &self.0 {
            Source::SingleTenant => return Ok(Cow::Borrowed("")),
            Source::Extension(get) | Source::Closure(get) => {
                Cow::Owned(get(head).ok_or(invalid(Problem::Absent))?)
            }
            Source::Header(name) => Cow::Borrowed(header_text(head, name).map_err(invalid)?),
        };
        part.check(&scope)?;
        Ok(scope)
    }
}

fn header_text<'a>(head: &'a Parts, name: &HeaderName) -> Result<&'a str, Problem> {
    let authority = head.uri.authority().filter(|_| name == HOST).map(Authority::as_str);
    let mut values = head.headers.get_all(name).iter();
    let Some(value) = values.next() else { return authority.ok_or(Problem::Absent) };
    if values.next().is_some() {
        return Err(Problem::Repeated);
    }
    let text = str::from_utf8(value.as_bytes().trim_ascii()).map_err(|_| Problem::NotUtf8)?;
    // A gateway may have gone by one of the two, and the handler may go by the other.
    if authority.is_some_and(|authority| !authority.eq_ignore_ascii_case(text)) {
        return Err(Problem::Ambiguous);
    }
    Ok(text)
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::SingleTenant => f.write_str("Scope::single_tenant()"),
            Source::Header(name) => write!(f, "Scope::header({name:?})"),
            Source::Extension(_) => f.write_str("Scope::extension(..)"),
            Source::Closure(_) => f.write_str("Scope::from_fn(..)"),
        }
    }
}
