//! Finds the page for one request of a known operator.

use axum::response::{IntoResponse, Redirect, Response};
use http::StatusCode;

use super::{
    action::{Action, Form, Order, Stage, Subject},
    pages::{self, List, Page, Question},
    place::Place,
    rows::{Row, Survey},
    words,
};
use crate::{
    Record,
    admin::{Actor, Failure, guard},
    operator::{Filter, Operator, OperatorError},
};

/// How many records a page of a scope's list has.
const SCOPE_PAGE: usize = 200;

pub(super) struct Visit<'a> {
    pub(super) operator: &'a Operator,
    pub(super) actor: &'a Actor,
    pub(super) place: Place,
}

/// What a place selects.
enum Selection {
    Overview(Survey),
    List(List),
    /// An unreadable operation has only its row.
    Operation(Box<Row>, Option<Box<Record>>),
    NoRecord,
}

impl Visit<'_> {
    pub(super) async fn show(&self) -> Result<Response, Failure> {
        let selection = self.select().await?;
        let page = match (self.place.action, self.place.done) {
            (Some(action), _) => self.form_for(action, &selection)?,
            (None, Some(done)) => {
                let news = words::done(done, self.place.count.unwrap_or(1));
                self.page_of(&selection).with_news(news)
            }
            (None, None) => self.page_of(&selection),
        };
        Ok(page.render(Some(self.actor)))
    }

    pub(super) async fn submit(&self, form: Form) -> Result<Response, Failure> {
        let action = self.place.action.ok_or_else(|| Failure::invalid("the form has no action"))?;
        let subject = form.subject()?;
        let question = Question { place: &self.place, action, subject: &subject, form: &form };
        let page = match (form.stage, form.check(action, subject.reply_kind)) {
            (Stage::Editing, _) => question.first(),
            (_, Err(failure)) => question.first().with_failure(failure),
            (Stage::Filled, _) if action.is_dangerous() => question.second(),
            (_, Ok(resolution)) => {
                let operator =
                    self.operator.acting_as(&self.actor.name).because(form.reason.trim());
                return self.carry_out(Order { operator, action, resolution }, &subject).await;
            }
        };
        Ok(page.render(Some(self.actor)))
    }

    async fn carry_out(&self, order: Order, subject: &Subject) -> Result<Response, Failure> {
        let mut left = order.carry_out(&subject.targets).await?;
        let (is_one, count) =
            (self.place.operation().is_some(), subject.targets.len() - left.len());
        let page = if left.is_empty() {
            let has_page = is_one && order.action != Action::Free;
            let next = if has_page { self.place.with(None) } else { Place::default() };
            let next = Place { done: Some(order.action), count: Some(count), ..next };
            return Ok(Redirect::to(&next.link()).into_response());
        } else if is_one {
            let (_, failure) = left.swap_remove(0);
            match self.select().await {
                Ok(selection) => self.page_of(&selection).with_failure(failure),
                Err(_) => Page::of_failure(failure),
            }
        } else {
            pages::left_alone(order.action, count, &left)
        };
        Ok(page.render(Some(self.actor)))
    }

    fn form_for(&self, action: Action, selection: &Selection) -> Result<Page, Failure> {
        guard::allow_actor(self.actor)?;
        let subject = match selection {
            Selection::List(list) if list.offers(action) => Subject::among(&list.rows, action),
            Selection::Operation(row, _)
                if self.place.version.as_ref().is_none_or(|seen| *seen == row.target.version) =>
            {
                Subject::among(std::slice::from_ref(row), action)
            }
            _ => None,
        };
        let Some(subject) = subject else {
            return Ok(self.page_of(selection).with_failure(Failure::conflict(words::CHANGED)));
        };
        let form = Form { status: "200".into(), ..Form::default() };
        Ok(Question { place: &self.place, action, subject: &subject, form: &form }.first())
    }

    fn page_of(&self, selection: &Selection) -> Page {
        let (place, may_change) = (&self.place, self.actor.may_change);
        match selection {
            Selection::Overview(survey) => pages::overview(survey),
            Selection::List(list) => list.page(place, may_change),
            Selection::Operation(row, record) => {
                pages::operation(row, record.as_deref(), place.label.as_deref(), may_change)
            }
            Selection::NoRecord => pages::no_record(place).with_status(StatusCode::NOT_FOUND),
        }
    }

    async fn select(&self) -> Result<Selection, OperatorError> {
        if let Some((scope, key)) = self.place.operation() {
            // Both may have been pasted with spaces around them, and both may really have such spaces.
            return match self.select_operation(scope, key).await {
                Ok(Selection::NoRecord) | Err(OperatorError::InvalidName(_))
                    if (scope.trim(), key.trim()) != (scope, key) =>
                {
                    self.select_operation(scope.trim(), key.trim()).await
                }
                selected => selected,
            };
        }
        if let Some(scope) = &self.place.scope {
            return self.select_scope(scope.trim()).await.map(Selection::List);
        }
        let survey = Survey::take(self.operator).await?;
        let Some(pile) = self.place.pile else { return Ok(Selection::Overview(survey)) };
        let (unread, mut rows) = (survey.unread_in(pile), survey.rows);
        rows.retain(|row| row.pile == pile && row.trouble.is_at(&self.place));
        Ok(Selection::List(List { rows, unread, next: None }))
    }

    async fn select_operation(&self, scope: &str, key: &str) -> Result<Selection, OperatorError> {
        Ok(match self.operator.record(scope, key).await {
            Ok(Some(record)) => {
                Selection::Operation(Row::of_record(&record).into(), Some(record.into()))
            }
            Ok(None) => Selection::NoRecord,
            Err(OperatorError::Unreadable(record)) => {
                Selection::Operation(Row::of_unreadable(&record, None).into(), None)
            }
            Err(error) => return Err(error),
        })
    }

    async fn select_scope(&self, scope: &str) -> Result<List, OperatorError> {
        let filter = Filter::new().scope(scope).limit(SCOPE_PAGE);
        let listing = self.operator.records(self.place.cursor.iter().fold(filter, Filter::cursor));
        let listing = listing.await?;
        let unreadable = listing.unreadable().iter().map(|record| Row::of_unreadable(record, None));
        let mut rows: Vec<_> =
            listing.records().iter().map(Row::of_record).chain(unreadable).collect();
        rows.sort_by_key(|row| row.since);
        Ok(List { rows, unread: 0, next: listing.next().map(Into::into) })
    }
}
