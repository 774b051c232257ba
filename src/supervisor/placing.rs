//! Which node of a cluster has, or is to have, a conversation.

use super::Supervisor;
use crate::model::*;

impl Supervisor {
    /// The node that must answer. `None` is this one.
    pub async fn owner(&self, about: About) -> Result<Option<Node>> {
        let id = match about {
            About::Call(id) if self.calls.lock().contains_key(&id) => return Ok(None),
            About::Call(id) => {
                // Without its node a call's record can still be read here, though not its output.
                let Some(id) = self.store.node_of_call(&id).await? else { return Ok(None) };
                return Ok(self.other_node(&id).await.ok().flatten());
            }
            About::Conversation { key, .. } if self.in_use(&key).is_some() => return Ok(None),
            About::Conversation { key, agent, profile } => match self.store.session(&key).await? {
                Some(mut record) => self.settle(&mut record).await.map(|()| record.node)?,
                None => {
                    self.choose_node(&key, self.profile_for(&key.org, &agent, profile).ok().map(|(_, it)| it.image))
                }
            },
        };
        self.other_node(&id).await
    }

    /// Fails, recoverably, for one that is not there to answer.
    pub(super) async fn other_node(&self, id: &str) -> Result<Option<Node>> {
        let is_there = |node: &&Node| node.id == id && matches!(node.state, NodeState::Serving | NodeState::Draining);
        if id == self.node_id() {
            return Ok(None);
        } else if let Some(node) = self.nodes().iter().find(is_there) {
            return Ok(Some(node.clone()));
        }
        let absent = || Error::provider("the conversation's node is out of service; it will return, or be replaced");
        self.read_nodes().await?.iter().find(is_there).cloned().map(Some).ok_or_else(absent)
    }

    /// Gives a node to a session that has lost its own.
    pub(super) async fn settle(&self, record: &mut SessionRecord) -> Result<()> {
        if record.node.is_empty() && self.membership.is_some() {
            let chosen = self.choose_node(&record.key, self.profile(record).ok().map(|profile| profile.image));
            record.node = self.store.place_session(&record.id, &chosen).await?;
        }
        Ok(())
    }

    /// By the highest hash among the fittest, so that nodes agree without asking each other, and sessions spread evenly.
    /// If none is fit, the one that is chosen says why.
    fn choose_node(&self, key: &SessionKey, image: Option<String>) -> String {
        let (nodes, digest) = (self.nodes(), image.and_then(|image| self.approved_image(&image).ok()));
        let best = nodes.iter().filter(|node| node.state == NodeState::Serving).max_by_key(|node| {
            let has_image = digest.as_ref().is_some_and(|digest| node.images.contains(digest));
            (has_image, node.has_room, Digest::of_value(&(key, &node.id)).to_string())
        });
        best.map_or(self.node_id(), |node| &node.id).into()
    }
}
