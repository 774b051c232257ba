//! An error, in each of the forms in which E2B's SDKs turn one into the right exception.

use std::fmt::Display;

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use super::body::json_response;
use crate::client::Failure;

pub type Answer<T = Response> = Result<T, Problem>;

#[derive(Debug)]
pub struct Problem {
    pub kind: Kind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Invalid,
    /// A path goes through something that is no folder.
    NotAFolder,
    Unauthenticated,
    /// Policy or an approver has said no.
    Refused,
    NotFound,
    Exists,
    Conflict,
    /// A limit that waiting may lift.
    Busy,
    NoSpace,
    Late,
    NotOffered,
    /// The sandbox was killed, has lost its files, or never existed.
    Gone,
    Paused,
    PortClosed,
    /// Nothing was done, and the request can be sent again.
    Unavailable,
    Failed,
}

impl Kind {
    pub fn because(self, message: impl Display) -> Problem {
        Problem { kind: self, message: message.to_string() }
    }

    /// Its HTTP status, and its code in the Connect protocol.
    fn codes(self) -> (u16, &'static str) {
        match self {
            Self::Invalid | Self::NotAFolder => (400, "invalid_argument"),
            Self::Unauthenticated => (401, "unauthenticated"),
            Self::Refused => (403, "permission_denied"),
            Self::NotFound => (404, "not_found"),
            Self::Late => (408, "deadline_exceeded"),
            Self::Exists => (409, "already_exists"),
            Self::Conflict => (409, "aborted"),
            Self::Busy => (429, "resource_exhausted"),
            Self::Failed => (500, "internal"),
            Self::NotOffered => (501, "unimplemented"),
            Self::Gone | Self::Paused | Self::PortClosed => (502, "unavailable"),
            Self::Unavailable => (503, "unavailable"),
            Self::NoSpace => (507, "failed_precondition"),
        }
    }
}

pub fn not_offered(what: impl Display) -> Problem {
    Kind::NotOffered.because(format_args!("sandboxd does not offer {what}"))
}

impl Problem {
    /// As an answer about sandboxes.
    pub fn of_control(self) -> Response {
        let kind = match self.kind {
            Kind::Gone => Kind::NotFound,
            Kind::Paused => Kind::Conflict,
            kind => kind,
        };
        let should_retry = [("should-retry", (kind == Kind::Unavailable).to_string())];
        (should_retry, Self { kind, ..self }.of_sandbox()).into_response()
    }

    /// As an answer from a sandbox, in plain HTTP.
    pub fn of_sandbox(self) -> Response {
        (self.status(), json_response(&self.in_http())).into_response()
    }

    /// As the answer to an RPC that has one response.
    pub fn of_rpc(self) -> Response {
        (self.status(), json_response(&self.in_connect())).into_response()
    }

    pub fn in_http(&self) -> Value {
        json!({ "code": self.status().as_u16(), "message": self.text() })
    }

    pub fn in_connect(&self) -> Value {
        json!({ "code": self.kind.codes().1, "message": self.text() })
    }

    fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.kind.codes().0).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    /// The SDKs look for these words.
    fn text(&self) -> String {
        match self.kind {
            Kind::Gone | Kind::Paused => format!("The sandbox was not found: {}", self.message),
            Kind::PortClosed => format!("The sandbox is running but the port is not open: {}", self.message),
            _ => self.message.clone(),
        }
    }
}

impl From<Failure> for Problem {
    fn from(Failure { reason, message, recoverable, advice, details }: Failure) -> Self {
        let has_started = details.get("started").is_some_and(|started| started == "true");
        let kind = match &*reason {
            "INVALID_ARGUMENT" | "IS_A_DIRECTORY" | "NOT_A_REGULAR_FILE" | "COMMAND_NOT_FOUND" => Kind::Invalid,
            "NOT_A_DIRECTORY" => Kind::NotAFolder,
            "UNAUTHENTICATED" => Kind::Unauthenticated,
            "PERMISSION_DENIED" | "AGENT_NOT_ALLOWED" | "FILE_ACCESS_DENIED" | "IMAGE_NOT_APPROVED" => Kind::Refused,
            "FUNCTION_DISABLED" | "CREDENTIAL_DETECTED" | "REJECTED" | "REVIEW_CHANGED" => {
                return Kind::Refused.because(format_args!("{message}. {}", advice.unwrap_or_default()));
            }
            "NOT_FOUND" | "FILE_NOT_FOUND" | "CALL_NOT_FOUND" | "COMMAND_ENDED" => Kind::NotFound,
            "FILE_EXISTS" => Kind::Exists,
            "SESSION_MISMATCH" | "FILE_CHANGED" | "CANCELLED" => Kind::Conflict,
            "CONCURRENCY_LIMIT" | "TRANSFER_LIMIT" => Kind::Busy,
            "DISK_LIMIT" => Kind::NoSpace,
            "APPROVAL_EXPIRED" => Kind::Late,
            "SESSION_NOT_FOUND" | "SESSION_RETIRED" | "CONVERSATION_DELETED" | "WORKSPACE_RESET" => Kind::Gone,
            "SESSION_PAUSED" => Kind::Paused,
            "PORT_CLOSED" => Kind::PortClosed,
            _ if recoverable && !has_started => Kind::Unavailable,
            _ => Kind::Failed,
        };
        kind.because(message)
    }
}

impl From<tonic::Status> for Problem {
    fn from(status: tonic::Status) -> Self {
        Failure::from(&status).into()
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        Failure::of(&error).into()
    }
}

impl From<crate::model::Error> for Problem {
    fn from(error: crate::model::Error) -> Self {
        tonic::Status::from(error).into()
    }
}

/// The error of a request with a sandbox's own token, which has gone with its sandbox if the daemon does not know it.
pub fn with_session_token(status: tonic::Status) -> Problem {
    match Failure::from(&status) {
        failure if failure.details.get("token").is_some_and(|token| token == "unknown") => {
            Kind::Gone.because("it has ended, or this request lacks its token")
        }
        failure => failure.into(),
    }
}
