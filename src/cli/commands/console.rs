//! `sandboxd console`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::{
    cli::{
        options::{Global, Org, OwnCalls},
        render::print,
    },
    client::json,
    proto::*,
};

/// How long a guest's token lasts: long enough to cover the link's validity and the sign-in after it.
const GUEST_TTL: Duration = Duration::from_hours(13);

#[derive(Args)]
pub struct Console {
    /// Make it for this person, with a token of their own that lasts 13 hours [default: for the caller]
    #[arg(long = "for", value_name = "PRINCIPAL")]
    principal: Option<String>,
    /// That person's role: approver, operator or admin
    #[arg(long, value_parser = json::number("Role"), default_value = "approver", requires = "principal", conflicts_with = "user")]
    role: i32,
    #[command(flatten)]
    org: Org,
    #[command(flatten)]
    own: OwnCalls,
}

impl Console {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        let org = self.org.name();
        let (client, request) = match (self.own.user, self.principal) {
            (Some(user), principal) => {
                let [principal, conversation] = [principal, self.own.conversation].map(Option::unwrap_or_default);
                (client, CreateSignInLinkRequest { user, conversation, org, principal })
            }
            (None, Some(principal)) => {
                let ttl = Some(GUEST_TTL.try_into()?);
                let request = CreateTokenRequest { principal, role: self.role, org, ttl, ..Default::default() };
                let secret = client.admin().create_token(request).await?.into_inner().secret;
                (global.connect_as(Some(secret)).await?, Default::default())
            }
            (None, None) if org.is_empty() => (client, Default::default()),
            (None, None) => anyhow::bail!("--org needs --for or --user"),
        };
        let link = client.admin().create_sign_in_link(request).await?.into_inner();
        if !global.json {
            print::note(format_args!("this link works once, until {}", print::time(link.expire_time)));
        }
        print::outcome(global.json, &link, &link.url)
    }
}
