//! What a caller can do to a command while it runs: write to it, signal it, and resize its terminal.

use std::{os::fd::AsFd, sync::Arc};

use rustix::{process::Signal, termios::Winsize};
use tokio::{io::AsyncWriteExt, net::unix::pipe::Sender, sync::Mutex};
use tokio_util::sync::CancellationToken;

use super::{Caller, Supervisor, guard, session::Session};
use crate::{
    model::*,
    policy::{
        Mode,
        credentials::{WINDOW, find},
    },
    sandbox::Group,
};

const CTRL_D: &[u8] = b"\x04";

pub struct Controls {
    session: Arc<Session>,
    group: Arc<Group>,
    terminal: Option<std::os::fd::OwnedFd>,
    inlet: Mutex<Inlet>,
    /// Fires when the command's first process has ended.
    exited: CancellationToken,
}

#[derive(Default)]
struct Inlet {
    /// Absent once it is closed.
    pipe: Option<Sender>,
    written: u64,
    /// The latest bytes, where a credential may have begun.
    tail: Vec<u8>,
}

impl Controls {
    pub fn new(
        session: &Arc<Session>,
        group: &Arc<Group>,
        pipe: Option<Sender>,
        on_terminal: bool,
        exited: &CancellationToken,
    ) -> Arc<Self> {
        let terminal = pipe.as_ref().filter(|_| on_terminal).and_then(|pipe| pipe.as_fd().try_clone_to_owned().ok());
        let inlet = Mutex::new(Inlet { pipe, ..Inlet::default() });
        Arc::new(Self { session: session.clone(), group: group.clone(), terminal, inlet, exited: exited.clone() })
    }
}

impl Supervisor {
    /// Returns how much has been written in all. Safe to cancel: a repeat goes on from where this stopped.
    pub async fn write_stdin(
        &self,
        caller: &Caller,
        id: &Id,
        offset: Option<u64>,
        data: &[u8],
        eof: bool,
    ) -> Result<u64> {
        let controls = self.controls(caller, id, Command::is_interactive, "open stdin or a terminal").await?;
        let write = async {
            let inlet = &mut *controls.inlet.lock().await;
            let gap = || Error::invalid(format_args!("stdin has got as far as the offset {}", inlet.written));
            let known = inlet.written.checked_sub(offset.unwrap_or(inlet.written)).ok_or_else(gap)?;
            let mut fresh = data.get(known as usize..).unwrap_or_default();
            self.screen_input(&controls.session, &inlet.tail, fresh)?;
            while !fresh.is_empty() {
                let pipe = inlet.pipe.as_mut().ok_or_else(|| Reason::CommandEnded.because("stdin has been closed"))?;
                let taken = pipe
                    .write(fresh)
                    .await
                    .map_err(|_| Reason::CommandEnded.because("the command has closed its stdin"))?;
                inlet.written += taken as u64;
                inlet.tail.extend(fresh.split_off(..taken).unwrap_or_default());
                inlet.tail.drain(..inlet.tail.len().saturating_sub(WINDOW));
            }
            match inlet.pipe.as_mut().filter(|_| eof) {
                Some(terminal) if controls.terminal.is_some() => drop(terminal.write_all(CTRL_D).await),
                Some(_) => inlet.pipe = None,
                None => {}
            }
            Ok(inlet.written)
        };
        controls.exited.run_until_cancelled(write).await.unwrap_or_else(|| Err(ended()))
    }

    pub async fn signal_command(&self, caller: &Caller, id: &Id, number: u32) -> Result<()> {
        let signal = Signal::from_named_raw(number as i32).ok_or_else(|| Error::invalid("a signal is 1 to 31"))?;
        let controls = self.controls(caller, id, |_| true, "a command").await?;
        let change = Change::new(Some(&controls.session.key.org), &caller.principal, "call.signalled", id);
        self.store.audit(change.with("signal", number)).await?;
        Ok(tokio::task::spawn_blocking(move || controls.group.signal(signal)).await?)
    }

    pub async fn resize_terminal(&self, caller: &Caller, id: &Id, size: TerminalSize) -> Result<()> {
        let controls = self.controls(caller, id, |it| matches!(it.stdin, Stdin::Terminal(_)), "a terminal").await?;
        resize(controls.terminal.as_ref().ok_or_else(ended)?, size)
    }

    /// Waits for the command to start. It must be one that `fits`, and so has `what`.
    async fn controls(
        &self,
        caller: &Caller,
        id: &Id,
        fits: fn(&Command) -> bool,
        what: &str,
    ) -> Result<Arc<Controls>> {
        let call = self.call_for(caller, id).await?;
        if !call.current().request.command().is_some_and(fits) {
            return Err(Error::invalid(format_args!("that needs a call with {what}")));
        }
        let mut controls = call.controls.subscribe();
        let present = call.over.run_until_cancelled(controls.wait_for(Option::is_some)).await;
        present.and_then(|found| found.ok()?.clone()).ok_or_else(ended)
    }

    /// Nobody can be asked in the middle of a stream, so only a response of `allow` lets a credential through.
    fn screen_input(&self, session: &Session, tail: &[u8], fresh: &[u8]) -> Result<()> {
        let is_guarded =
            self.config().policy().response(&session.key.org, &FunctionName::RunInteractive).mode != Mode::Enabled;
        // By itself too, since what came before may hide where one begins.
        if let Some(found) = is_guarded.then(|| find(&[tail, fresh].concat()).or_else(|| find(fresh))).flatten() {
            return Err(guard::refusal(&Credential { kind: found.kind.into(), place: "stdin".into() }));
        }
        session.spend_in(fresh.len() as u64, &self.profile(&session.record())?.limits)
    }
}

pub fn resize(terminal: impl AsFd, TerminalSize { rows, columns }: TerminalSize) -> Result<()> {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(terminal, size).map_err(Error::provider)
}

fn ended() -> Error {
    Reason::CommandEnded.because("the command has ended")
}
