//! Answers the sandbox's DNS queries from the allowlist alone. No query goes upstream, so none carries data out.

use std::{collections::VecDeque, net::Ipv4Addr};

use hickory_proto::{
    op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{RData, Record, RecordType},
};
use tokio::net::UdpSocket;

use super::{Gateway, Refused};
use crate::{model::DenialReason, policy::HostName, sandbox::GATEWAY};

const TTL_SECONDS: u32 = 60;
/// A wildcard rule allows endless names, so the oldest are forgotten.
const MAX_NAMES: usize = 4096;
/// The rest of 198.18.0.0/15, after the gateway.
const ADDRESSES: u32 = (1 << 17) - 3;

/// The stand-in address of each name that was looked up. A connection to one says which name is meant.
#[derive(Default)]
pub struct Names {
    known: VecDeque<(HostName, Ipv4Addr)>,
    issued: u32,
}

impl Names {
    pub fn name_of(&self, address: Ipv4Addr) -> Option<HostName> {
        self.known.iter().find(|(_, own)| *own == address).map(|(name, _)| name.clone())
    }

    fn address_of(&mut self, name: HostName) -> Ipv4Addr {
        if let Some((_, address)) = self.known.iter().find(|(own, _)| *own == name) {
            return *address;
        }
        if self.known.len() == MAX_NAMES {
            self.known.pop_front();
        }
        let address = Ipv4Addr::from_bits(GATEWAY.to_bits() + 1 + self.issued);
        self.issued = (self.issued + 1) % ADDRESSES;
        self.known.push_back((name, address));
        address
    }
}

pub async fn serve(gateway: &Gateway, socket: UdpSocket) {
    let mut packet = [0; 1232];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut packet).await else { continue };
        if let Some(reply) = reply(gateway, &packet[..length]) {
            let _ = socket.try_send_to(&reply, client);
        }
        // A flood of queries takes its turn with every other session's work.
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
    // Servers look their own clients' addresses up, which is no attempt to leave.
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
