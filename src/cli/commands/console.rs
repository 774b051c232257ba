//! `sandboxd console`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::{
    cli::{
        options::{Global, Org},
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
    #[arg(long, value_parser = json::number("Role"), default_value = "approver", requires = "principal")]
    role: i32,
    #[command(flatten)]
    org: Org,
}

impl Console {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut client = global.connect().await?;
        anyhow::ensure!(self.principal.is_some() || self.org.name().is_empty(), "--org needs --for");
        if let Some(principal) = self.principal {
            let role = self.role;
            let org = self.org.name();
            let ttl = Some(GUEST_TTL.try_into()?);
            let made = client
                .admin()
                .create_token(CreateTokenRequest { principal, role, org, agents: Vec::new(), ttl })
                .await?;
            client = global.connect_as(Some(made.into_inner().secret)).await?;
        }
        let link = client.admin().create_sign_in_link(CreateSignInLinkRequest {}).await?.into_inner();
        if !global.json {
            print::note(format_args!("this link works once, until {}", print::time(link.expire_time)));
        }
        print::outcome(global.json, &link, &link.url)
    }
}
