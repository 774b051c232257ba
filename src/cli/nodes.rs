//! `sandboxd nodes` and `sandboxd migrate`.

use anyhow::Result;

use super::{Global, client::Client, json, print, serve::Files};
use crate::{proto::ListNodesRequest, supervisor};

pub async fn list(global: &Global) -> Result<()> {
    let nodes = Client::connect(global).await?.admin().list_nodes(ListNodesRequest {}).await?.into_inner().nodes;
    let header = ["ID", "HOST", "ADDRESS", "STATE", "SESSIONS", "IMAGES", "VERSION", "CONFIG"];
    print::listing(global.json, &nodes, header, |node| {
        let it = node.clone();
        let config = format!("{:.12}{}", it.config_digest, if it.config_differs { " (differs)" } else { "" });
        let (state, counts) = (json::word("NodeState", it.state), [it.live_sessions as usize, it.images.len()]);
        let [sessions, images] = counts.map(|count| count.to_string());
        [it.id, it.host, it.address, state, sessions, images, it.version, config]
    })
}

pub async fn migrate(global: &Global, files: Files) -> Result<()> {
    let (config, state_dir) = files.load()?;
    let counts = supervisor::migrate(&config, &state_dir).await?;
    if global.json {
        return print::json(&counts.into_iter().collect());
    }
    print::line(print::columns(
        ["TABLE", "ROWS"],
        counts.into_iter().map(|(table, rows)| [table.into(), rows.to_string()]),
    ))?;
    print::line("The state has moved. Start this node, and then the others.")
}
