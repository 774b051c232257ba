//! Converts errors to `google.rpc.Status`, which is used both in gRPC trailers and in call records.

use std::collections::HashMap;

use bytes::Bytes;
use hyper::body::Frame;
use prost::Message;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::model::{Error, Reason};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mut metadata: HashMap<_, _> = error.details.clone().into_iter().collect();
        metadata.extend([
            ("recoverable".into(), error.recoverable().to_string()),
            ("started".into(), error.started.to_string()),
            ("retry".into(), error.retry().to_string()),
            ("advice".into(), error.advice().into()),
        ]);
        let mut details = ErrorDetails::with_error_info(error.reason.to_string(), "sandboxd", metadata);
        if error.retry_after.is_some() {
            details.set_retry_info(error.retry_after);
        }
        Self::with_error_details(code(error.reason), error.message, details)
    }
}

/// The last frame of a response that fails after it has begun.
pub fn as_trailers(error: Error) -> Frame<Bytes> {
    let mut trailers = http::HeaderMap::new();
    let _ = Status::from(error).add_header(&mut trailers);
    Frame::trailers(trailers)
}

pub fn in_record(error: &Error) -> tonic_types::pb::Status {
    tonic_types::pb::Status::decode(Status::from(error.clone()).details()).unwrap_or_default()
}

fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidArgument => Code::InvalidArgument,
        Unauthenticated => Code::Unauthenticated,
        UnknownRpc => Code::Unimplemented,
        AuditBroken => Code::DataLoss,
        NotFound | SessionNotFound | CallNotFound | FileNotFound | CommandNotFound => Code::NotFound,
        RequestIdReused | FileExists => Code::AlreadyExists,
        PermissionDenied | AgentNotAllowed | CredentialDetected | FunctionDisabled | Rejected | FileAccessDenied => {
            Code::PermissionDenied
        }
        SessionMismatch | SessionRetired | SessionPaused | ConversationDeleted | WorkspaceReset | AlreadyDecided
        | IsADirectory | NotADirectory | NotARegularFile | ApprovalExpired | ImageNotApproved | CommandEnded
        | PortClosed | ToolFailed => Code::FailedPrecondition,
        ReviewChanged | FileChanged | Interrupted | Cancelled | PartialPublish => Code::Aborted,
        ConcurrencyLimit | TransferLimit | DiskLimit => Code::ResourceExhausted,
        ProviderError | Draining => Code::Unavailable,
    }
}
