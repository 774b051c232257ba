//! The daemons of a cluster, and what they tell each other.

use serde::{Deserialize, Serialize};

use super::{Digest, Error, Id, Name, SessionKey};

/// A node as it last described itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Belongs to its state directory.
    pub id: String,
    pub host: String,
    /// Where other nodes reach it.
    pub address: String,
    /// In PEM. To be listed with it is what makes a peer trusted.
    pub certificate: String,
    pub version: String,
    /// Of the settings that nodes should share.
    pub config: Digest,
    /// The digests of those that it holds.
    pub images: Vec<String>,
    pub live_sessions: usize,
    pub has_room: bool,
    pub state: NodeState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeState {
    Serving,
    Draining,
    /// It has stopped cleanly, and its workspaces wait for it.
    Away,
    /// Its lease has ended, and nobody has acted on that yet.
    Silent,
    /// For good. Its conversations are being given up.
    Lost,
}

/// Something that other nodes keep in memory has changed in the database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Signal {
    /// A token, sign-in, agent, image or accepted tool.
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
