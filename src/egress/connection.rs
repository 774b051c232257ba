//! Relays one outbound TCP connection, and checks the names that its client gives inside it.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};

use super::{
    authority,
    failure::Failure,
    gateway::Passage,
    http::{self, RELAY_BUFFER, Rewrite},
    sniff::{Opening, classify},
};
use crate::{model::DenialReason, policy::masking::mask};

/// The longest TLS hello or first line that is held to be inspected.
const MAX_OPENING: usize = 64 << 10;
/// How long bytes that might become TLS or HTTP are held back. A protocol that is neither may be waiting for a reply.
const SNIFF_TIMEOUT: Duration = Duration::from_millis(250);

pub async fn carry(
    passage: &Passage,
    client: &mut TcpStream,
    (mut server, for_proxy): (TcpStream, Option<Rewrite>),
) -> Result<(), Failure> {
    let &Passage { ref gateway, ref host, port, .. } = passage;
    if gateway.denials.may_log() {
        tracing::info!(host = &*mask(&host.to_string()), port, address = %server.peer_addr()?.ip(), "network allowed");
    }
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    // Always parse this as HTTP: the proxy would treat any unchecked request as the daemon's own.
    if for_proxy.is_some() {
        return http::carry(passage, rewound(client, Vec::new())?, server, for_proxy).await;
    }
    let (opening, held) = read_opening(client, &mut server).await?;
    let policy = (gateway.policy)();
    let gets_secrets = || policy.secrets.values().any(|secret| secret.is_for(host, port));
    match opening {
        Opening::Http => return http::carry(passage, rewound(client, held)?, server, None).await,
        Opening::Tls(Some(name)) if name.parse().as_ref() == Ok(host) && gets_secrets() => {
            let name = host.to_string();
            let server = authority::verify(server, &name, &policy.network).await.map_err(|error| {
                match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(_)) => passage.refused(DenialReason::UntrustedServer).into(),
                    _ => Failure::Io(error),
                }
            })?;
            let client = gateway.authority.acceptor(&name)?.accept(rewound(client, held)?).await?;
            return http::carry(passage, client, server, Some(Rewrite::Secrets(host.clone()))).await;
        }
        Opening::Tls(Some(name)) => passage.check_claim(&name, DenialReason::SniMismatch)?,
        Opening::Tls(None) | Opening::Opaque => {}
        Opening::PartialTls | Opening::BrokenTls | Opening::Unsure => {
            return Err(passage.refused(DenialReason::Malformed).into());
        }
    }
    server.write_all(&held).await?;
    tokio::io::copy_bidirectional_with_sizes(client, &mut server, RELAY_BUFFER, RELAY_BUFFER).await?;
    Ok(())
}

/// Reads until the client's protocol is known, and returns it with the bytes not yet sent to the server. Meanwhile the
/// server's bytes are relayed, since in some protocols the server speaks first.
async fn read_opening(client: &mut TcpStream, server: &mut TcpStream) -> io::Result<(Opening, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(2048);
    let mut forwarded = 0;
    let mut opening = Opening::Unsure;
    let mut greeting = [0; 1024];
    let mut server_open = true;
    while matches!(opening, Opening::Unsure | Opening::PartialTls) && bytes.len() < MAX_OPENING {
        let hesitating = opening == Opening::Unsure && forwarded < bytes.len();
        tokio::select! {
            read = client.read_buf(&mut bytes) => opening = match read? {
                0 if opening == Opening::Unsure => Opening::Opaque,
                0 => Opening::BrokenTls,
                _ => classify(&bytes),
            },
            read = server.read(&mut greeting), if server_open => match read? {
                0 => {
                    server_open = false;
                    client.shutdown().await?;
                }
                length => client.write_all(&greeting[..length]).await?,
            },
            () = sleep(SNIFF_TIMEOUT), if hesitating => {
                server.write_all(&bytes[forwarded..]).await?;
                forwarded = bytes.len();
            }
        }
    }
    // A request whose start the server already has can no longer be checked and passed on whole.
    if opening == Opening::Http && forwarded > 0 {
        opening = Opening::Unsure;
    }
    Ok((opening, bytes.split_off(forwarded)))
}

/// The client's stream with `held` replayed first, on a duplicate of its socket.
fn rewound(client: &TcpStream, held: Vec<u8>) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
    let client = std::net::TcpStream::from(std::os::fd::AsFd::as_fd(client).try_clone_to_owned()?);
    let (reader, writer) = TcpStream::from_std(client)?.into_split();
    Ok(tokio::io::join(io::Cursor::new(held).chain(reader), writer))
}
