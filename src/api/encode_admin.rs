//! Converts records to the Admin service's messages.

use super::encode::{span, text, time};
use crate::{
    model::*,
    proto,
    supervisor::{AtWork, Explanation, ImageView},
};

impl From<ImageView> for proto::Image {
    fn from(ImageView { record, sessions, packages, needs }: ImageView) -> Self {
        Self {
            import_time: time(record.imported_at).filter(|_| record.digest != HOST_IMAGE),
            approve_time: record.approved_at.and_then(time),
            name: record.name,
            digest: record.digest,
            state: record.state.into(),
            source: record.source,
            size_bytes: record.size,
            file_count: record.file_count,
            env: record.env.into_iter().collect(),
            working_dir: record.working_dir.unwrap_or_default(),
            user: record.user.map(|user| user.name).unwrap_or_default(),
            needs,
            session_count: sessions as u32,
            packages: packages.into_iter().map(|Package { name, version }| proto::Package { name, version }).collect(),
        }
    }
}

impl From<&Token> for proto::Token {
    fn from(token: &Token) -> Self {
        Self {
            id: token.id.to_string(),
            principal: token.principal.to_string(),
            role: token.role.into(),
            org: text(token.org.as_ref()),
            agents: token.agents.iter().map(ToString::to_string).collect(),
            user: text(token.user.as_ref()),
            conversation: text(token.conversation.as_ref()),
            create_time: time(token.created_at),
            expire_time: time(token.expires_at),
            revoke_time: token.revoked_at.and_then(time),
        }
    }
}

impl From<&Agent> for proto::Agent {
    fn from(agent: &Agent) -> Self {
        let report =
            |AgentReport { owner, purpose, prompt_digest }| proto::AgentReport { owner, purpose, prompt_digest };
        let (reviewer, reviewed_at) = agent.last_review.clone().unzip();
        Self {
            org: agent.org.to_string(),
            name: agent.name.to_string(),
            reviewed: agent.reviewed.clone().map(report),
            reported: agent.reported.clone().map(report),
            drifted: agent.drifted,
            digest: agent.digest().to_string(),
            reviewer: reviewer.unwrap_or_default(),
            review_time: reviewed_at.and_then(time),
        }
    }
}

impl From<Explanation> for proto::Explanation {
    fn from(
        Explanation { rulings, profile, command_limits, max_grant, self_approval, rehearses_first }: Explanation,
    ) -> Self {
        let [commands_per_user, commands_per_org, _] = command_limits.map(|limit| limit.try_into().unwrap_or(u32::MAX));
        Self {
            rulings: rulings.into_iter().map(Into::into).collect(),
            profile: Some((&profile).into()),
            commands_per_user,
            commands_per_org,
            max_grant: span(max_grant),
            rehearses_first,
            self_approval: self_approval.iter().map(ToString::to_string).collect(),
        }
    }
}

impl From<AuditEntry> for proto::AuditEntry {
    fn from(AuditEntry { sequence, at, change, previous, hash }: AuditEntry) -> Self {
        let Change { org, principal, action, subject, details } = change;
        let details = details.into_iter().collect();
        Self { sequence: sequence as u64, time: time(at), org, principal, action, subject, details, previous, hash }
    }
}

impl From<AtWork> for proto::ActiveCommand {
    fn from(AtWork { call, summary, deadline }: AtWork) -> Self {
        Self {
            call_id: call.id.to_string(),
            org: call.key.org.to_string(),
            conversation: call.key.conversation.to_string(),
            summary,
            background: call.is_finished(),
            deadline: deadline.and_then(time),
        }
    }
}
