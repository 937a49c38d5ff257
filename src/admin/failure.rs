//! The routes' error answers.

use axum::{
    Json,
    extract::rejection::QueryRejection,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde_json::json;

use crate::operator::OperatorError;

pub(super) struct Failure {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Failure {
    pub(super) fn invalid(cause: impl ToString) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            code: "INVALID_REQUEST",
            message: cause.to_string(),
        }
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
