//! What an operator can do to which records, and doing it.
//!
//! A form names each of its records at the version that the operator saw. So an action on a list is the
//! same as one on a single record, and touches nothing that has changed or come since.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::rows::{MAX_READ, Row};
use crate::{
    Cancellation, Doubt, Record, Reply, Resolution,
    admin::{Failure, request::http_reply},
    model::schedule,
    operator::{LateSignal, Operator, OperatorError, State, Step, StepState},
};

pub(super) const MAX_REASON: usize = 500;

/// How many records are written at once, so that a store can commit them together.
const BATCH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    TryAgain,
    Happened,
    NotHappened,
    Cancel,
    Redact,
    Dismiss,
    Free,
}

impl Action {
    pub(super) const ALL: [Self; 7] = [
        Self::TryAgain,
        Self::Happened,
        Self::NotHappened,
        Self::Cancel,
        Self::Redact,
        Self::Dismiss,
        Self::Free,
    ];

    /// Those that are worth offering. The operator API decides what is allowed.
    pub(super) fn open_to(record: &Record) -> Vec<Self> {
        let (state, step) = (record.state(), step_in_doubt(record));
        let is_unknown = state == State::Unconfirmed;
        let can_be_tried = schedule::chore(record).is_some();
        let is_open = |action: &Self| match action {
            Self::TryAgain => can_be_tried && state != State::Waiting,
            Self::Happened => {
                is_unknown || step.is_some() || record.is_abandoned() && !can_be_tried
            }
            Self::NotHappened => match step {
                Some(step) => step.state() != StepState::ValueLost,
                None => is_unknown && record.doubt() != Some(Doubt::PastReturn),
            },
            Self::Cancel => !is_unknown && record.data.clone().ask_to_cancel().1,
            Self::Redact => state == State::Committed && !record.is_redacted(),
            Self::Dismiss | Self::Free => false,
        };
        Self::ALL.into_iter().filter(is_open).collect()
    }

    /// Whether it cannot be taken back, and so is asked about twice.
    pub(super) fn is_dangerous(self) -> bool {
        !matches!(self, Self::TryAgain | Self::Dismiss)
    }

    /// Whether it suits records of different routes and steps at once. A word on what happened is about
    /// one provider.
    pub(super) fn suits_a_mixed_list(self) -> bool {
        !matches!(self, Self::Happened | Self::NotHappened | Self::Free)
    }
}

/// The step that an operator's word is about, if it is not about the whole operation.
pub(super) fn step_in_doubt(record: &Record) -> Option<&Step> {
    match record.state() {
        State::Unconfirmed => record.data.blocking_step(),
        _ if record.is_abandoned() => record.steps().iter().find(|step| step.is_in_doubt()),
        _ => None,
    }
}

/// A record or a late signal, as the operator saw it.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Target {
    pub(super) scope: String,
    pub(super) key: String,
    pub(super) version: String,
    pub(super) step: Option<String>,
}

/// What "it happened" must be given.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ReplyKind {
    Http,
    Grpc,
    Value,
}

/// The part of a form that the console fills in. It travels as JSON in one hidden field.
#[derive(Deserialize, Serialize)]
pub(super) struct Subject {
    pub(super) targets: Vec<Target>,
    pub(super) reply_kind: ReplyKind,
}

impl Subject {
    /// The rows that `action` is open to, if there are any.
    pub(super) fn among(rows: &[Row], action: Action) -> Option<Self> {
        let open = || rows.iter().filter(|row| row.actions.contains(&action));
        let targets = open().take(MAX_READ).map(|row| row.target.clone()).collect();
        Some(Self { targets, reply_kind: open().next()?.reply_kind })
    }
}

/// An action's form.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Form {
    pub(super) subject: String,
    pub(super) reason: String,
    pub(super) status: String,
    pub(super) content: String,
    pub(super) resource_id: String,
    pub(super) stage: Stage,
}

/// Which button has sent a form.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    #[default]
    Filled,
    /// The operator has gone back from the second question.
    Editing,
    Confirmed,
}

impl Form {
    pub(super) fn subject(&self) -> Result<Subject, Failure> {
        let subject = serde_json::from_str::<Subject>(&self.subject).ok();
        subject
            .filter(|subject| (1..=MAX_READ).contains(&subject.targets.len()))
            .ok_or_else(|| Failure::invalid("the form does not name its records"))
    }

    /// Checks what the operator has typed, and gives their word on what happened.
    pub(super) fn check(&self, action: Action, kind: ReplyKind) -> Result<Resolution, Failure> {
        if !(1..=MAX_REASON).contains(&self.reason.trim().chars().count()) {
            return Err(Failure::invalid(format!(
                "give a reason of up to {MAX_REASON} characters"
            )));
        }
        Ok(match action {
            Action::Happened => Resolution::Applied(self.reply(kind)?),
            Action::NotHappened => Resolution::NotApplied,
            _ => Resolution::StillUnknown,
        })
    }

    fn reply(&self, kind: ReplyKind) -> Result<Reply, Failure> {
        // A browser sends each line break of a text area as CRLF.
        let content = self.content.replace("\r\n", "\n");
        let reply = match kind {
            ReplyKind::Http => {
                http_reply(self.status.trim().parse().unwrap_or(0), None, Some(content))?
            }
            ReplyKind::Grpc => {
                let message = BASE64_STANDARD.decode(content.replace(char::is_whitespace, ""));
                Reply::grpc(message.map_err(|_| Failure::invalid("the message is not base64"))?)
            }
            ReplyKind::Value => serde_json::from_str::<&RawValue>(&content)
                .and_then(|value| Reply::value(&value))
                .map_err(|error| Failure::invalid(format!("the value is not JSON: {error}")))?,
        };
        Ok(match self.resource_id.trim() {
            "" => reply,
            id => reply.resource_id(id),
        })
    }
}

/// An action that has been checked and confirmed.
pub(super) struct Order {
    pub(super) operator: Operator,
    pub(super) action: Action,
    pub(super) resolution: Resolution,
}

impl Order {
    /// Gives the targets that were left, and why. Once the store has failed, no new batch is tried.
    pub(super) async fn carry_out<'a>(
        &self,
        targets: &'a [Target],
    ) -> Result<Vec<(&'a Target, Failure)>, Failure> {
        let signals = match self.action {
            Action::Dismiss => self.operator.late_signals(MAX_READ).await?,
            _ => Vec::new(),
        };
        let (mut left, mut is_down) = (Vec::<(_, Failure)>::new(), false);
        for batch in targets.chunks(BATCH) {
            if is_down {
                let untried = || Failure::invalid("it was not tried, since the store had failed");
                left.extend(batch.iter().map(|target| (target, untried())));
                continue;
            }
            let writes: Vec<_> = batch.iter().map(|target| self.apply(target, &signals)).collect();
            for (target, result) in batch.iter().zip(join_all(writes).await) {
                is_down |= matches!(result, Err(Refusal::Operator(OperatorError::Store(_))));
                left.extend(result.err().map(|refusal| (target, refusal.into())));
            }
        }
        Ok(left)
    }

    async fn apply(&self, target: &Target, signals: &[LateSignal]) -> Result<(), Refusal> {
        let (operator, Target { scope, key, step, .. }) = (&self.operator, target);
        let version = || target.version.parse().map_err(|_| OperatorError::Changed);
        let resolution = self.resolution.clone();
        match (self.action, step) {
            (Action::Happened | Action::NotHappened, Some(step)) => {
                operator.resolve_step(scope, key, version()?, step, resolution).await?;
            }
            (Action::Happened | Action::NotHappened, None) => {
                operator.resolve(scope, key, version()?, resolution).await?;
            }
            (Action::Cancel, _) => {
                if operator.cancel(scope, key, version()?).await? == Cancellation::TooLate {
                    return Err(Refusal::TooLate);
                }
            }
            (Action::TryAgain, _) => {
                operator.resume_record(&operator.record_at(scope, key, version()?).await?).await?;
            }
            (Action::Redact, _) => {
                operator.redact_record(&operator.record_at(scope, key, version()?).await?).await?;
            }
            (Action::Free, _) => operator.forget(scope, key, version()?).await?,
            (Action::Dismiss, _) => {
                let is_seen = |signal: &&LateSignal| {
                    signal.key() == key && Row::of_signal(signal).target == *target
                };
                operator
                    .dismiss(signals.iter().find(is_seen).ok_or(OperatorError::Changed)?)
                    .await?;
            }
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(transparent)]
    Operator(#[from] OperatorError),
    #[error("it is too late to cancel this operation")]
    TooLate,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Operator(OperatorError::Changed) => Self::conflict(super::words::CHANGED),
            Refusal::Operator(error) => error.into(),
            Refusal::TooLate => Self::conflict(refusal),
        }
    }
}
