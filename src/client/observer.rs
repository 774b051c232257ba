//! How a client tells its user of a wait, of progress, or of something that it has skipped.

use std::fmt::Arguments;

use indicatif::ProgressBar;

use crate::proto::ToolCall;

/// By default nothing is told.
pub trait Observer: Sync {
    fn note(&self, _text: Arguments) {}

    /// The call is pending, and the client waits for its approval.
    fn waiting(&self, _call: &ToolCall) {}

    /// For a transfer of so many bytes.
    fn progress(&self, _bytes: u64) -> ProgressBar {
        ProgressBar::hidden()
    }
}

pub struct Silent;

impl Observer for Silent {}
