//! `sandboxd agents`.

use anyhow::{Context, Result, ensure};
use clap::Subcommand;

use crate::{
    cli::{
        options::{Global, Org},
        paging::pages,
        prompt,
        render::{print, report::Sheet},
    },
    client::Client,
    model::{escape, shorten},
    proto::*,
};

#[derive(Subcommand)]
pub enum Agents {
    /// List the agents that are configured or have been reported on
    List(Org),
    /// Show what has changed about an agent, and accept it
    Review {
        name: String,
        #[command(flatten)]
        org: Org,
        /// Accept without asking, if the report still has this digest
        #[arg(long)]
        digest: Option<String>,
        /// Accept whatever is now reported, without asking
        #[arg(long, short, conflicts_with = "digest")]
        yes: bool,
    },
}

impl Agents {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        match self {
            Self::List(org) => {
                let header = ["ORG", "AGENT", "STATE", "OWNER", "PURPOSE", "REVIEWED BY"];
                print::listing(global.json, &all(&client, &org).await?, header, |it| {
                    let state = state(it).into();
                    let report = it.reported.clone().unwrap_or_default();
                    let purpose = shorten(&report.purpose, 60).into();
                    [it.org.clone(), it.name.clone(), state, report.owner, purpose, it.reviewer.clone()]
                })
            }
            Self::Review { name, org, digest, yes } => {
                let mut named = all(&client, &org).await?.into_iter().filter(|agent| agent.name == name);
                let agent = named.next().with_context(|| format!("there is no agent {name:?}"))?;
                ensure!(named.next().is_none(), "several organizations have an agent {name:?}; pass --org");
                if digest.is_none() {
                    print::note(format_args!("the agent's report\n{}", describe(&agent)));
                    ensure!(yes || prompt::agrees("Accept it?").await?, "the agent stays as it was");
                }
                let request = ReviewAgentRequest { org: agent.org, name, digest: digest.unwrap_or(agent.digest) };
                let agent = client.admin().review_agent(request).await?.into_inner();
                print::outcome(global.json, &agent, format_args!("{} reviewed", escape(&agent.name)))
            }
        }
    }
}

async fn all(client: &Client, org: &Org) -> Result<Vec<Agent>> {
    pages(usize::MAX, async |page_token| {
        let request = ListAgentsRequest { org: org.name(), page_size: 250, page_token };
        let page = client.admin().list_agents(request).await?.into_inner();
        Ok((page.agents, page.next_page_token))
    })
    .await
}

fn state(agent: &Agent) -> &'static str {
    match agent.reported {
        None => "unreported",
        Some(_) if agent.drifted => "drifted",
        Some(_) => "steady",
    }
}

fn describe(agent: &Agent) -> String {
    let fields = |report: &Option<AgentReport>| {
        let AgentReport { owner, purpose, prompt_digest } = report.clone().unwrap_or_default();
        [("Owner", owner), ("Purpose", purpose), ("Prompt", prompt_digest)]
    };
    let mut sheet = Sheet::default();
    sheet.add("Agent", format!("{} in organization {} ({})", agent.name, agent.org, state(agent)));
    for ((label, now), (_, before)) in fields(&agent.reported).into_iter().zip(fields(&agent.reviewed)) {
        sheet.add(label, format!("{now:?}"));
        if now != before {
            sheet.add("  was", format!("{before:?}"));
        }
    }
    sheet.add("Digest", &agent.digest);
    sheet.text()
}
