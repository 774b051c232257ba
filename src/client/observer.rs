//! Callbacks through which a client reports waits, progress and skipped files to its user.

use std::fmt::Arguments;

use indicatif::ProgressBar;

use crate::proto::ToolCall;

/// Receives a client's reports. The default methods show nothing.
pub trait Observer: Sync {
    fn note(&self, _text: Arguments) {}

    /// The call is pending, and the client waits for its approval.
    fn waiting(&self, _call: &ToolCall) {}

    /// A progress bar for a transfer of the given size.
    fn progress(&self, _bytes: u64) -> ProgressBar {
        ProgressBar::hidden()
    }
}

pub struct Silent;

impl Observer for Silent {}
