//! Holds the credentials of a call against the exemptions in force, and against what has been approved before.

use std::collections::HashSet;

use crate::{
    model::*,
    policy::{Findings, Mode, Weighed},
    supervisor::shared::Shared,
};

/// An empty list, with an organization's exemptions.
pub fn findings_for(shared: &Shared, org: &Name) -> Findings {
    Findings::new(shared.config().policy().exemptions(org))
}

/// The first credential that is not exempt, for what has no conversation in which one could have been approved.
pub(super) fn first_unwaived(findings: Findings) -> Option<Credential> {
    Credential::deciding(&findings.weigh(&Id::generate(), &HashSet::new(), |_| true).credentials).cloned()
}

pub async fn weigh_credentials(
    shared: &Shared,
    session: &SessionRecord,
    function: &FunctionName,
    findings: Findings,
) -> Result<Weighed> {
    let approved = match findings.has_any_to_weigh() {
        true => shared.store.approved_credentials(&session.id).await?,
        false => HashSet::new(),
    };
    let config = shared.config();
    let refuses = |certainty| config.policy().response(&session.key.org, function, certainty).mode == Mode::Disabled;
    Ok(findings.weigh(&session.id, &approved, refuses))
}
