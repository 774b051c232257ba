//! Answers the sandbox's DNS queries from the allowlist alone. No query goes upstream, so none carries data out.

use hickory_proto::{
    op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{RData, Record, RecordType},
};
use tokio::net::UdpSocket;

use super::{failure::Refused, gateway::Gateway};
use crate::{model::DenialReason, policy::HostName, resources::Pace};

const TTL_SECONDS: u32 = 60;

pub async fn serve(gateway: &Gateway, socket: UdpSocket) {
    let mut packet = [0; 1232];
    let pace = Pace::dns_queries();
    loop {
        pace.take(1).await;
        let Ok((length, client)) = socket.recv_from(&mut packet).await else { continue };
        if let Some(reply) = reply(gateway, &packet[..length]) {
            let _ = socket.try_send_to(&reply, client);
        }
        // Yield, so that a flood of queries cannot starve other sessions.
        tokio::task::yield_now().await;
    }
}

fn reply(gateway: &Gateway, packet: &[u8]) -> Option<Vec<u8>> {
    let request = Message::from_vec(packet).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata = Metadata::response_from_request(&request.metadata);
    response.metadata.recursion_available = true;
    match (&request.queries[..], request.metadata.op_code) {
        ([query], OpCode::Query) => {
            response.queries.push(query.clone());
            match answer(gateway, query) {
                Ok(record) => response.answers.extend(record),
                Err(code) => response.metadata.response_code = code,
            }
        }
        _ => response.metadata.response_code = ResponseCode::NotImp,
    }
    response.to_vec().ok()
}

/// An allowed name has an A record and no other, so that clients asking for AAAA fall back at once.
fn answer(gateway: &Gateway, query: &Query) -> Result<Option<Record>, ResponseCode> {
    // Servers do reverse lookups of their own clients. That is not an attempt at egress, so no denial is recorded.
    if query.query_type == RecordType::PTR {
        return Err(ResponseCode::NXDomain);
    }
    let asked = query.name.to_ascii();
    let name = asked.parse::<HostName>().map_err(|_| DenialReason::NotAllowed);
    match name.and_then(|name| (gateway.policy)().allowlist.check_name(&name).map(|()| name)) {
        Ok(name) => Ok((query.query_type == RecordType::A).then(|| {
            let address = gateway.names.lock().address_of(name);
            Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into()))
        })),
        Err(reason) => {
            gateway.denials.record(Refused { host: asked.trim_end_matches('.').into(), port: 0, reason });
            Err(ResponseCode::NXDomain)
        }
    }
}
