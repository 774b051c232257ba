//! `sandboxd migrate`.

use anyhow::Result;

use crate::{
    cli::{
        options::{DaemonFiles, Global},
        render::print,
    },
    supervisor,
};

pub async fn execute(global: &Global, files: DaemonFiles) -> Result<()> {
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
