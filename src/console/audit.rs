//! The audit log.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
};
use serde::Deserialize;

use super::{
    calls::Describe,
    page::{Answer, ROWS, filled, link},
    text::{Show, When},
    viewer::{Shared, Viewing},
};
use crate::model::*;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filters {
    action: String,
    by: String,
    subject: String,
    before: Option<i64>,
    verify: bool,
}

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit {
    filters: Filters,
    entries: Vec<AuditEntry>,
    /// The calls that the entries are about, as far as the viewer may see them and they are still kept.
    calls: Vec<ToolCall>,
    older: Option<String>,
    /// What a check of the chain found, if one was asked for.
    check: Option<Result<(u64, String)>>,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(filters): Query<Filters>) -> Answer {
    let Filters { action, by, subject, before, verify } = &filters;
    let filter = AuditFilter {
        action: filled(action.trim())?,
        principal: filled(by.trim())?,
        subject: filled(subject.trim())?,
        ..AuditFilter::default()
    };
    let (entries, next) = supervisor.audit.search(&viewer.authorize()?, filter, *before, ROWS).await?;
    let older = next.map(|next| {
        link("/audit", &[("action", action), ("by", by), ("subject", subject), ("before", &next.to_string())])
    });

    let ids: Vec<_> = entries.iter().filter_map(call_id).collect();
    let mut calls = Vec::new();
    if let Some(caller) = viewer.authorize().ok().filter(|_| !ids.is_empty()) {
        let filter = CallFilter { ids, ..CallFilter::default() };
        calls = supervisor.gate.calls().list(&caller, filter, &Page { size: ROWS, before: None }).await?.0;
    }
    let check = match verify {
        true => Some(supervisor.audit.verify(&viewer.authorize()?, None).await),
        false => None,
    };
    viewer.page("/audit", "Audit", &Audit { filters, entries, calls, older, check })
}

fn call_id(AuditEntry { change, .. }: &AuditEntry) -> Option<Id> {
    change.action.starts_with("call.").then_some(&change.subject).or(change.details.get("call"))?.parse().ok()
}

impl Audit {
    fn call_of(&self, entry: &AuditEntry) -> Option<&ToolCall> {
        call_id(entry).and_then(|id| self.calls.iter().find(|call| call.id == id))
    }
}
