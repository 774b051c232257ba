//! `sandboxd forward`.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};
use tokio_util::io::ReaderStream;

use super::links;
use crate::{
    cli::{
        follow::{Sink, Source, follow},
        interruption::interruption,
        options::{Conversation, Global},
        render::print,
    },
    client::{Client, Failure, new_request_id},
    proto::*,
};

#[derive(Args)]
pub struct Forward {
    #[command(flatten)]
    whose: Conversation,
    /// The server's port in the workspace
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Where to listen here; whoever reaches it reaches the server [default: 127.0.0.1:PORT]
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    /// Print a link that the daemon serves, and exit
    #[arg(long, conflicts_with = "listen")]
    link: bool,
    /// For how long [default: the profile's longest timeout]
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
}

impl Forward {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        if self.link {
            let workspace = client.open(self.whose.opening()).await?;
            return links::make(global, &workspace, create_link_request::Target::Port(self.port.into()), self.duration)
                .await;
        }
        let interrupted = interruption()?;
        let address = self.listen.unwrap_or(([127, 0, 0, 1], self.port).into());
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("listen on {address}; see --listen"))?;
        let session = client.open(self.whose.opening()).await?.session;
        let duration = self.duration.map(TryInto::try_into).transpose()?;
        let request = ForwardPortRequest {
            session,
            request_id: new_request_id(),
            port: self.port.into(),
            duration,
            ..Default::default()
        };
        let opening = stream::iter([ForwardPortRequest { open_only: true, ..request.clone() }]);
        let first = client.sandbox().forward_port(opening).await?.into_inner().message().await?;
        let id = first.and_then(|first| first.call).context("the daemon's answer has no call")?.id;

        let address = listener.local_addr()?;
        let mut sink = Sink::default();
        let on_state = |call: &ToolCall| match call.state() {
            CallState::Pending => print::waiting(call),
            CallState::Running if global.json => drop(print::line(json!({ "id": call.id, "address": address }))),
            CallState::Running => {
                drop(print::line(format_args!("http://{address} leads to port {}; Ctrl-C ends it", self.port)))
            }
            _ => {}
        };
        tokio::select! {
            ended = follow(&client, Source::Call(id.clone()), &mut sink, on_state) => {
                ended?.error.map_or(Ok(()), |error| Err(Failure::from(error).into()))
            }
            failed = accept(&client, &listener, &request) => failed,
            () = interrupted => Ok(client.calls().cancel_tool_call(CancelToolCallRequest { id, ..Default::default() }).await.map(drop)?),
        }
    }
}

async fn accept(client: &Client, listener: &TcpListener, request: &ForwardPortRequest) -> Result<()> {
    loop {
        let connection = listener.accept().await?.0;
        let client = client.clone();
        let request = request.clone();
        tokio::spawn(async move {
            carry(client, request, connection).await.inspect_err(|error| Failure::of(error).print())
        });
    }
}

async fn carry(client: Client, first: ForwardPortRequest, connection: TcpStream) -> Result<()> {
    connection.set_nodelay(true)?;
    let (reader, mut writer) = connection.into_split();
    let chunks = tokio_stream::StreamExt::map_while(ReaderStream::with_capacity(reader, 64 << 10), Result::ok);
    let messages = stream::iter([first]).chain(chunks.map(|data| ForwardPortRequest { data, ..Default::default() }));
    let mut answers = client.sandbox().forward_port(messages).await?.into_inner();
    // It is not an error if the local client, such as a browser, hangs up.
    while let Some(answer) = answers.message().await?
        && writer.write_all(&answer.data).await.is_ok()
    {}
    Ok(())
}
