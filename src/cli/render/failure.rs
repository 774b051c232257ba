//! How errors are printed, and the exit codes that they give.

use std::{io, process::ExitCode};

use serde_json::json;

use super::print;
use crate::{client::Failure, model::escape};

pub const TIMED_OUT: u8 = 124;
const OURS: u8 = 125;
const REFUSED: u8 = 126;
const NOT_FOUND: u8 = 127;

impl Failure {
    /// The exit code that `run` gives for this failure. Its other exit codes are the command's own.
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

pub fn report(error: &anyhow::Error, as_json: bool, is_run: bool) -> ExitCode {
    // The reader of our output has closed the pipe, as `head` does.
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
