//! The routes' query parameters.

use std::time::SystemTime;

use axum::extract::{Query, rejection::QueryRejection};
use serde::{Deserialize, de::DeserializeOwned};

use super::Failure;
use crate::operator::Filter;

/// The most records on one page.
const MAX_LIMIT: usize = 1000;

pub(super) type Params<T> = Result<Query<T>, QueryRejection>;

/// Without a scope, a key is that of a single-tenant application.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyParams {
    #[serde(default)]
    pub(super) scope: String,
    pub(super) key: String,
    pub(super) version: Option<String>,
    /// `Acting` reads it.
    #[serde(default, rename = "reason")]
    _reason: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ScopeParams {
    pub(super) scope: String,
    #[serde(default, rename = "reason")]
    _reason: String,
}

/// One key, or without one the whole scope.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RedactParams {
    #[serde(default)]
    pub(super) scope: String,
    pub(super) key: Option<String>,
    #[serde(default, rename = "reason")]
    _reason: String,
}

/// In a listing, a filter that is empty is not set, as a form or a shell variable would send it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct FilterParams {
    scope: Option<String>,
    state: Option<String>,
    path: Option<String>,
    doubt: Option<String>,
    recorded_from: Option<String>,
    updated_until: Option<String>,
    limit: Option<String>,
    cursor: Option<String>,
    #[serde(rename = "reason")]
    _reason: String,
}

impl FilterParams {
    pub(super) fn filter(self) -> Result<Filter, Failure> {
        let given = |value: Option<String>| value.filter(|value| !value.is_empty());
        let mut filter = Filter::new();
        if let Some(scope) = given(self.scope) {
            filter = filter.scope(scope);
        }
        if let Some(state) = given(self.state) {
            filter = filter.state(parse_name("state", &state)?);
        }
        if let Some(path) = given(self.path) {
            filter = filter.path(path);
        }
        if let Some(doubt) = given(self.doubt) {
            filter = filter.doubt(parse_name("doubt", &doubt)?);
        }
        if let Some(time) = given(self.recorded_from) {
            filter = filter.recorded_from(parse_time("recorded_from", &time)?);
        }
        if let Some(time) = given(self.updated_until) {
            filter = filter.updated_until(parse_time("updated_until", &time)?);
        }
        if let Some(limit) = given(self.limit) {
            let limit = limit.trim().parse().ok().filter(|limit| (1..=MAX_LIMIT).contains(limit));
            let invalid =
                || Failure::invalid(format!("limit must be a number from 1 to {MAX_LIMIT}"));
            filter = filter.limit(limit.ok_or_else(invalid)?);
        }
        Ok(given(self.cursor).into_iter().fold(filter, Filter::cursor))
    }

    /// The filter of a change, which an unset shell variable must not widen.
    pub(super) fn strict_filter(self) -> Result<Filter, Failure> {
        if self.updated_until.is_none() {
            return Err(Failure::invalid(
                "updated_until is required, so that attempts which end later are not settled unseen",
            ));
        }
        if self.limit.is_some() || self.cursor.is_some() {
            return Err(Failure::invalid(
                "limit and cursor belong to a listing; this settles every record that matches",
            ));
        }
        for (name, value) in [
            ("scope", &self.scope),
            ("state", &self.state),
            ("path", &self.path),
            ("doubt", &self.doubt),
            ("recorded_from", &self.recorded_from),
            ("updated_until", &self.updated_until),
        ] {
            if value.as_deref() == Some("") {
                return Err(Failure::invalid(format!("{name} is empty")));
            }
        }
        self.filter()
    }
}

fn parse_name<T: DeserializeOwned>(parameter: &str, text: &str) -> Result<T, Failure> {
    serde_json::from_value(text.trim().to_ascii_lowercase().into())
        .map_err(|error| Failure::invalid(format!("{parameter}: {error}")))
}

fn parse_time(parameter: &str, text: &str) -> Result<SystemTime, Failure> {
    humantime::parse_rfc3339_weak(&text.trim().to_ascii_uppercase()).map_err(|_| {
        Failure::invalid(format!("{parameter} must be a time in UTC, such as 2030-01-31T12:00:00Z"))
    })
}
