//! The overview, and the lists that it leads to.

use std::collections::HashMap;

use maud::{Markup, html};

use super::{Page, ago, badge, link_to, tone};
use crate::console::{
    action::Action,
    place::Place,
    rows::{MAX_READ, Pile, Row, Survey, Trouble},
    words,
};

/// How many troubles of each pile the overview shows.
const MAX_TROUBLES: usize = 10;

pub(in crate::console) fn overview(survey: &Survey) -> Page {
    let mut piles: Vec<_> = Pile::FOR_A_PERSON.into();
    piles.retain(|&pile| survey.count(pile) > 0);
    piles.sort_by_key(|&pile| survey.rows_in(pile).next().map(|row| row.since));
    let total: u64 = piles.iter().map(|&pile| survey.count(pile)).sum();
    let title = match total {
        0 if survey.is_whole() => "Nothing needs you".into(),
        0 => "Nothing that was read needs you".into(),
        1 => "1 thing needs you".into(),
        _ if survey.is_whole() => format!("{total} things need you"),
        _ => format!("At least {total} things need you"),
    };
    let content = html! {
        h1 { (title) }
        nav.tiles aria-label="Counts" {
            @for pile in Pile::FOR_A_PERSON.into_iter().chain(Pile::UNDER_WAY) {
                @let count = survey.count(pile);
                a class=(if count == 0 { "plain" } else { tone(pile) }) href=(Place::of_pile(pile).link()) {
                    strong { (count) @if survey.unread_in(pile) > 0 { "+" } } " "
                    span { (words::pile(pile)) }
                }
            }
        }
        @if !survey.is_whole() { (partial_notice()) }
        @if total == 0 && survey.is_whole() {
            div.empty.card {
                h2 { "All clear" }
                p { "Every operation has ended, or is going on by itself. To look at one, find it by its scope and key." }
            }
        }
        @for pile in piles { (troubles_in(survey, pile)) }
    };
    Page::new(title, content)
}

fn partial_notice() -> Markup {
    html! {
        p.notice.warn {
            "Only " (MAX_READ) " records of each state were read, so older ones may be missing here. "
            "They appear as these are dealt with."
        }
    }
}

fn troubles_in(survey: &Survey, pile: Pile) -> Markup {
    // The rows are oldest first, so each trouble's first is its oldest.
    let (mut oldest, mut counts) = (Vec::new(), HashMap::new());
    for row in survey.rows_in(pile) {
        let count = counts.entry(&row.trouble).or_insert(0);
        oldest.extend((*count == 0).then_some(row));
        *count += 1;
    }
    html! {
        section {
            h2 { (words::pile(pile)) }
            p.quiet { (words::meaning(pile)) }
            ul.rows.card {
                @for row in oldest.iter().take(MAX_TROUBLES) {
                    li {
                        a.trouble href=(row.trouble.place_in(pile).link()) {
                            span class={ "badge " (tone(pile)) } { (counts[&row.trouble]) }
                            span.what { (trouble(&row.trouble)) }
                            @if let Some(since) = row.since { span.quiet { "oldest " (ago(since)) } }
                        }
                    }
                }
                @if oldest.len() > MAX_TROUBLES {
                    li { a href=(Place::of_pile(pile).link()) { "Show all " (survey.rows_in(pile).count()) } }
                }
            }
        }
    }
}

fn trouble(Trouble { route, step, cause }: &Trouble) -> Markup {
    html! {
        span {
            @if !route.is_empty() { code { (route) } " " }
            @if !step.is_empty() { span.quiet { @if route.is_empty() { "For the wait " } @else { "at " } } code { (step) } }
        }
        @if !cause.is_empty() { span.cause { (cause) } }
    }
}

/// Some of a pile, or a page of a scope's records.
pub(in crate::console) struct List {
    pub(in crate::console) rows: Vec<Row>,
    pub(in crate::console) unread: u64,
    pub(in crate::console) next: Option<String>,
}

impl List {
    pub(in crate::console) fn offers(&self, action: Action) -> bool {
        let is_one_scope =
            || self.rows.windows(2).all(|it| it[0].target.scope == it[1].target.scope);
        self.open_to(action) > 0
            && (action.suits_a_mixed_list() || self.only_trouble().is_some())
            // One tenant's answer must not become another's.
            && (action != Action::Happened || is_one_scope())
    }

    fn open_to(&self, action: Action) -> usize {
        self.rows.iter().filter(|row| row.actions.contains(&action)).take(MAX_READ).count()
    }

    fn only_trouble(&self) -> Option<&Trouble> {
        let first = &self.rows.first()?.trouble;
        self.rows.iter().all(|row| row.trouble == *first).then_some(first)
    }

    pub(in crate::console) fn page(&self, place: &Place, may_change: bool) -> Page {
        let pile = place.pile.filter(|_| place.scope.is_none());
        let title = match (pile, place.scope.as_deref().unwrap_or_default().trim()) {
            (Some(pile), _) => words::pile(pile).to_owned(),
            (None, "") => "Operations without a scope".into(),
            (None, scope) => format!("Operations in {scope}"),
        };
        let shared = self.only_trouble().filter(|_| pile.is_some());
        let content = html! {
            a.back href="?" { "Overview" }
            h1 { (title) }
            @if let Some(pile) = pile { p.quiet { (words::meaning(pile)) } }
            @if let Some(shared) = shared { p.what { (trouble(shared)) } }
            @if self.unread > 0 { (partial_notice()) }
            @if may_change { (self.actions(place)) }
            @if self.rows.is_empty() {
                div.empty.card { h2 { "Nothing here" } p { "No operation matches." } }
            } @else {
                ul.rows.card {
                    @for row in &self.rows { (entry(row, pile.is_none(), shared.is_none())) }
                }
            }
            @if let Some(next) = &self.next {
                a.button href=(Place { cursor: Some(next.clone()), ..place.with(None) }.link()) { "Next page" }
            }
        };
        Page::new(title, content)
    }

    fn actions(&self, place: &Place) -> Markup {
        html! {
            div.buttons {
                @for action in Action::ALL.into_iter().filter(|&action| self.offers(action)) {
                    a.button href=(place.with(Some(action)).link()) {
                        (words::action(action)) " " span.badge { (self.open_to(action)) }
                    }
                }
            }
        }
    }
}

fn entry(row: &Row, shows_pile: bool, shows_trouble: bool) -> Markup {
    html! {
        li {
            span.what {
                span { (link_to(&row.target)) @if shows_pile { " " (badge(row.pile)) } }
                @if shows_trouble { (trouble(&row.trouble)) }
                @if let Some(reference) = &row.reference {
                    span.quiet { "Reference " code.copy { (reference) } }
                }
            }
            @if let Some(since) = row.since { span.quiet { (ago(since)) } }
        }
    }
}
