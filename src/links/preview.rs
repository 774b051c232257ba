//! Passes a browser's requests, WebSockets included, to a server in a sandbox. Each has a connection of its own.
//!
//! HTTP is spoken on the node that the browser has reached. If the session is on another, only bytes go there.

use std::io;

use axum::{
    body::Body,
    extract::{Path, Request, State},
    http::{Method, StatusCode},
    response::IntoResponse,
};
use futures::TryStreamExt;
use tokio_util::io::StreamReader;

use super::{Answer, Door, isolation, unknown};
use crate::{
    model::*,
    proxy::{Names, exchange, pipe},
    supervisor::Presented,
};

pub async fn answer(door: &Door, secret: &str, own_origin: &str, request: Request) -> Answer {
    door.within_share(secret, async |presented| {
        let LinkTarget::Port(port) = presented.link.target else { return Err(unknown()) };
        if request.method() == Method::CONNECT
            || isolation::is_from_elsewhere(request.method(), request.headers(), own_origin)
        {
            return Err(Reason::PermissionDenied.because("only a preview's own pages can send it this request").into());
        }
        let (to_server, inbound) = pipe();
        let inbound = Body::from_stream(inbound);
        let opened = match door.owner(&presented.link).await? {
            None => connect(presented, inbound).await?,
            Some((peers, node)) => {
                let asking = Request::post(format!("/connection/{secret}")).body(inbound).map_err(Error::provider)?;
                peers.send(&node, &presented.maker, asking).await?
            }
        };
        if opened.status() != StatusCode::OK {
            return Ok(opened);
        }
        let from_server = StreamReader::new(opened.into_body().into_data_stream().map_err(io::Error::other));
        let names = Names { public: own_origin, port };
        Ok(exchange(tokio::io::join(from_server, to_server), request, &names).await?)
    })
    .await
}

pub async fn connect_for_node(State(door): State<Door>, Path(secret): Path<String>, inbound: Body) -> Answer {
    connect(door.supervisor.links.present(&secret).await?, inbound).await
}

/// The answer's body is what the server sends.
async fn connect(presented: Presented, inbound: Body) -> Answer {
    let outbound = presented.connect(inbound.into_data_stream().map_err(Error::provider)).await?;
    Ok(Body::from_stream(outbound).into_response())
}
