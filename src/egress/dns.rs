//! Answers the sandbox's DNS queries. Addresses come from the allowlist alone, so looking one up carries no data out.
//! Only a query for the SRV or TXT records of an allowed name goes upstream.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use hickory_proto::{
    op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{RData, Record, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};

use super::{
    denials::Attempt,
    failure::Refused,
    gateway::{Gateway, Policy},
    resolver,
};
use crate::{
    model::DenialReason,
    policy::{Host, HostName, masking::mask},
    resources::{Pace, Work},
    sandbox::{HOST_NAME, OWN_ADDRESS, Socket},
};

const TTL_SECONDS: u32 = 60;
const MAX_QUERY: usize = 1232;
/// How many queries over UDP, and how many connections, are served at once. The others wait in the kernel.
const AT_ONCE: usize = 8;
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The services whose SRV records are looked up. A label of the agent's own choosing would carry data out.
const SERVICES: [&str; 16] = [
    "_http",
    "_https",
    "_mongodb",
    "_postgresql",
    "_mysql",
    "_mysqlx",
    "_etcd-client",
    "_etcd-client-ssl",
    "_grpclb",
    "_ldap",
    "_ldaps",
    "_kerberos",
    "_imaps",
    "_submission",
    "_sip",
    "_xmpp-client",
];

pub async fn serve(gateway: &Gateway, socket: UdpSocket, listener: TcpListener) {
    let pace = Pace::dns_queries();
    tokio::join!(serve_udp(gateway, &socket, &pace), serve_tcp(gateway, &listener, &pace));
}

async fn serve_udp(gateway: &Gateway, socket: &UdpSocket, pace: &Pace) {
    let mut buffer = [0; MAX_QUERY];
    let mut replies = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(()) = replies.next() => {}
            received = socket.recv_from(&mut buffer), if replies.len() < AT_ONCE => {
                let Ok((length, client)) = received else { continue };
                let packet = buffer[..length].to_vec();
                replies.push(async move {
                    if let Some(reply) = reply(gateway, &packet, Socket::Udp { port: client.port() }).await {
                        let _ = socket.try_send_to(&reply, client);
                    }
                    take_turn(pace).await;
                });
            }
        }
    }
}

async fn serve_tcp(gateway: &Gateway, listener: &TcpListener, pace: &Pace) {
    let mut clients = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(_) = clients.next() => {}
            accepted = listener.accept(), if clients.len() < AT_ONCE => clients.push(async move {
                take_turn(pace).await;
                converse(gateway, accepted?.0, pace).await
            }),
        }
    }
}

/// Keeps a flood of queries from starving other sessions.
async fn take_turn(pace: &Pace) {
    pace.take(1).await;
    tokio::task::yield_now().await;
}

/// Answers queries over TCP, where each message has its length before it.
async fn converse(gateway: &Gateway, mut client: TcpStream, pace: &Pace) -> io::Result<()> {
    let socket = Socket::Tcp { port: client.peer_addr()?.port(), remote_port: client.local_addr()?.port() };
    let mut buffer = [0; MAX_QUERY];
    loop {
        let length = timeout(IDLE_TIMEOUT, client.read_u16()).await??;
        let packet = buffer.get_mut(..length.into()).ok_or(io::ErrorKind::InvalidData)?;
        timeout(IDLE_TIMEOUT, client.read_exact(packet)).await??;
        let reply = reply(gateway, packet, socket).await.ok_or(io::ErrorKind::InvalidData)?;
        let framed = [&(reply.len() as u16).to_be_bytes(), &reply[..]].concat();
        timeout(IDLE_TIMEOUT, client.write_all(&framed)).await??;
        take_turn(pace).await;
    }
}

async fn reply(gateway: &Gateway, packet: &[u8], client: Socket) -> Option<Vec<u8>> {
    let request = Message::from_vec(packet).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata = Metadata::response_from_request(&request.metadata);
    response.metadata.recursion_available = true;
    match (&request.queries[..], request.metadata.op_code) {
        ([query], OpCode::Query) => {
            response.queries.push(query.clone());
            let record = |data| Record::from_rdata(query.name.clone(), TTL_SECONDS, data);
            match answer(gateway, query, client).await {
                Ok(data) => response.answers.extend(data.into_iter().map(record)),
                Err(code) => response.metadata.response_code = code,
            }
        }
        _ => response.metadata.response_code = ResponseCode::NotImp,
    }
    let whole = response.to_vec().ok()?;
    let is_too_long = matches!(client, Socket::Udp { .. }) && whole.len() > request.max_payload().into();
    if is_too_long { response.truncate().to_vec().ok() } else { Some(whole) }
}

/// An allowed name has an A record and no AAAA, so that clients which ask for both fall back at once.
async fn answer(gateway: &Gateway, query: &Query, client: Socket) -> Result<Vec<RData>, ResponseCode> {
    // Servers do reverse lookups of their own clients. That is not an attempt at egress, so no denial is recorded.
    if query.query_type == RecordType::PTR {
        return Err(ResponseCode::NXDomain);
    }
    let asked = query.name.to_ascii().trim_end_matches('.').to_ascii_lowercase();
    let (service, host) = split_service(&asked, query.query_type);
    let policy = (gateway.policy)();
    let name = host.parse::<HostName>().map_err(|_| DenialReason::NotAllowed);
    let is_fixed = name.as_ref().is_ok_and(|name| policy.network.hosts.contains_key(name));
    if let Some(own) = own_records(host, query.query_type).filter(|_| !is_fixed) {
        return Ok(own);
    }
    let name = match name.and_then(|name| policy.allowlist.check_name(&name).map(|()| name)) {
        Ok(name) => name,
        Err(reason) => {
            gateway.deny(Refused { host: host.into(), port: 0, reason }, client, attempt_of(query.query_type)).await;
            return Err(ResponseCode::NXDomain);
        }
    };
    Ok(match (query.query_type, service) {
        (RecordType::A, None) => vec![RData::A(gateway.names.lock().address_of(name).into())],
        (RecordType::TXT, None) => look_up(gateway, &policy, name, &asked, RecordType::TXT).await?,
        (RecordType::SRV, Some(service)) if SERVICES.contains(&service) => {
            look_up(gateway, &policy, name, &asked, RecordType::SRV).await?
        }
        _ => Vec::new(),
    })
}

fn attempt_of(kind: RecordType) -> Attempt {
    match kind {
        RecordType::A => Attempt::ConnectionOrIpv4Lookup,
        RecordType::AAAA => Attempt::Ipv6Lookup,
        _ => Attempt::OtherQuery,
    }
}

/// Splits `_service._tcp.host` into the service and the host, unless an address is asked for.
fn split_service(name: &str, kind: RecordType) -> (Option<&str>, &str) {
    match name.splitn(3, '.').collect::<Vec<_>>()[..] {
        [service, "_tcp" | "_udp", host] if service.starts_with('_') && !kind.is_ip_addr() => (Some(service), host),
        _ => (None, name),
    }
}

/// The records of a name that stands for the sandbox itself, if this is one.
fn own_records(name: &str, kind: RecordType) -> Option<Vec<RData>> {
    let name = name.strip_suffix(".localdomain").or_else(|| name.strip_suffix(".local")).unwrap_or(name);
    let is_localhost = name == "localhost" || name.ends_with(".localhost");
    let record = match kind {
        RecordType::A => Some(RData::A(if is_localhost { Ipv4Addr::LOCALHOST } else { OWN_ADDRESS }.into())),
        RecordType::AAAA if is_localhost => Some(RData::AAAA(Ipv6Addr::LOCALHOST.into())),
        _ => None,
    };
    (is_localhost || name == HOST_NAME).then(|| record.into_iter().collect())
}

/// Asks the host's resolver, unless the name has a fixed address or is left to a proxy. A service's targets that are not
/// allowed are left out, so that a client such as apt goes straight to the name itself.
async fn look_up(
    gateway: &Gateway,
    policy: &Policy,
    name: HostName,
    asked: &str,
    kind: RecordType,
) -> Result<Vec<RData>, ResponseCode> {
    let is_fixed = policy.network.hosts.contains_key(&name);
    let host = Host::Name(name);
    let is_proxied = policy.network.proxy.as_ref().is_some_and(|it| !it.bypass.iter().any(|rule| rule.covers(&host)));
    if is_fixed || is_proxied {
        return Ok(Vec::new());
    }
    if gateway.denials.may_log() {
        tracing::info!(host = &*mask(asked), %kind, "lookup allowed");
    }
    let is_usable = |data: &RData| match data {
        RData::SRV(it) => it.target.to_ascii().parse().is_ok_and(|host| policy.allowlist.check(&host, it.port).is_ok()),
        _ => true,
    };
    let _turn = gateway.account.turn(Work::Lookup).await.map_err(|_| ResponseCode::ServFail)?;
    let records = resolver::ask(asked, kind).await.map_err(|_| ResponseCode::ServFail)?;
    Ok(records.into_iter().filter(is_usable).collect())
}
