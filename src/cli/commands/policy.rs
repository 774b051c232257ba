//! `sandboxd policy`.

use anyhow::Result;
use clap::Subcommand;

use crate::{
    cli::{
        options::{Asker, Global, variable},
        render::print,
    },
    client::json,
    proto::*,
};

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
        /// Explain it for this conversation, with its grants
        #[arg(short, long, value_name = "ID", conflicts_with_all = ["agent", "user", "profile"])]
        conversation: Option<String>,
    },
}

impl Policy {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let Self::Explain { asker, function, command, env, host, conversation } = self;
        let [function, command, host, conversation] =
            [function, command, host, conversation].map(Option::unwrap_or_default);
        let request = ExplainPolicyRequest {
            function,
            command,
            env: env.into_iter().collect(),
            host,
            conversation,
            ..asker.inquiry()
        };
        let explanation = global.connect().await?.admin().explain_policy(request).await?.into_inner();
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
