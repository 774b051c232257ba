//! An error as a client sees it.

use std::collections::HashMap;

use prost::Message;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::{RpcStatusExt, pb};

/// An error from the daemon, or a client-side error in the same form.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: String,
    pub message: String,
    pub recoverable: bool,
    pub advice: Option<String>,
    /// The remaining metadata of the error's `ErrorInfo`.
    pub details: HashMap<String, String>,
}

impl Failure {
    pub fn of(error: &anyhow::Error) -> Self {
        match (error.downcast_ref::<Self>(), error.downcast_ref::<Status>()) {
            (Some(failure), _) => failure.clone(),
            (_, Some(status)) => status.into(),
            _ => Self {
                reason: "CLIENT_ERROR".into(),
                message: format!("{error:#}"),
                recoverable: false,
                advice: None,
                details: HashMap::new(),
            },
        }
    }

    pub fn no_daemon(addr: &str, cause: impl std::fmt::Display) -> Self {
        let message = format!("no daemon answers at {addr}: {cause}");
        let advice = "Start one with `sandboxd serve`, or set SANDBOXD_ADDR.";
        Self {
            reason: "UNAVAILABLE".into(),
            message,
            recoverable: true,
            advice: Some(advice.into()),
            details: HashMap::new(),
        }
    }

    pub fn invalid(problem: impl std::fmt::Display) -> Self {
        (&Status::from(crate::model::Error::invalid(problem))).into()
    }

    pub fn json(&self) -> Value {
        json!({ "reason": self.reason, "message": self.message, "recoverable": self.recoverable })
    }
}

impl From<pb::Status> for Failure {
    fn from(status: pb::Status) -> Self {
        let mut info =
            status.get_details_error_info().unwrap_or_else(|| tonic_types::ErrorInfo::new("UNKNOWN", "", []));
        let recoverable = info.metadata.get("recoverable").is_some_and(|value| value == "true");
        Self {
            reason: info.reason,
            message: status.message,
            recoverable,
            advice: info.metadata.remove("advice"),
            details: info.metadata,
        }
    }
}

impl From<&Status> for Failure {
    fn from(status: &Status) -> Self {
        match pb::Status::decode(status.details()) {
            Ok(own) if !own.details.is_empty() => own.into(),
            _ if matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal) => {
                let message = format!("lost the connection to the daemon: {}", status.message());
                Self { reason: "UNAVAILABLE".into(), message, recoverable: true, advice: None, details: HashMap::new() }
            }
            _ => Self {
                reason: "CLIENT_ERROR".into(),
                message: status.message().into(),
                recoverable: false,
                advice: None,
                details: HashMap::new(),
            },
        }
    }
}
