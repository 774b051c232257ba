//! The function `forward_port`. Its call runs for as long as connections may be made under it.

use std::{pin::pin, sync::Arc, time::Duration};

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
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
        sessions::Session,
    },
};

const CHUNK: usize = 64 << 10;

/// With `inbound`, makes a connection and returns what the server sends. A pending call comes with nothing.
pub async fn forward_port(
    gate: &Arc<Gate>,
    target: Target<rights::ForwardPort>,
    request: ForwardRequest,
    inbound: Option<impl Stream<Item = Result<Bytes>> + Send + 'static>,
) -> Result<(Arc<ToolCall>, Option<ReceiverStream<Result<Bytes>>>)> {
    let call = gate.call(target, request.clone()).await?;
    let record = call.reached(|call| call.state != CallState::Queued).await?;
    let inbound = match (record.state, inbound) {
        (CallState::Finished, _) => return Err(over()),
        (CallState::Running, Some(inbound)) => inbound,
        _ => return Ok((record, None)),
    };
    let loopback = call.loopback_while_running().await?.ok_or_else(over)?;
    let limits = call.profile()?.limits;
    let (server, counted) = loopback.connect(request.port, limits.connections as usize).await?;

    // A task of its own lets go of the socket when the call ends, however slow the receiver is.
    let (sender, receiver) = mpsc::channel(4);
    tokio::spawn(async move {
        let Ok(last) = sender.clone().reserve_owned().await else { return };
        let carried = call.unless_over(carry(call.session(), &limits, server, inbound, &sender)).await;
        if let Err(error) = carried.unwrap_or_else(|| Err(over())) {
            last.send(Err(error));
        }
        drop(counted);
    });
    Ok((record, Some(receiver.into())))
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
        format!("port {}", self.port)
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let duration = self.duration.map(|span| ("duration", humantime::format_duration(span).to_string()));
        [("port", self.port.to_string())].into_iter().chain(duration).collect()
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
