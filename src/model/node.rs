//! The daemons of a cluster, and what they tell each other.

use serde::{Deserialize, Serialize};

use super::{Digest, Error, Id, Name, SessionKey};

/// A node as it last described itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// The node's id, which is kept in its state directory.
    pub id: String,
    pub host: String,
    /// Where other nodes reach it.
    pub address: String,
    /// The node's certificate, in PEM. Other nodes trust a peer only if its certificate is listed here.
    pub certificate: String,
    pub version: String,
    /// A digest of the settings that nodes should share.
    pub config: Digest,
    /// The digests of the images that the node holds.
    pub images: Vec<String>,
    pub live_sessions: usize,
    pub has_room: bool,
    pub state: NodeState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeState {
    Serving,
    Draining,
    /// The node has stopped cleanly, and its workspaces are kept for its return.
    Away,
    /// The node's lease has expired, but it has not been declared lost yet.
    Silent,
    /// The node has been declared lost, permanently. Its conversations are being abandoned.
    Lost,
}

/// A notification that something which other nodes cache has changed in the database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Signal {
    /// A token, sign-in, grant, agent, image or accepted tool.
    Governance,
    Nodes,
    /// A call that is or was pending.
    Pending(Id),
    /// Signals may have been missed.
    Gap,
}

/// What a request is about, and so which node must answer it.
pub enum About {
    Call(Id),
    /// The agent and the profile matter only for placing a new session.
    Conversation {
        key: SessionKey,
        agent: Name,
        profile: Option<Name>,
    },
}

impl Error {
    pub fn moved() -> Self {
        Self::provider("the conversation is not, or no longer, on this node")
    }
}
