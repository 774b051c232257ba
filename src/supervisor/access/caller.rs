//! Who is asking, and what is theirs to see.

use std::{marker::PhantomData, ops::Deref, sync::Arc};

use super::rights::{ReloadConfig, Right, Rule};
use crate::{model::*, policy::Policy, resources::Tenant};

/// An authenticated identity.
#[derive(Clone, Debug)]
pub enum Caller {
    /// Root or the daemon's own user, on the Unix socket. Either could make any token, and so has every right.
    HostUser { uid: u32 },
    /// Whoever sent the daemon SIGHUP. It may reload the configuration, and nothing else.
    Hangup,
    /// The holder of a token, who has the rights of the token's role.
    Token(Arc<Token>),
}

/// Proof that a caller has the right `R`. Only [`Caller::authorize`] makes one.
pub struct Authorized<R> {
    caller: Caller,
    right: PhantomData<R>,
}

impl Caller {
    pub fn authorize<R: Right>(&self) -> Result<Authorized<R>> {
        self.check(R::RULE).map(|()| Authorized { caller: self.clone(), right: PhantomData })
    }

    pub fn check(&self, Rule { rpc, roles }: Rule) -> Result<()> {
        match self {
            Self::HostUser { .. } => Ok(()),
            Self::Hangup if rpc == ReloadConfig::RULE.rpc => Ok(()),
            Self::Hangup => Err(Reason::PermissionDenied.because(format_args!("a signal has no right to {rpc}"))),
            Self::Token(token) if roles.contains(&token.role) => Ok(()),
            Self::Token(token) => {
                let usual = roles.iter().filter(|role| !role.is_for_one_session());
                let needed = usual.map(Role::to_string).collect::<Vec<_>>().join(" or ");
                Err(Reason::PermissionDenied.because(format_args!("{rpc} needs the role {needed}, not {}", token.role)))
            }
        }
    }

    /// The caller's name in records. A principal that an operator has named never has a colon, and all others do.
    pub fn principal(&self) -> String {
        match self {
            Self::HostUser { uid } => format!("uid:{uid}"),
            Self::Hangup => "signal:HUP".into(),
            Self::Token(token) => token.principal.to_string(),
        }
    }

    /// The host's user that a principal names, if it names one.
    pub(super) fn host_user_named(principal: &str) -> Option<Self> {
        Some(Self::HostUser { uid: principal.strip_prefix("uid:")?.parse().ok()? })
    }

    pub fn token(&self) -> Option<&Arc<Token>> {
        match self {
            Self::Token(token) => Some(token),
            Self::HostUser { .. } | Self::Hangup => None,
        }
    }

    /// The form in which a sign-in stores this caller, or a node passes it on to another.
    pub fn vouched(&self) -> Vouched {
        Vouched { principal: self.principal(), token: self.token().map(|token| token.id.clone()) }
    }

    pub fn role(&self) -> Option<Role> {
        self.token().map(|token| token.role)
    }

    /// Whether it is a runtime, or has a token that a runtime has made for a session.
    pub fn is_runtime(&self) -> bool {
        self.role().is_some_and(|role| role == Role::Runtime || role.is_for_one_session())
    }

    /// The organization that a request is about.
    pub fn org(&self, asked: Option<Name>) -> Result<Name> {
        Ok(self.org_filter(asked)?.unwrap_or_default())
    }

    /// The organization that a listing is about. `None` is all of them.
    pub fn org_filter(&self, asked: Option<Name>) -> Result<Option<Name>> {
        match (self.own_org(), asked) {
            (Some(own), Some(asked)) if *own != asked => {
                Err(Reason::NotFound.because(format_args!("this token knows no organization \"{asked}\"")))
            }
            (own, asked) => Ok(asked.or(own.cloned())),
        }
    }

    pub fn own_org(&self) -> Option<&Name> {
        self.token()?.org.as_ref()
    }

    /// Whom its requests and their responses count against.
    pub fn tenant(&self) -> Tenant {
        let org = self.own_org().map_or("", |org| org);
        self.user().map_or_else(|| Tenant::new(org, &self.principal()), |user| Tenant::of_user(org, user))
    }

    pub fn reaches_org(&self, org: &Name) -> bool {
        self.own_org().is_none_or(|own| own == org)
    }

    pub fn reaches_conversation(&self, key: &SessionKey) -> bool {
        self.reaches_org(&key.org) && self.conversation().is_none_or(|own| *own == key.conversation)
    }

    /// The agents that the caller is limited to. An empty list means no limit.
    pub fn agents(&self) -> &[Name] {
        self.token().map_or(&[], |token| &token.agents)
    }

    /// Whether that agent's sessions and calls are within its organization and its list of agents.
    pub fn reaches(&self, org: &Name, agent: &Name) -> bool {
        self.reaches_org(org) && (self.agents().is_empty() || self.agents().contains(agent))
    }

    /// The user that the caller is limited to, if it is a user who approves their own agent.
    pub fn user(&self) -> Option<&Name> {
        self.token()?.user.as_ref()
    }

    pub fn conversation(&self) -> Option<&ConversationId> {
        self.token()?.conversation.as_ref()
    }

    /// Whether a conversation's use of a function is within the caller's limits. A user has only their own
    /// conversations, and only the functions in `self_approval`.
    pub fn oversees(
        &self,
        Provenance { key, user, agent, .. }: &Provenance,
        function: &FunctionName,
        policy: Policy,
    ) -> bool {
        let is_for_user = |own: &Name| own == user && policy.self_approval(&key.org).any(|it| it == function);
        self.reaches(&key.org, agent) && self.user().is_none_or(is_for_user) && self.reaches_conversation(key)
    }

    /// A runtime sees only its own calls.
    pub fn sees(&self, call: &ToolCall, policy: Policy) -> bool {
        self.oversees(&call.provenance(), &call.request.function(), policy) && (!self.is_runtime() || self.made(call))
    }

    /// Narrows a listing to what the caller sees. `None` means that it would see nothing.
    pub fn narrow(&self, asked: CallFilter, policy: Policy) -> Result<Option<CallFilter>> {
        let functions = self.user().and(self.own_org()).into_iter().flat_map(|org| policy.self_approval(org));
        let filter = CallFilter {
            org: self.org_filter(asked.org.clone())?,
            agents: self.agents().into(),
            principal: self.is_runtime().then(|| self.principal()),
            user: self.user().cloned().or(asked.user.clone()),
            conversation: self.conversation().cloned().or(asked.conversation.clone()),
            functions: functions.map(ToString::to_string).collect(),
            ..asked.clone()
        };
        let is_beyond_limits = (asked.user.is_some() && asked.user != filter.user)
            || (asked.conversation.is_some() && asked.conversation != filter.conversation)
            || (self.user().is_some() && filter.functions.is_empty());
        Ok((!is_beyond_limits).then_some(filter))
    }

    /// A rehearsal is kept from the agent: from every runtime, and from any other token of the call's own principal.
    pub fn sees_rehearsal_of(&self, call: &ToolCall) -> bool {
        self.token().is_none() || !(self.is_runtime() || self.made(call))
    }

    pub fn made(&self, call: &ToolCall) -> bool {
        call.principal == self.principal()
    }
}

impl<R> Deref for Authorized<R> {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

impl<R> Clone for Authorized<R> {
    fn clone(&self) -> Self {
        Self { caller: self.caller.clone(), right: PhantomData }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::rights::*, *};

    fn holder(role: Role) -> Caller {
        let (created_at, expires_at) = Default::default();
        Caller::Token(Arc::new(Token {
            id: Id::generate(),
            principal: Name::default(),
            role,
            org: None,
            agents: Vec::new(),
            user: None,
            conversation: None,
            made_by: None,
            created_at,
            expires_at,
            revoked_at: None,
        }))
    }

    #[test]
    fn only_an_approver_and_the_hosts_user_may_approve() {
        let may_approve = |caller: Caller| caller.authorize::<ApproveToolCall>().is_ok();
        let roles = [Role::Runtime, Role::Approver, Role::Operator, Role::Admin, Role::Delegator];
        assert_eq!(roles.map(holder).map(may_approve), [false, true, false, false, false]);
        assert_eq!([Caller::HostUser { uid: 0 }, Caller::Hangup].map(may_approve), [true, false]);
        assert!(Caller::Hangup.authorize::<ReloadConfig>().is_ok());
    }

    #[test]
    fn a_missing_token_makes_nobody_the_hosts_user() {
        assert!(matches!(Caller::host_user_named("uid:1000"), Some(Caller::HostUser { uid: 1000 })));
        for principal in ["", "root", "uid:", "uid:root", "signal:HUP"] {
            assert!(Caller::host_user_named(principal).is_none(), "{principal}");
        }
    }
}
