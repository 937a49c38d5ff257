//! The routes' error answers.

use axum::{
    Json,
    extract::rejection::QueryRejection,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::json;

use crate::operator::OperatorError;

pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    code: &'static str,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn forbidden(code: &'static str, message: &str) -> Self {
        Self { status: StatusCode::FORBIDDEN, code, message: message.into() }
    }

    #[cfg(feature = "console")]
    pub(crate) fn conflict(cause: impl ToString) -> Self {
        Self { status: StatusCode::CONFLICT, code: "RECORD_CHANGED", message: cause.to_string() }
    }

    pub(crate) fn invalid(cause: impl ToString) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            code: "INVALID_REQUEST",
            message: cause.to_string(),
        }
    }

    pub(super) fn too_late() -> Self {
        let message =
            "the operation has ended or will go on, or nobody knows what it did".to_owned();
        Self { status: StatusCode::CONFLICT, code: "TOO_LATE", message }
    }
}

impl From<QueryRejection> for Failure {
    fn from(rejection: QueryRejection) -> Self {
        Self::invalid(rejection.body_text())
    }
}

impl From<OperatorError> for Failure {
    fn from(error: OperatorError) -> Self {
        use OperatorError::*;
        let (status, code) = match error {
            InvalidName(_) | InvalidCursor | WrongReply(_) => return Self::invalid(error),
            NotFound => (StatusCode::NOT_FOUND, "NOT_FOUND"),
            Changed => (StatusCode::CONFLICT, "RECORD_CHANGED"),
            NotUnconfirmed => (StatusCode::CONFLICT, "NOT_UNCONFIRMED"),
            NothingToResume => (StatusCode::CONFLICT, "NOTHING_TO_RESUME"),
            NotSettled => (StatusCode::CONFLICT, "NOT_SETTLED"),
            NoSuchStep(_) => (StatusCode::NOT_FOUND, "NO_SUCH_STEP"),
            StepApplied(_) => (StatusCode::CONFLICT, "STEP_APPLIED"),
            InFlight => (StatusCode::CONFLICT, "IN_FLIGHT"),
            Unreadable(_) => (StatusCode::SERVICE_UNAVAILABLE, "RECORD_UNREADABLE"),
            Store(_) => (StatusCode::SERVICE_UNAVAILABLE, "STORE_UNAVAILABLE"),
        };
        Self { status, code, message: error.to_string() }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = json!({"error": {"code": self.code, "message": self.message}});
        (self.status, Json(body)).into_response()
    }
}
