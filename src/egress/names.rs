//! The addresses that stand in for host names inside a sandbox.

use std::{collections::VecDeque, net::Ipv4Addr};

use crate::{policy::HostName, sandbox::GATEWAY};

/// The most names remembered. A wildcard rule allows any number of names, so the oldest are forgotten.
const MAX_NAMES: usize = 4096;
/// How many stand-in addresses there are: the rest of 198.18.0.0/15, after the gateway.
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

    pub fn address_of(&mut self, name: HostName) -> Ipv4Addr {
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
