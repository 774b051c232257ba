//! Asks the host's name servers for the kinds of record that `getaddrinfo` cannot give.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use hickory_proto::{
    op::{Edns, Message, MessageType, OpCode, Query},
    rr::{Name, RData, RecordType},
};
use tokio::{net::UdpSocket, time::timeout};

const MAX_ANSWER: u16 = 4096;
/// With both servers silent, a query ends before its client's five seconds do.
const MAX_SERVERS: usize = 2;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// The name's records of that kind, from the first server that answers.
pub async fn ask(name: &str, kind: RecordType) -> Result<Vec<RData>> {
    let id = uuid::Uuid::new_v4().as_u128() as u16;
    let mut request = Message::new(id, MessageType::Query, OpCode::Query);
    request.metadata.recursion_desired = true;
    request.queries.push(Query::query(Name::from_ascii(format!("{name}."))?, kind));
    request.edns.insert(Edns::new()).set_max_payload(MAX_ANSWER);

    let settings = tokio::fs::read_to_string("/etc/resolv.conf").await?;
    let servers =
        settings.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok());
    for server in servers.take(MAX_SERVERS).collect::<Vec<_>>() {
        if let Ok(Ok(response)) = timeout(ANSWER_TIMEOUT, exchange(server, &request)).await {
            return Ok(response.answers.into_iter().map(|it| it.data).filter(|it| it.record_type() == kind).collect());
        }
    }
    anyhow::bail!("no name server answered")
}

async fn exchange(server: IpAddr, request: &Message) -> Result<Message> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((server, 53)).await?;
    socket.send(&request.to_vec()?).await?;
    let mut packet = vec![0; MAX_ANSWER.into()];
    let length = socket.recv(&mut packet).await?;
    let response = Some(Message::from_vec(&packet[..length])?);
    let is_ours = |it: &Message| it.metadata.id == request.metadata.id && it.queries == request.queries;
    response.filter(is_ours).context("the answer is to another query")
}
