//! Ending in good order on Ctrl-C.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Resolves on SIGINT or SIGTERM, which from this call on no longer kill the process.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
