//! How errors are printed, and the exit codes that they give.

use std::{io, process::ExitCode};

use prost::Message;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::{RpcStatusExt, pb};

use super::print;
use crate::model::escape;

pub const TIMED_OUT: u8 = 124;
const OURS: u8 = 125;
const REFUSED: u8 = 126;
const NOT_FOUND: u8 = 127;

/// An error of the daemon's, or of this program's in the same form.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: String,
    pub message: String,
    pub recoverable: bool,
    advice: Option<String>,
}

impl Failure {
    pub fn of(error: &anyhow::Error) -> Self {
        match (error.downcast_ref::<Self>(), error.downcast_ref::<Status>()) {
            (Some(failure), _) => failure.clone(),
            (_, Some(status)) => status.into(),
            _ => {
                Self { reason: "CLIENT_ERROR".into(), message: format!("{error:#}"), recoverable: false, advice: None }
            }
        }
    }

    pub fn no_daemon(addr: &str, cause: impl std::fmt::Display) -> Self {
        let (message, advice) =
            (format!("no daemon answers at {addr}: {cause}"), "Start one with `sandboxd serve`, or set SANDBOXD_ADDR.");
        Self { reason: "UNAVAILABLE".into(), message, recoverable: true, advice: Some(advice.into()) }
    }

    pub fn json(&self) -> Value {
        json!({ "reason": self.reason, "message": self.message, "recoverable": self.recoverable })
    }

    /// For `run`, whose other codes are the command's.
    pub fn exit_code(&self) -> u8 {
        match self.reason.as_str() {
            "REJECTED"
            | "APPROVAL_EXPIRED"
            | "REVIEW_CHANGED"
            | "FUNCTION_DISABLED"
            | "CREDENTIAL_DETECTED"
            | "AGENT_NOT_ALLOWED"
            | "IMAGE_NOT_APPROVED" => REFUSED,
            "COMMAND_NOT_FOUND" => NOT_FOUND,
            _ => OURS,
        }
    }

    pub fn print(&self) {
        match &self.advice {
            Some(advice) => print::note(format_args!("{} [{}] {}", escape(&self.message), self.reason, escape(advice))),
            None => print::note(print::escape_lines(&self.message)),
        }
    }
}

impl From<pb::Status> for Failure {
    fn from(status: pb::Status) -> Self {
        let mut info =
            status.get_details_error_info().unwrap_or_else(|| tonic_types::ErrorInfo::new("UNKNOWN", "", []));
        let recoverable = info.metadata.get("recoverable").is_some_and(|value| value == "true");
        Self { reason: info.reason, message: status.message, recoverable, advice: info.metadata.remove("advice") }
    }
}

impl From<&Status> for Failure {
    fn from(status: &Status) -> Self {
        match pb::Status::decode(status.details()) {
            Ok(own) if !own.details.is_empty() => own.into(),
            _ if matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal) => {
                let message = format!("lost the connection to the daemon: {}", status.message());
                Self { reason: "UNAVAILABLE".into(), message, recoverable: true, advice: None }
            }
            _ => Self {
                reason: "CLIENT_ERROR".into(),
                message: status.message().into(),
                recoverable: false,
                advice: None,
            },
        }
    }
}

pub fn report(error: &anyhow::Error, as_json: bool, is_run: bool) -> ExitCode {
    // Whoever read our output has had enough, as `head` does.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return (128 + libc::SIGPIPE as u8).into();
    }
    let failure = Failure::of(error);
    match as_json {
        true => drop(print::json(&json!({ "error": failure.json() }))),
        false => failure.print(),
    }
    if is_run { failure.exit_code().into() } else { ExitCode::FAILURE }
}
