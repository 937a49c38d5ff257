//! The templates, and the frame around each. maud escapes every value that they are given.

mod lists;
mod operation;
mod questions;

use std::{sync::LazyLock, time::SystemTime};

use axum::response::{Html, IntoResponse, Response};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use http::{StatusCode, header};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

pub(super) use self::{
    lists::{List, overview},
    operation::{no_record, operation},
    questions::{Question, left_alone},
};
use super::{action::Target, place::Place, rows::Pile, words};
use crate::{
    admin::{Actor, Failure},
    timing::rfc3339,
};

/// A browser hashes it with plain line feeds, whatever a checkout has made of them.
static STYLE: LazyLock<String> = LazyLock::new(|| include_str!("style.css").replace('\r', ""));

/// Allows the stylesheet and the console's own forms, and nothing else.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = BASE64_STANDARD.encode(Sha256::digest(&*STYLE));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; form-action 'self'; base-uri 'none'; \
         frame-ancestors 'none'"
    )
});

pub(super) struct Page {
    status: StatusCode,
    title: String,
    notice: Option<Markup>,
    content: Markup,
}

impl Page {
    fn new(title: impl Into<String>, content: Markup) -> Self {
        Self { status: StatusCode::OK, title: title.into(), notice: None, content }
    }

    pub(super) fn of_failure(failure: Failure) -> Self {
        let title = match failure.status {
            StatusCode::FORBIDDEN => "Not allowed",
            StatusCode::SERVICE_UNAVAILABLE => "The store is not answering",
            _ => "That did not work",
        };
        let content = html! {
            div.empty {
                h1 { (title) }
                p role="alert" { (words::sentence(&failure.message)) }
                a.button href="?" { "Go to the overview" }
            }
        };
        Self::new(title, content).with_status(failure.status)
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(super) fn with_news(self, news: String) -> Self {
        Self { notice: Some(html! { p.notice.good role="status" { (news) } }), ..self }
    }

    pub(super) fn with_failure(self, failure: Failure) -> Self {
        let notice = html! { p.notice.bad role="alert" { (words::sentence(&failure.message)) } };
        Self { status: failure.status, notice: Some(notice), ..self }
    }

    pub(super) fn render(self, actor: Option<&Actor>) -> Response {
        let document = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · Idempotency" }
                    style { (PreEscaped(&*STYLE)) }
                }
                body {
                    a.skip href="#content" { "Skip to the content" }
                    (banner(actor))
                    main id="content" {
                        @if let Some(notice) = self.notice { (notice) }
                        (self.content)
                    }
                }
            }
        };
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
            // Under `no-referrer`, a browser would hide the `Origin` of the console's own forms.
            (header::REFERRER_POLICY, "same-origin"),
        ];
        (self.status, headers, Html(document.into_string())).into_response()
    }
}

fn banner(actor: Option<&Actor>) -> Markup {
    html! {
        header {
            a.brand href="?" { "Idempotency" }
            @if let Some(actor) = actor {
                form role="search" {
                    input name="scope" aria-label="Scope" placeholder="Scope" autocapitalize="off" spellcheck="false";
                    input name="key" aria-label="Key" placeholder="Key" autocapitalize="off" spellcheck="false";
                    button { "Find" }
                }
                span.actor { (actor.name) @if !actor.may_change { " " span.badge { "Read-only" } } }
            }
        }
    }
}

/// The class that gives a pile its colour.
fn tone(pile: Pile) -> &'static str {
    match pile {
        Pile::Unknown | Pile::StuckUndo | Pile::Unreadable => "bad",
        Pile::Abandoned | Pile::LateSignal => "warn",
        Pile::Running | Pile::Waiting | Pile::Retrying => "busy",
        Pile::Finished => "good",
        Pile::Failed | Pile::Cancelled => "plain",
    }
}

fn badge(pile: Pile) -> Markup {
    html! { span class={ "badge " (tone(pile)) } { (words::pile(pile)) } }
}

fn ago(time: SystemTime) -> Markup {
    html! { time datetime=(rfc3339(time)) title=(rfc3339(time)) { (words::ago(time)) } }
}

fn link_to(target: &Target) -> Markup {
    html! {
        a.key href=(Place::of_operation(&target.scope, &target.key).link()) { bdi { (target.key) } }
        @if !target.scope.is_empty() { " " span.quiet { "in " bdi { (target.scope) } } }
    }
}
