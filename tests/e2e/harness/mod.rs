//! Starts daemons, and talks to them.

mod daemon;
mod host;
mod undo;
mod workspace;

use std::time::{Duration, Instant};

pub use daemon::*;
pub use host::*;
pub use sandboxd::proto::*;
use tonic::Status;
use tonic_types::{RpcStatusExt, StatusExt};
pub use workspace::*;

/// Lets commands run without a pause. It ends in an open `[functions]` table.
pub const ENABLED: &str = "[functions]\nrun_command = 'enabled'\nreset_workspace = 'enabled'\n";
/// Long enough for an emulated machine. Only a failing test waits for it.
pub const PATIENCE: Duration = Duration::from_secs(240);

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Polls until the condition holds.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The reason for which a request was refused.
#[track_caller]
pub fn reason<T>(outcome: Result<T, Status>) -> String {
    refusal(outcome).reason
}

#[track_caller]
pub fn refusal<T>(outcome: Result<T, Status>) -> tonic_types::ErrorInfo {
    let Err(status) = outcome else { panic!("it was not refused") };
    status.get_details_error_info().unwrap_or_else(|| panic!("no ErrorInfo in {status:?}"))
}

#[track_caller]
pub fn error_of(call: &ToolCall) -> tonic_types::ErrorInfo {
    call.error.as_ref().and_then(|error| error.get_details_error_info()).expect("the call has no error")
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Put together here, so that no scanner takes the tests for a leak.
pub fn fake_token() -> String {
    format!("ghp_{}", "Zq7".repeat(12))
}

pub fn opening(org: &str, agent: &str, user: &str, conversation: &str) -> OpenSessionRequest {
    let [org, agent, user, conversation] = [org, agent, user, conversation].map(String::from);
    OpenSessionRequest { org, agent, user, conversation, ..Default::default() }
}
