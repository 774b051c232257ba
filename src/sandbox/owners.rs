//! Finds which command holds one of a sandbox's sockets.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{BufRead, BufReader},
    path::PathBuf,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;

use super::group::{Group, GroupId, Spawned};

/// A socket, as the other end of its traffic knows it.
#[derive(Clone, Copy)]
pub enum Socket {
    Udp { port: u16 },
    Tcp { port: u16, remote_port: u16 },
}

#[derive(Clone)]
pub struct SocketOwners {
    pub(super) init_pid: i32,
    pub(super) spawned: Arc<Mutex<Spawned>>,
}

impl SocketOwners {
    /// The owner of every socket, if the sandbox has just one command.
    pub fn sole(&self) -> Option<GroupId> {
        if let [only] = &self.spawned.lock().groups()[..] { Some(only.id()) } else { None }
    }

    /// `None` means that the socket is closed, that several commands hold it, or that the deadline passed. This blocks.
    pub fn find(&self, socket: Socket, deadline: Instant) -> Option<GroupId> {
        let links = self.links_to(socket, deadline)?;
        let groups = self.spawned.lock().groups();
        let mut owners = Vec::new();
        for group in groups {
            owners.extend(holds_any(&group, &links, deadline)?.then(|| group.id()));
        }
        if let [only] = owners[..] { Some(only) } else { None }
    }

    /// How a descriptor of that socket reads in /proc. A socket of IPv6 can carry IPv4 too.
    fn links_to(&self, socket: Socket, deadline: Instant) -> Option<HashSet<PathBuf>> {
        let (table, port, remote_port) = match socket {
            Socket::Udp { port } => ("udp", port, None),
            Socket::Tcp { port, remote_port } => ("tcp", port, Some(remote_port)),
        };
        let has_port = |address: &str, port: u16| address.ends_with(&format!(":{port:04X}"));
        let files = ["", "6"].map(|family| File::open(format!("/proc/{}/net/{table}{family}", self.init_pid)));
        let mut links = HashSet::new();
        for row in files.into_iter().flatten().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok)) {
            (Instant::now() < deadline).then_some(())?;
            if let [_, local, remote, _, _, _, _, _, _, inode, ..] = row.split_whitespace().collect::<Vec<_>>()[..]
                && has_port(local, port)
                && remote_port.is_none_or(|port| has_port(remote, port))
            {
                links.insert(format!("socket:[{inode}]").into());
            }
        }
        (!links.is_empty()).then_some(links)
    }
}

fn holds_any(group: &Group, links: &HashSet<PathBuf>, deadline: Instant) -> Option<bool> {
    let folders = group.cgroup().members().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")));
    for descriptor in folders.flatten().flatten() {
        (Instant::now() < deadline).then_some(())?;
        if fs::read_link(descriptor.path()).is_ok_and(|link| links.contains(&link)) {
            return Some(true);
        }
    }
    Some(false)
}
