//! The function `forward_port`. Its call runs for as long as connections may be made under it.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::{Stream, TryStreamExt};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Submitted, Target},
        sessions::Session,
    },
};

const CHUNK: usize = 64 << 10;
const WHAT_A_LINK_ALLOWS: &str = "whoever has it reaches the port, and its pages can use their browser's network";

/// With `inbound`, makes a connection and returns what the server sends. A pending call comes with nothing.
pub async fn forward_port(
    gate: &Arc<Gate>,
    target: Target<rights::ForwardPort>,
    request: ForwardRequest,
    inbound: Option<impl Stream<Item = Result<Bytes>> + Send + 'static>,
) -> Result<(Arc<ToolCall>, Option<ReceiverStream<Result<Bytes>>>)> {
    let port = request.port;
    let (call, record) = open_forward(gate, target, request).await?;
    match inbound.filter(|_| record.state == CallState::Running) {
        Some(inbound) => Ok((record, Some(connect(call, port, inbound, pending()).await?))),
        None => Ok((record, None)),
    }
}

/// The call, once it is pending or running.
pub(in crate::supervisor) async fn open_forward(
    gate: &Arc<Gate>,
    target: Target<rights::ForwardPort>,
    request: ForwardRequest,
) -> Result<(Submitted, Arc<ToolCall>)> {
    let call = gate.call(target, request).await?;
    let record = call.reached(|call| call.state != CallState::Queued).await?;
    if record.is_finished() { Err(over()) } else { Ok((call, record)) }
}

/// Makes one connection under a running call. It is cut off when that call ends, or when `ended` resolves.
pub(in crate::supervisor) async fn connect(
    call: Submitted,
    port: u16,
    inbound: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ended: impl Future<Output = Error> + Send + 'static,
) -> Result<ReceiverStream<Result<Bytes>>> {
    let loopback = call.loopback_while_running().await?.ok_or_else(over)?;
    let limits = call.profile()?.limits;
    let (server, counted) = loopback.connect(port, limits.connections as usize).await?;

    // A task of its own lets go of the socket when the call ends, however slow the receiver is.
    let (sender, receiver) = mpsc::channel(4);
    tokio::spawn(async move {
        let Ok(last) = sender.clone().reserve_owned().await else { return };
        let carried = tokio::select! {
            carried = carry(call.session(), &limits, server, inbound, &sender) => carried,
            () = call.over() => Err(over()),
            error = ended => Err(error),
        };
        if let Err(error) = carried {
            last.send(Err(error));
        }
        drop(counted);
    });
    Ok(receiver.into())
}

impl Function for ForwardRequest {
    type Right = rights::ForwardPort;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        format!("port {}{}", self.port, if self.is_for_link { ", as a link" } else { "" })
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let duration = self.duration.map(|span| ("duration", humantime::format_duration(span).to_string()));
        let link = self.is_for_link.then(|| ("link", WHAT_A_LINK_ALLOWS.into()));
        [("port", self.port.to_string())].into_iter().chain(duration).chain(link).collect()
    }

    fn timeout(&self) -> Option<Duration> {
        self.duration
    }

    /// Only waits, which keeps the sandbox awake.
    async fn act(call: Admitted<Self>) -> Result<()> {
        let duration = call.request.duration.unwrap_or(call.profile()?.limits.max_command_timeout);
        call.handle().unless_stopped(tokio::time::sleep(duration)).await.map_err(Error::after_start)?;
        call.succeed(|_| {}).await
    }
}

/// Copies in both directions, until the server has finished, or the receiver has gone.
async fn carry(
    session: &Session,
    limits: &Limits,
    mut server: TcpStream,
    inbound: impl Stream<Item = Result<Bytes>>,
    outbound: &mpsc::Sender<Result<Bytes>>,
) -> Result<()> {
    let (mut reader, mut writer) = server.split();
    let inward = async {
        let mut inbound = pin!(inbound);
        while let Some(data) = inbound.try_next().await? {
            session.spend_in(data.len() as u64, limits)?;
            // A server that no longer reads may still have something to say.
            let _ = writer.write_all(&data).await;
        }
        writer.shutdown().await.or(Ok(()))
    };
    let outward = async {
        let mut buffer = BytesMut::with_capacity(CHUNK);
        while reader.read_buf(&mut buffer).await.map_err(|error| Reason::PortClosed.because(error))? > 0 {
            session.spend_out(buffer.len() as u64, limits)?;
            let _ = outbound.send(Ok(buffer.split().freeze())).await;
            buffer.reserve(CHUNK);
        }
        Ok(())
    };
    tokio::select! {
        Err(error) = inward => Err(error),
        ended = outward => ended,
        () = outbound.closed() => Ok(()),
    }
}

fn over() -> Error {
    Reason::Cancelled.because("the forward has ended")
}
