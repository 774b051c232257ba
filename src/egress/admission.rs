//! Takes each connection that a sandbox opens, checks it against the allowlist, and joins it to its server.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::Instrument;

use super::{
    connection::carry,
    dial::dial,
    failure::Failure,
    gateway::{Gateway, Passage, Policy},
    handshake::Handshakes,
    syn::{Flow, Syn},
};
use crate::{
    model::DenialReason,
    policy::{Host, masking::mask},
    resources::Pace,
    sandbox::Socket,
};

/// How long a released handshake has to complete. It does so at once, unless its client has given up.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

struct Connections {
    gateway: Arc<Gateway>,
    tasks: JoinSet<()>,
    /// Each connection whose handshake is held or under way.
    awaited: HashMap<Flow, Awaited>,
}

struct Awaited {
    /// Where to send its client.
    sender: oneshot::Sender<TcpStream>,
    is_released: Arc<AtomicBool>,
}

/// The sandbox's end of a connection. Dropping it refuses or resets the connection.
enum Client {
    Held(Held),
    Accepted(TcpStream),
}

struct Held {
    handshakes: Arc<Handshakes>,
    /// It is taken out to be released.
    syn: Option<Syn>,
    is_released: Arc<AtomicBool>,
    accepted: oneshot::Receiver<TcpStream>,
}

/// Without `handshakes`, the kernel accepts every connection before it is checked.
pub async fn serve(gateway: &Arc<Gateway>, listener: TcpListener, handshakes: Option<Arc<Handshakes>>) {
    let mut connections = Connections { gateway: gateway.clone(), tasks: JoinSet::new(), awaited: HashMap::new() };
    let pace = Pace::new_connections();
    loop {
        let new = tokio::select! {
            biased;
            Some(_) = connections.tasks.join_next() => continue,
            accepted = listener.accept() => match accepted {
                Ok((client, address)) => match connections.accept(client, address) {
                    Ok(None) => continue,
                    other => other.ok().flatten(),
                },
                // Out of descriptors, most likely.
                Err(_) => {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            },
            logged = next_syn(handshakes.as_ref()) => logged.and_then(|(handshakes, syn)| connections.hold(handshakes, syn)),
        };
        if let Some((flow, client)) = new {
            connections.admit(flow, client).await;
        }
        pace.take(1).await;
    }
}

async fn next_syn(handshakes: Option<&Arc<Handshakes>>) -> Option<(Arc<Handshakes>, Syn)> {
    match handshakes {
        Some(handshakes) => Some((handshakes.clone(), handshakes.next().await?)),
        None => std::future::pending().await,
    }
}

impl Connections {
    /// Returns the connection if it is new. A client repeats its SYN while the server is slow to answer.
    fn hold(&mut self, handshakes: Arc<Handshakes>, syn: Syn) -> Option<(Flow, Client)> {
        self.awaited.retain(|_, awaited| !awaited.sender.is_closed());
        let Entry::Vacant(place) = self.awaited.entry(syn.flow) else { return None };
        let (sender, accepted) = oneshot::channel();
        let is_released = place.insert(Awaited { sender, is_released: Arc::default() }).is_released.clone();
        Some((syn.flow, Client::Held(Held { handshakes, syn: Some(syn), is_released, accepted })))
    }

    /// Returns the connection if it is new, and not one that was held.
    fn accept(&mut self, stream: TcpStream, address: SocketAddr) -> io::Result<Option<(Flow, Client)>> {
        // Close with a reset unless the relay ends cleanly, so that no client mistakes a failure for an empty reply.
        set_reset_on_close(&stream, true)?;
        let SocketAddr::V4(client) = address else { return Err(io::ErrorKind::Unsupported.into()) };
        let flow = Flow { client, destination: rustix::net::sockopt::ip_original_dst(&stream)? };
        let unclaimed = match self.claim(flow) {
            Some(sender) => sender.send(stream).err(),
            None => Some(stream),
        };
        Ok(unclaimed.map(|stream| (flow, Client::Accepted(stream))))
    }

    /// The redirect changes a client's port if that is in use toward another destination. Such a client takes the place
    /// of any that has been released toward its own.
    fn claim(&mut self, flow: Flow) -> Option<oneshot::Sender<TcpStream>> {
        let is_alike = |(other, awaited): &(&Flow, &Awaited)| {
            other.destination == flow.destination
                && awaited.is_released.load(Ordering::Acquire)
                && !awaited.sender.is_closed()
        };
        let flow = if self.awaited.contains_key(&flow) { flow } else { *self.awaited.iter().find(is_alike)?.0 };
        self.awaited.remove(&flow).map(|awaited| awaited.sender)
    }

    async fn admit(&mut self, flow: Flow, mut client: Client) {
        let gateway = self.gateway.clone();
        let address = *flow.destination.ip();
        let port = flow.destination.port();
        let host = gateway.names.lock().name_of(address).map_or(Host::Address(address.into()), Host::Name);
        let socket = Socket::Tcp { port: flow.client.port(), remote_port: port };
        let passage = Passage { gateway: gateway.clone(), host, port, client: socket };

        let policy = (gateway.policy)();
        while self.tasks.try_join_next().is_some() {}
        let has_room =
            (self.tasks.len() < policy.max_connections).then_some(()).ok_or(DenialReason::TooManyConnections);
        if let Err(reason) = policy.allowlist.check(&passage.host, port).and(has_room) {
            return passage.deny(passage.refused(reason)).await;
        }
        // A denial is recorded before the client is dropped, and so before its command can end.
        let relayed = async move {
            let outcome = tokio::select! {
                outcome = relay(&passage, &policy, &mut client) => outcome,
                () = passage.until_closed(&policy.allowlist) => Err(io::Error::other("its host was closed again").into()),
            };
            match outcome {
                Err(Failure::Refused(refused)) => passage.deny(refused).await,
                Err(Failure::Io(error)) if passage.gateway.denials.may_log() => {
                    tracing::info!(host = &*mask(&passage.host.to_string()), port, %error, "connection failed")
                }
                Ok(()) | Err(Failure::Io(_)) => {}
            }
        };
        self.tasks.spawn(async move { gateway.denials.in_whole_steps(relayed).await }.in_current_span());
    }
}

async fn relay(passage: &Passage, policy: &Policy, client: &mut Client) -> Result<(), Failure> {
    let server = dial(&passage.gateway.account, policy, &passage.host, passage.port).await?;
    let stream = client.stream().await?;
    carry(passage, stream, server).await?;
    let _ = set_reset_on_close(stream, false);
    Ok(())
}

impl Client {
    /// Lets a held handshake complete.
    async fn stream(&mut self) -> io::Result<&mut TcpStream> {
        loop {
            match self {
                Self::Accepted(stream) => return Ok(stream),
                Self::Held(Held { handshakes, syn, is_released, accepted }) => {
                    is_released.store(true, Ordering::Release);
                    syn.take().inspect(|syn| handshakes.release(syn));
                    *self = Self::Accepted(timeout(HANDSHAKE_TIMEOUT, accepted).await?.map_err(io::Error::other)?);
                }
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // The client may try again from the same port as soon as it has been refused.
        self.accepted.close();
        self.syn.iter().for_each(|syn| self.handshakes.refuse(syn));
    }
}

fn set_reset_on_close(stream: &TcpStream, reset: bool) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_linger(stream, reset.then_some(Duration::ZERO))?)
}
