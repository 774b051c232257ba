//! A command's stdout and stderr, on their way to its logs.

use tokio::net::unix::pipe::Receiver;
use tokio_util::sync::CancellationToken;

use super::ending::out_of_room;
use crate::{
    model::*,
    resources::Account,
    supervisor::{
        gate::{OutputLog, OutputPipe},
        sessions::CallHandle,
    },
};

pub struct Streams {
    pipes: [OutputPipe; 2],
    logs: [OutputLog; 2],
}

impl Streams {
    pub fn new(account: &Account, pipes: [Receiver; 2], logs: [OutputLog; 2], is_terminal: bool) -> Self {
        Self { pipes: pipes.map(|pipe| OutputPipe::new(pipe, account.clone(), is_terminal)), logs }
    }

    pub fn extents(&self) -> [OutputExtent; 2] {
        self.logs.each_ref().map(OutputLog::extent)
    }

    /// Keeps all that is written until `ended`. After a failure, which `on_failure` hears of at once, it drops the rest.
    pub async fn keep(&mut self, ended: &CancellationToken, on_failure: impl Fn(&Error)) -> Result<()> {
        let [stdout, stderr] = &self.pipes;
        let [stdout_log, stderr_log] = &mut self.logs;
        let (stdout, stderr) =
            tokio::join!(stdout_log.keep(stdout, ended, &on_failure), stderr_log.keep(stderr, ended, &on_failure),);
        stdout.and(stderr)
    }

    /// Like `keep`, but the call is stopped if there is no room for its output.
    pub async fn keep_or_stop(&mut self, call: &CallHandle, ended: &CancellationToken) -> Result<()> {
        let stop_if_full = |error: &Error| {
            if error.is_about_storage() {
                call.stop(out_of_room(error.clone()));
            }
        };
        let kept = self.keep(ended, stop_if_full).await;
        kept.map_err(|error| if error.is_about_storage() { out_of_room(error) } else { error })
    }

    pub fn have_more(&self) -> bool {
        self.pipes.iter().any(OutputPipe::has_data)
    }
}
