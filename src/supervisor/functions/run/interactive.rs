//! What a caller can do to a command while it runs: write to it, signal it, and resize its terminal.

use std::{os::fd::AsFd, sync::Arc};

use rustix::{process::Signal, termios::Winsize};
use tokio::{io::AsyncWriteExt, net::unix::pipe::Sender, sync::Mutex};
use tokio_util::sync::CancellationToken;

use crate::{
    model::*,
    policy::{
        Mode,
        credentials::{WINDOW, find_all},
        guard,
    },
    resources::Work,
    sandbox::Group,
    supervisor::{
        access::{Authorized, Caller, rights},
        gate::{Admission, Gate, findings_for, weigh_credentials},
        sessions::Session,
        shared::Shared,
    },
};

const CTRL_D: &[u8] = b"\x04";

/// What a running command hands over, for the requests that control it.
pub struct Controls {
    shared: Arc<Shared>,
    session: Arc<Session>,
    group: Arc<Group>,
    terminal: Option<std::os::fd::OwnedFd>,
    stdin: Mutex<OpenStdin>,
    /// Fires when the command's first process has ended.
    exited: CancellationToken,
}

#[derive(Default)]
struct OpenStdin {
    /// Absent once it is closed.
    pipe: Option<Sender>,
    written: u64,
    /// The last bytes written, kept to detect a credential that spans two writes.
    tail: Vec<u8>,
}

impl Controls {
    pub fn new(
        call: &Admission,
        group: &Arc<Group>,
        pipe: Option<Sender>,
        on_terminal: bool,
        exited: &CancellationToken,
    ) -> Self {
        let terminal = pipe.as_ref().filter(|_| on_terminal).and_then(|pipe| pipe.as_fd().try_clone_to_owned().ok());
        let stdin = Mutex::new(OpenStdin { pipe, ..OpenStdin::default() });
        Self {
            shared: call.shared().clone(),
            session: call.session().clone(),
            group: group.clone(),
            terminal,
            stdin,
            exited: exited.clone(),
        }
    }

    /// Scans new input for credentials, and charges it to the transfer budget. A stream cannot pause for approval, so a
    /// credential passes only if it is waived, or policy says `allow`.
    async fn screen_input(&self, tail: &[u8], fresh: &[u8]) -> Result<()> {
        let function = FunctionName::RunInteractive;
        let session = self.session.record();
        let mut findings = findings_for(&self.shared, &session.key.org);
        // The new bytes are also scanned alone, since earlier bytes may hide the start of a credential.
        for text in [&[tail, fresh].concat(), fresh] {
            findings.add_value(find_all(text), || "stdin".into());
        }
        let weighed = weigh_credentials(&self.shared, &session, &function, findings).await?;
        if let Some(credential) = Credential::deciding(&weighed.credentials)
            && self.shared.config().policy().response(&session.key.org, &function, credential.certainty).mode
                != Mode::Enabled
        {
            return Err(guard::refusal(credential));
        }
        self.session.spend_in(fresh.len() as u64, &self.shared.profile(&session)?.limits)
    }
}

/// Returns how much has been written in all. Safe to cancel: a repeat goes on from where this stopped.
pub async fn write_stdin(
    gate: &Gate,
    caller: &Authorized<rights::WriteStdin>,
    id: &Id,
    offset: Option<u64>,
    data: &[u8],
    eof: bool,
) -> Result<u64> {
    let controls = controls_of(gate, caller, id, Command::is_interactive, "open stdin or a terminal").await?;
    let write = async {
        let stdin = &mut *controls.stdin.lock().await;
        let gap = || Error::invalid(format_args!("stdin has got as far as the offset {}", stdin.written));
        let known = stdin.written.checked_sub(offset.unwrap_or(stdin.written)).ok_or_else(gap)?;
        let mut fresh = data.get(known as usize..).unwrap_or_default();
        controls.screen_input(&stdin.tail, fresh).await?;
        while !fresh.is_empty() {
            let pipe = stdin.pipe.as_mut().ok_or_else(|| Reason::CommandEnded.because("stdin has been closed"))?;
            let taken = pipe
                .write(fresh)
                .await
                .map_err(|_| Reason::CommandEnded.because("the command has closed its stdin"))?;
            stdin.written += taken as u64;
            stdin.tail.extend(fresh.split_off(..taken).unwrap_or_default());
            stdin.tail.drain(..stdin.tail.len().saturating_sub(WINDOW));
        }
        match stdin.pipe.as_mut().filter(|_| eof) {
            Some(terminal) if controls.terminal.is_some() => drop(terminal.write_all(CTRL_D).await),
            Some(_) => stdin.pipe = None,
            None => {}
        }
        Ok(stdin.written)
    };
    controls.exited.run_until_cancelled(write).await.unwrap_or_else(|| Err(ended()))
}

pub async fn signal_command(
    gate: &Gate,
    caller: &Authorized<rights::SignalCommand>,
    id: &Id,
    number: u32,
) -> Result<()> {
    let signal = Signal::from_named_raw(number as i32).ok_or_else(|| Error::invalid("a signal is 1 to 31"))?;
    let controls = controls_of(gate, caller, id, |_| true, "a command").await?;
    let change = Change::new(Some(&controls.session.key.org), &caller.principal(), "call.signalled", id);
    controls.shared.store.audit(change.with("signal", number)).await?;
    let group = controls.group.clone();
    controls.session.account.run(Work::Short, move || group.signal(signal)).await
}

pub async fn resize_terminal(
    gate: &Gate,
    caller: &Authorized<rights::ResizeTerminal>,
    id: &Id,
    size: TerminalSize,
) -> Result<()> {
    let controls = controls_of(gate, caller, id, |it| matches!(it.stdin, Stdin::Terminal(_)), "a terminal").await?;
    resize(controls.terminal.as_ref().ok_or_else(ended)?, size)
}

/// Waits for the command to start. `fits` checks that it has what the request needs, and `what` names that.
async fn controls_of(
    gate: &Gate,
    caller: &Caller,
    id: &Id,
    fits: fn(&Command) -> bool,
    what: &str,
) -> Result<Arc<Controls>> {
    let call = gate.calls().find_for(caller, id).await?;
    if !call.current().request.command().is_some_and(fits) {
        return Err(Error::invalid(format_args!("that needs a call with {what}")));
    }
    call.await_handover().await.ok_or_else(ended)
}

pub fn resize(terminal: impl AsFd, TerminalSize { rows, columns }: TerminalSize) -> Result<()> {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(terminal, size).map_err(Error::provider)
}

fn ended() -> Error {
    Reason::CommandEnded.because("the command has ended")
}
