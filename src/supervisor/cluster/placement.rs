//! Choosing a node for a conversation, and finding a node that can answer.

use super::Cluster;
use crate::model::*;

impl Cluster {
    /// The node with this id, or `None` if that is this one. It fails, recoverably, if the node is out of service.
    pub(in crate::supervisor) async fn other_node(&self, id: &str) -> Result<Option<Node>> {
        let is_there = |node: &&Node| node.id == id && matches!(node.state, NodeState::Serving | NodeState::Draining);
        if id == self.node_id() {
            return Ok(None);
        } else if let Some(node) = self.nodes().iter().find(is_there) {
            return Ok(Some(node.clone()));
        }
        let absent = || Error::provider("the conversation's node is out of service; it will return, or be replaced");
        self.read_nodes().await?.iter().find(is_there).cloned().map(Some).ok_or_else(absent)
    }

    /// Prefers a node that has the image, and then one that has room. Among equals the highest hash wins, so that nodes
    /// agree without asking each other, and sessions spread evenly. If no node is fit, the chosen one reports why.
    pub(in crate::supervisor) fn choose_node(&self, key: &SessionKey, image_digest: Option<String>) -> String {
        let nodes = self.nodes();
        let best = nodes.iter().filter(|node| node.state == NodeState::Serving).max_by_key(|node| {
            let has_image = image_digest.as_ref().is_some_and(|digest| node.images.contains(digest));
            (has_image, node.has_room, Digest::of_value(&(key, &node.id)).to_string())
        });
        best.map_or(self.node_id(), |node| &node.id).into()
    }
}
