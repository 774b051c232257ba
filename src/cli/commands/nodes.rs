//! `sandboxd nodes`.

use anyhow::Result;

use crate::{
    cli::{options::Global, render::print},
    client::json,
    proto::ListNodesRequest,
};

pub async fn execute(global: &Global) -> Result<()> {
    let nodes = global.connect().await?.admin().list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
    let header = ["ID", "HOST", "ADDRESS", "STATE", "SESSIONS", "IMAGES", "VERSION", "CONFIG"];
    print::listing(global.json, &nodes, header, |node| {
        let it = node.clone();
        let config = format!("{:.12}{}", it.config_digest, if it.config_differs { " (differs)" } else { "" });
        let state = json::word("NodeState", it.state);
        let counts = [it.live_sessions as usize, it.images.len()];
        let [sessions, images] = counts.map(|count| count.to_string());
        [it.id, it.host, it.address, state, sessions, images, it.version, config]
    })
}
