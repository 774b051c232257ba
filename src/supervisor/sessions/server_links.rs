//! A session's links to other MCP servers. No two sessions share one, so no state passes between them that way.

use std::{collections::HashMap, ops::Deref, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use crate::mcp_client::Server;

/// A session's links, by the name of their connection.
#[derive(Default)]
pub struct ServerLinks(Mutex<HashMap<String, LinkSlot>>);

/// The place for one connection's link. It is locked while the link is being made.
type LinkSlot = Arc<tokio::sync::Mutex<Option<Arc<ServerLink>>>>;

pub struct ServerLink {
    server: Server,
    /// Ends the server's processes, if it is a command.
    _processes: Option<DropGuard>,
}

impl ServerLinks {
    pub fn slot(&self, name: &str) -> LinkSlot {
        self.0.lock().entry(name.into()).or_default().clone()
    }

    /// The next call makes a new link. Calls that use the present one keep it.
    pub fn forget(&self, name: &str) {
        self.0.lock().remove(name);
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl ServerLink {
    pub fn new(server: Server, processes: Option<DropGuard>) -> Self {
        Self { server, _processes: processes }
    }
}

impl Deref for ServerLink {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
