//! An action's form, the second question of a dangerous one, and what an action has left alone.

use http::StatusCode;
use maud::{Markup, html};

use super::{Page, link_to};
use crate::{
    admin::Failure,
    console::{
        action::{Action, Form, MAX_REASON, ReplyKind, Subject, Target},
        place::Place,
        words,
    },
};

/// How many of its records a form names. The list before it has shown them all.
const MAX_NAMED: usize = 5;

pub(in crate::console) struct Question<'a> {
    pub(in crate::console) place: &'a Place,
    pub(in crate::console) action: Action,
    pub(in crate::console) subject: &'a Subject,
    pub(in crate::console) form: &'a Form,
}

impl Question<'_> {
    pub(in crate::console) fn first(&self) -> Page {
        let name = words::action(self.action);
        let fields = html! {
            @if self.action == Action::Happened { (self.reply_fields()) }
            label for="reason" { "Reason" span.quiet { "For the audit trail, with your name." } }
            input id="reason" name="reason" value=(self.form.reason) required maxlength=(MAX_REASON);
            div.buttons {
                button.primary { @if self.action.is_dangerous() { "Continue" } @else { (name) } }
                a.button href=(self.place.with(None).link()) { "Go back" }
            }
        };
        self.page(name.into(), "busy", fields)
    }

    pub(in crate::console) fn second(&self) -> Page {
        let Form { reason, status, content, resource_id, .. } = self.form;
        let name = words::action(self.action);
        let fields = html! {
            @for (name, value) in [("reason", reason), ("status", status), ("content", content), ("resource_id", resource_id)] {
                input type="hidden" name=(name) value=(value);
            }
            dl {
                @for (name, value) in [("Status", status), ("Answer", content), ("Resource", resource_id), ("Reason", reason)] {
                    @if !value.is_empty() { dt { (name) } dd.typed { (value) } }
                }
            }
            p { strong { "This cannot be taken back." } }
            div.buttons {
                button.danger name="stage" value="confirmed" { "Yes, " (name.to_lowercase()) }
                button name="stage" value="editing" { "Go back" }
            }
        };
        self.page(format!("{name}: are you sure?"), "bad", fields)
    }

    fn page(&self, title: String, tone: &str, fields: Markup) -> Page {
        let targets = &self.subject.targets;
        let is_about_step = targets.iter().any(|target| target.step.is_some());
        let content = html! {
            div.narrow {
                h1 { (title) }
                p class={ "situation " (tone) } { (words::consequence(self.action, is_about_step)) }
                ul.rows.card {
                    @for target in targets.iter().take(MAX_NAMED) {
                        li { span {
                            (link_to(target))
                            @if let Some(step) = &target.step { span.quiet { " at " } code { (step) } }
                        } }
                    }
                    @if targets.len() > MAX_NAMED {
                        li { strong { "and " (targets.len() - MAX_NAMED) " more" } }
                    }
                }
                form.card.fields method="post" action=(self.place.with(Some(self.action)).link()) {
                    input type="hidden" name="subject" value=(serde_json::to_string(self.subject).unwrap_or_default());
                    (fields)
                }
            }
        };
        Page::new(title, content)
    }

    fn reply_fields(&self) -> Markup {
        let kind = self.subject.reply_kind;
        let (name, hint) = match kind {
            ReplyKind::Http => ("Body", "What retries get. JSON is labelled as JSON."),
            ReplyKind::Grpc => ("Message", "The encoded response that retries get, in base64."),
            ReplyKind::Value => {
                ("Value", "What it would have returned, as JSON. Text needs quotes.")
            }
        };
        let targets = &self.subject.targets;
        html! {
            @if targets.len() > 1 {
                p.notice.warn { "All " (targets.len()) " get this same answer." }
            }
            @if matches!(kind, ReplyKind::Http) {
                label for="status" { "Status" }
                input id="status" name="status" type="number" min="200" max="599" value=(self.form.status) required;
            }
            label for="answer" { (name) span.quiet { (hint) } }
            // A browser drops a line break at the start of a text area.
            textarea id="answer" name="content" rows="4" spellcheck="false" { "\n" (self.form.content) }
            @if let [Target { step: None, .. }] = targets[..] {
                label for="resource" { "Resource" span.quiet { "The id of what it created, if any." } }
                input id="resource" name="resource_id" value=(self.form.resource_id);
            }
        }
    }
}

/// The end of an action on a list that has changed only `count` of its records.
pub(in crate::console) fn left_alone(
    action: Action,
    count: usize,
    left: &[(&Target, Failure)],
) -> Page {
    let title = format!("Look again at {}", words::counted(left.len() as u64, "operation"));
    let content = html! {
        a.back href="?" { "Overview" }
        h1 { (title) }
        ul.rows.card {
            @for (target, failure) in left {
                li { span.what { span { (link_to(target)) } span.cause { (words::sentence(&failure.message)) } } }
            }
        }
    };
    let page = Page::new(title, content).with_status(StatusCode::CONFLICT);
    if count > 0 { page.with_news(words::done(action, count)) } else { page }
}
