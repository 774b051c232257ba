//! `sandboxd audit`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    cli::{
        options::{Global, Org},
        paging::pages,
        render::print,
    },
    client::json,
    model::shorten,
    proto::*,
};

#[derive(Subcommand)]
pub enum Audit {
    /// List entries, newest first
    List {
        #[command(flatten)]
        org: Org,
        /// The most entries to list
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Check that no entry has been edited, removed or moved, and print the head
    Verify {
        /// A head that was saved earlier, to notice a tail that has been cut off
        #[arg(long, value_name = "SEQUENCE:HASH")]
        head: Option<String>,
    },
    /// Print every entry as JSON Lines, oldest first
    Export(Org),
}

impl Audit {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let mut admin = global.connect().await?.admin();
        let mut page = async |org: &Org, oldest_first, page_token| {
            let request = ListAuditEntriesRequest { org: org.name(), oldest_first, page_size: 1000, page_token };
            let page = admin.list_audit_entries(request).await?.into_inner();
            anyhow::Ok((page.entries, page.next_page_token))
        };
        match self {
            Self::List { org, limit } => {
                let entries = pages(limit, async |token| page(&org, false, token).await).await?;
                let header = ["#", "TIME", "ORG", "PRINCIPAL", "ACTION", "SUBJECT", "DETAILS"];
                print::listing(global.json, &entries, header, row)
            }
            Self::Export(org) => {
                let printed = pages(usize::MAX, async |token| {
                    let (entries, next) = page(&org, true, token).await?;
                    Ok((entries.iter().map(|entry| print::line(json::of(entry))).collect::<Result<_>>()?, next))
                });
                printed.await.map(drop)
            }
            Self::Verify { head } => {
                let whole =
                    admin.verify_audit(VerifyAuditRequest { head: head.unwrap_or_default() }).await?.into_inner();
                let sentence = format_args!("{} entries are intact; the head is {}", whole.entry_count, whole.head);
                print::outcome(global.json, &whole, sentence)
            }
        }
    }
}

fn row(entry: &AuditEntry) -> [String; 7] {
    let AuditEntry { sequence, time, org, principal, action, subject, details, .. } = entry.clone();
    let details: BTreeMap<_, _> = details.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    let details: Vec<_> = details.iter().map(|(key, value)| format!("{key}={}", shorten(value, 40))).collect();
    [sequence.to_string(), print::time(time), org, principal, action, subject, details.join(" ")]
}
