//! One operation: where it stands, what can be done about it, and what it has done so far.

use std::time::SystemTime;

use maud::{Markup, html};

use super::{Page, ago, badge, tone};
use crate::{
    Record,
    console::{
        place::Place,
        rows::{Pile, Row},
        words,
    },
    operator::{Step, StepState},
    timing::rfc3339,
};

/// An unreadable operation has no `record`. `label` is one whose derived key the operator has asked for.
pub(in crate::console) fn operation(
    row: &Row,
    record: Option<&Record>,
    label: Option<&str>,
    may_change: bool,
) -> Page {
    let situation = record.map_or_else(
        || "If a sealing key is missing, restore it. Otherwise find out what happened, and free the key.".into(),
        words::situation,
    );
    let content = html! {
        a.back href="?" { "Overview" }
        h1 { bdi.key { (row.target.key) } " " (badge(row.pile)) }
        p.quiet {
            @if let Some(record) = record { code { (record.method()) " " (record.path()) } " " }
            @if !row.target.scope.is_empty() { "in " (scope_link(&row.target.scope)) }
        }
        div class={ "situation " (tone(row.pile)) } {
            strong { (situation) }
            @if !row.trouble.cause.is_empty() { span { (row.trouble.cause) } }
            @if record.is_some_and(Record::is_undoing) { span { "An undo has been asked for." } }
            @if let Some(reference) = &row.reference {
                span { "Search the provider for " code.copy { (reference) } }
            }
        }
        @if may_change && !row.actions.is_empty() { (actions(row)) }
        @if let Some(record) = record {
            (timeline(record, row.pile))
            div.columns { (facts(record)) (references(record, label)) }
        }
    };
    Page::new(&row.target.key, content)
}

pub(in crate::console) fn no_record(place: &Place) -> Page {
    let (scope, key) = place.operation().unwrap_or_default();
    let content = html! {
        div.empty {
            h1 { "No record" }
            p { "The key " code { bdi { (key) } } " has none" @if !scope.is_empty() { " in " (scope_link(scope)) } "." }
            p.quiet { "Its request may never have come, may have been refused, or its record may have expired. A key is found only with its scope." }
            a.button href="?" { "Go to the overview" }
        }
    };
    Page::new("No record", content)
}

fn scope_link(scope: &str) -> Markup {
    let place = Place { scope: Some(scope.into()), ..Place::default() };
    html! { a href=(place.link()) { bdi { (scope) } } }
}

fn actions(Row { target, actions, .. }: &Row) -> Markup {
    let place = Place::of_operation(&target.scope, &target.key);
    let link =
        |action| Place { version: Some(target.version.clone()), ..place.with(Some(action)) }.link();
    html! {
        section {
            h2 { "What you can do" }
            ul.rows.choices.card {
                @for &action in actions {
                    li {
                        a.button href=(link(action)) { (words::action(action)) }
                        span { (words::consequence(action, target.step.is_some())) }
                    }
                }
            }
        }
    }
}

/// A timeline has the last steps, and every earlier one that needs attention.
const MAX_FINISHED_STEPS: usize = 256;

fn timeline(record: &Record, pile: Pile) -> Markup {
    let past = record.past_steps();
    let steps = || record.steps().iter().chain(&past);
    let first_shown = steps().count().saturating_sub(MAX_FINISHED_STEPS);
    let is_shown =
        |(at, step): &(usize, &Step)| *at >= first_shown || step.state() != StepState::Finished;
    let shown = || steps().enumerate().filter(is_shown).map(|(_, step)| step);
    let hidden = steps().count() - shown().count();
    let is_going = matches!(pile, Pile::Running | Pile::Waiting);
    let last = if is_going { SystemTime::now() } else { record.updated_at() };
    let axis = Axis {
        start: record.recorded_at(),
        end: steps().filter_map(Step::finished_at).fold(last, SystemTime::max),
    };
    html! {
        section {
            h2 { "Timeline" }
            ol.timeline.card {
                li.plain {
                    span.what { strong { "First request" } (date(axis.start)) }
                    (axis.bar(axis.start, axis.start))
                    span.quiet { (ago(axis.start)) }
                }
                @if hidden > 0 { li.plain { span.quiet { (hidden) " earlier steps have finished." } } }
                @for step in shown() { (step_line(record, step, pile, &axis)) }
                li class=(tone(pile)) {
                    span.what {
                        span {
                            @if record.attempts() > 0 { strong { "Attempt " (record.attempts()) } " " }
                            (badge(pile))
                        }
                        (date(record.updated_at()))
                    }
                    (axis.bar(record.updated_at(), last))
                    span.quiet { (ago(record.updated_at())) }
                }
            }
        }
    }
}

fn step_line(record: &Record, step: &Step, pile: Pile, axis: &Axis) -> Markup {
    let tone = match step.state() {
        StepState::Finished => "good",
        StepState::NotApplied => "plain",
        StepState::Waiting => "busy",
        _ if pile == Pile::Running => "busy",
        StepState::Begun => "warn",
        StepState::Unconfirmed | StepState::ValueLost => "bad",
    };
    let (start, end) = (step.started_at(), step.finished_at());
    html! {
        li class=(tone) {
            span.what {
                span {
                    code { strong { (step.name()) } } " "
                    @if step.is_undo() { span.badge.plain { "Undo" } " " }
                    span.badge { (words::step(step, pile == Pile::Running)) }
                }
                @if step.kind.has_effect() { code.copy.quiet { (record.step_key(step)) } }
                @if let Some(topic) = step.topic() { code.copy.quiet { (topic) } }
            }
            (axis.bar(start, end.unwrap_or(axis.end)))
            span.quiet title=(rfc3339(start)) {
                "+" (words::span(start.duration_since(axis.start).unwrap_or_default()))
                @if let Some(end) = end {
                    ", took " (words::span(end.duration_since(start).unwrap_or_default()))
                }
            }
        }
    }
}

/// The time from an operation's first request to its last event.
struct Axis {
    start: SystemTime,
    end: SystemTime,
}

impl Axis {
    /// The width of a moment, in percent.
    const MOMENT: f64 = 2.0;

    /// It is drawn in SVG, because the content security policy allows no `style` attribute.
    fn bar(&self, from: SystemTime, to: SystemTime) -> Markup {
        let left = self.percent(from);
        let width = (self.percent(to) - left).max(0.0) + Self::MOMENT;
        html! {
            svg aria-hidden="true" {
                rect x=(format!("{left:.1}%")) width=(format!("{width:.1}%")) height="100%" rx="4" {}
            }
        }
    }

    /// The times come from several clocks, so one may lie outside the axis.
    fn percent(&self, time: SystemTime) -> f64 {
        let seconds =
            |time: SystemTime| time.duration_since(self.start).unwrap_or_default().as_secs_f64();
        (seconds(time) / seconds(self.end).max(0.001)).min(1.0) * (100.0 - Self::MOMENT)
    }
}

fn date(time: SystemTime) -> Markup {
    html! { time.quiet datetime=(rfc3339(time)) { (rfc3339(time).replace('T', " ").replace('Z', " UTC")) } }
}

fn facts(record: &Record) -> Markup {
    let some = |count: u32| (count > 0).then(|| count.to_string());
    let facts = [
        ("Attempts", Some(record.attempts().to_string())),
        ("Failures", some(record.failures())),
        ("Tries by recovery", some(record.tries())),
        ("Unknown for", record.unknown_for().map(words::span)),
        ("Note", record.note().map(Into::into)),
        ("Resource", record.resource_id().map(Into::into)),
        ("Request id", record.request_id().map(Into::into)),
        ("Settled by", record.settled_by().map(Into::into)),
        ("Version", Some(record.version().to_string())),
    ];
    html! {
        section {
            h2 { "Details" }
            dl.card {
                @for (name, value) in facts {
                    @if let Some(value) = value { dt { (name) } dd { bdi { (value) } } }
                }
                @if let Some(time) = record.expires_at() { dt { "Expires" } dd { (date(time)) } }
            }
        }
    }
}

/// The record does not say which labels a handler has derived its keys from.
fn references(record: &Record, label: Option<&str>) -> Markup {
    let label = label.map(str::trim).filter(|label| !label.is_empty());
    html! {
        section {
            h2 id="reference" { "Reference at the provider" }
            form.card.fields action="#reference" {
                input type="hidden" name="scope" value=(record.scope());
                input type="hidden" name="key" value=(record.key());
                label for="label" {
                    "Label"
                    span.quiet { "The one that the handler gives to " code { "derived_key" } " or " code { "stable_key" } "." }
                }
                div.inline {
                    input id="label" name="label" value=[label] required autocapitalize="off" spellcheck="false";
                    button { "Show" }
                }
                @if let Some(label) = label {
                    dl {
                        dt { "Derived key" } dd { code.copy { (record.derived_key(label)) } }
                        dt { "Stable key" } dd { code.copy { (record.stable_key(label)) } }
                    }
                }
            }
        }
    }
}
