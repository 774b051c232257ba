//! `sandboxd policy`.

use anyhow::Result;
use clap::{Args, Subcommand};

use super::{
    Global,
    client::{Client, Org},
    command::variable,
    json, print,
};
use crate::proto::*;

#[derive(Subcommand)]
pub enum Policy {
    /// Say what would happen to a function, command or host, and which line decides; by default, every function
    Explain {
        #[command(flatten)]
        asker: Asker,
        #[arg(long)]
        function: Option<String>,
        /// A shell line
        #[arg(long, value_name = "LINE")]
        command: Option<String>,
        /// A variable that the command would be given
        #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable, requires = "command")]
        env: Vec<(String, String)>,
        /// A name or an address, with a port unless that is 443
        #[arg(long)]
        host: Option<String>,
    },
}

/// Whose policy.
#[derive(Args)]
pub struct Asker {
    #[command(flatten)]
    org: Org,
    #[arg(long, default_value = "default")]
    agent: String,
    #[arg(long, default_value = "default")]
    user: String,
    /// Where the agent's assignment fixes none
    #[arg(long)]
    profile: Option<String>,
}

impl Asker {
    pub fn inquiry(&self) -> ExplainPolicyRequest {
        let (agent, user, profile) = (self.agent.clone(), self.user.clone(), self.profile.clone().unwrap_or_default());
        ExplainPolicyRequest { org: self.org.name(), agent, user, profile, ..Default::default() }
    }
}

impl Policy {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let Self::Explain { asker, function, command, env, host } = self;
        let [function, command, host] = [function, command, host].map(Option::unwrap_or_default);
        let request =
            ExplainPolicyRequest { function, command, env: env.into_iter().collect(), host, ..asker.inquiry() };
        let explanation = Client::connect(global).await?.admin().explain_policy(request).await?.into_inner();
        print::listing(global.json, &explanation.rulings, ["SUBJECT", "EFFECT", "MODE", "RULE", "LINE", "WHY"], |it| {
            let Ruling { subject, effect, mode, rule, line, detail } = it.clone();
            [
                subject,
                effect,
                json::word("Mode", mode),
                rule,
                if line == 0 { String::new() } else { line.to_string() },
                detail,
            ]
        })
    }
}
