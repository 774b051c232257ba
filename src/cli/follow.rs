//! Following a call and its output to the end.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use super::render::{failure::TIMED_OUT, print};
use crate::{
    client::{Client, Failure},
    proto::{call_event::Event, *},
};

/// How long to keep reconnecting to a daemon that went away after it had accepted the call.
const RECONNECT_FOR: Duration = Duration::from_secs(30);

/// What to follow: a new request, or an existing call's id. Either can be sent again if the stream breaks.
pub enum Source {
    Request(Box<RunCommandRequest>),
    Call(String),
}

/// Where a command's output goes: to our own streams, or into memory for JSON.
#[derive(Default)]
pub struct Sink {
    pub collect: bool,
    pub escape: bool,
    pub offsets: [u64; 2],
    pub kept: [Vec<u8>; 2],
}

impl Sink {
    pub fn write(&mut self, output: &Output) -> io::Result<()> {
        let at = usize::from(output.stream() == OutputStream::Stderr);
        self.offsets[at] = output.offset + output.data.len() as u64;
        if self.collect {
            self.kept[at].extend(&output.data);
            return Ok(());
        }
        if output.skipped > 0 {
            print::note(format_args!("{} of {} are not kept", print::size(output.skipped), ["stdout", "stderr"][at]));
        }
        let mut stdout = io::stdout();
        let mut stderr = io::stderr();
        let (stream, is_terminal): (&mut dyn Write, _) = match at {
            0 => (&mut stdout, io::stdout().is_terminal()),
            _ => (&mut stderr, io::stderr().is_terminal()),
        };
        match self.escape && is_terminal {
            true => stream.write_all(print::escape_lines(&String::from_utf8_lossy(&output.data)).as_bytes())?,
            false => stream.write_all(&output.data)?,
        }
        stream.flush()
    }

    pub fn collected(&self) -> [String; 2] {
        self.kept.each_ref().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }
}

/// Returns the finished call. `on_state` hears of each state before that.
pub async fn follow(
    client: &Client,
    source: Source,
    sink: &mut Sink,
    mut on_state: impl FnMut(&ToolCall),
) -> Result<ToolCall> {
    let mut is_known = false;
    let mut lost_at = None;
    loop {
        let [stdout_offset, stderr_offset] = sink.offsets;
        let attempt = async {
            let mut events = match &source {
                Source::Request(request) => {
                    client
                        .sandbox()
                        .run_command(RunCommandRequest { stdout_offset, stderr_offset, ..*request.clone() })
                        .await?
                }
                Source::Call(id) => {
                    client
                        .calls()
                        .watch_tool_call(WatchToolCallRequest {
                            id: id.clone(),
                            stdout_offset,
                            stderr_offset,
                            ..Default::default()
                        })
                        .await?
                }
            };
            while let Some(event) = events.get_mut().message().await?.and_then(|event| event.event) {
                is_known = true;
                lost_at = None;
                match event {
                    Event::Output(output) => sink.write(&output)?,
                    Event::Call(call) if call.state() == CallState::Finished => return Ok(*call),
                    Event::Call(call) => on_state(&call),
                }
            }
            bail!("the stream ended before the call did")
        };
        match attempt.await {
            Err(error) if is_known && Failure::of(&error).recoverable => {
                if lost_at.get_or_insert_with(Instant::now).elapsed() > RECONNECT_FOR {
                    return Err(error);
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            other => return other,
        }
    }
}

pub fn exit_code(call: &ToolCall, result: &CommandResult) -> u8 {
    match (call.outcome(), result.signal) {
        (Outcome::TimedOut, _) => TIMED_OUT,
        (_, Some(signal)) => 128 + signal as u8,
        _ => result.exit_code() as u8,
    }
}
