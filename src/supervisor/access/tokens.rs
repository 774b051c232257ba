//! Making, checking and revoking tokens.

use std::{sync::Arc, time::Duration};

use ring::rand::{SystemRandom, generate};
use tokio::sync::{Mutex, watch};

use super::{Authorized, Caller, rights};
use crate::{model::*, policy::guard, supervisor::shared::Shared};

const DEFAULT_TTL: Duration = Duration::from_hours(90 * 24);
const MAX_TTL: Duration = Duration::from_hours(3660 * 24);
const MAX_AGENTS: usize = 20;
/// How many valid tokens one delegator's token may have made.
const MAX_DELEGATED: i64 = 10_000;
const TOKENS_PER_SESSION: i64 = 64;
/// The principal of every token that reaches only a session's ports. No other token's has a colon.
const VISITOR: &str = "visitor:";

/// What a new token is to allow.
pub struct NewToken {
    pub principal: Name,
    pub role: Role,
    pub org: Option<Name>,
    pub agents: Vec<Name>,
    pub user: Option<Name>,
    pub conversation: Option<ConversationId>,
    pub ttl: Option<Duration>,
    pub is_for_e2b: bool,
}

impl NewToken {
    /// The longest that a delegator's token or a link lets a user approve.
    pub const LONGEST_FOR_USER: Duration = Duration::from_hours(12);
}

pub struct Tokens {
    shared: Arc<Shared>,
    /// Held to revoke a token, so that two requests do not both record it.
    revoking: Mutex<()>,
    revocations: watch::Sender<()>,
}

impl Tokens {
    pub(in crate::supervisor) fn new(shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self { shared, revoking: Mutex::default(), revocations: watch::Sender::default() })
    }

    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        holder_of(self.shared.store.token_for(Digest::of(secret.as_bytes())).await?)
    }

    /// The caller that a sign-in, or another node, vouches for.
    pub async fn caller_behind(&self, Vouched { principal, token }: Vouched) -> Result<Caller> {
        match token {
            Some(id) => holder_of(self.shared.store.token(&id).await?),
            None => Caller::host_user_named(&principal)
                .ok_or_else(|| Reason::Unauthenticated.because("the caller has no token, and is no user of the host")),
        }
    }

    /// Has every open stream check its token, its sign-in or its link again.
    pub(in crate::supervisor) fn announce_revocation(&self) {
        self.revocations.send_replace(());
    }

    /// Changes whenever a token, a sign-in or a link may have ended early.
    pub fn watch_revocations(&self) -> watch::Receiver<()> {
        self.revocations.subscribe()
    }

    /// Resolves, with the reason, once the token is no longer valid.
    pub fn until_invalid(self: &Arc<Self>, token: Arc<Token>) -> impl Future<Output = Error> + use<> {
        let this = self.clone();
        let mut revocations = self.watch_revocations();
        async move {
            loop {
                if let Err(error) = this.shared.store.token(&token.id).await.and_then(check_valid) {
                    return error;
                }
                let _ = tokio::time::timeout(token.expires_at.remaining(), revocations.changed()).await;
            }
        }
    }

    /// Returns the secret too, which is not kept.
    pub async fn create(&self, caller: &Authorized<rights::CreateToken>, asked: NewToken) -> Result<(Token, String)> {
        caller.org_filter(asked.org.clone())?;
        let delegator = caller.token().filter(|token| token.role == Role::Delegator);
        let asked = match delegator {
            Some(delegator) => self.limit_to_delegation(delegator, asked).await?,
            None => asked,
        };
        let org = match asked.role {
            Role::Admin if caller.own_org().is_some() => {
                return Err(Reason::PermissionDenied.because("an operator cannot make an admin's token"));
            }
            Role::Admin if asked.org.is_none() => None,
            _ => Some(caller.org(asked.org.clone())?),
        };
        self.check_new(&asked, org.as_ref())?;
        let NewToken { principal, role, agents, user, conversation, ttl, is_for_e2b, .. } = asked;
        let created_at = Timestamp::now();
        let ttl = ttl.unwrap_or(DEFAULT_TTL);
        let token = Token {
            id: Id::generate(),
            principal,
            role,
            org,
            agents,
            user,
            conversation,
            made_by: delegator.map(|delegator| delegator.id.clone()),
            created_at,
            expires_at: created_at + ttl,
            revoked_at: None,
        };
        let secret = new_secret(if is_for_e2b { E2B_TOKEN_PREFIX } else { TOKEN_PREFIX })?;
        let agents: Vec<_> = token.agents.iter().map(|agent| &**agent).collect();
        let change = change(caller, "token.created", &token).with("expires", token.expires_at);
        self.shared
            .store
            .add_token(&token, Digest::of(secret.as_bytes()), None, change.with("agents", agents.join(",")))
            .await?;
        Ok((token, secret))
    }

    /// Makes a token for a session that is within the caller's reach, unless it has made one with this secret
    /// already. One that another token has made with it is replaced, so that it outlasts the change of a key.
    pub(in crate::supervisor) async fn create_for_session(
        &self,
        caller: &Authorized<rights::CreateSessionToken>,
        session: &SessionRecord,
        role: Role,
        secret: &str,
    ) -> Result<()> {
        let maker = caller.token().ok_or_else(|| Error::invalid("only a runtime's token can make a session's"))?;
        if secret.strip_prefix(TOKEN_PREFIX).is_none_or(|digits| digits.parse::<Digest>().is_err()) {
            return Err(Error::invalid("a secret is \"sbxd_\" and 64 hexadecimal digits"));
        }
        let SessionKey { org, conversation } = session.key.clone();
        let token = Token {
            id: Id::generate(),
            // Under a name of its own, a visitor sees none of the runtime's calls.
            principal: if role == Role::Visitor { VISITOR.parse()? } else { maker.principal.clone() },
            role,
            org: Some(org),
            agents: Vec::new(),
            user: None,
            conversation: Some(conversation),
            made_by: Some(maker.id.clone()),
            created_at: Timestamp::now(),
            expires_at: maker.expires_at,
            revoked_at: None,
        };
        let secret = Digest::of(secret.as_bytes());
        if let Some(known) = self.shared.store.token_for(secret).await? {
            if (known.role, &known.org, &known.conversation) != (role, &token.org, &token.conversation) {
                return Err(Error::invalid("another token has that secret"));
            } else if known.made_by == token.made_by && check_valid(Some(known)).is_ok() {
                return Ok(());
            }
        }
        if self.shared.store.count_tokens_of(&session.id).await? >= TOKENS_PER_SESSION {
            return Err(exceeded("tokens_per_session", TOKENS_PER_SESSION as usize));
        }
        self.shared.store.add_token(&token, secret, Some(&session.id), change(caller, "token.created", &token)).await
    }

    /// Returns one page of tokens, plus one extra token if another page follows.
    pub async fn list(
        &self,
        caller: &Authorized<rights::ListTokens>,
        org: Option<Name>,
        page: &Page,
    ) -> Result<Vec<Token>> {
        self.shared.store.list_tokens(&caller.org_filter(org)?, page).await
    }

    pub async fn revoke(self: &Arc<Self>, caller: Authorized<rights::RevokeToken>, id: Id) -> Result<Token> {
        let this = self.clone();
        let work = async move {
            let _revoking = this.revoking.lock().await;
            let is_visible = |token: &Token| caller.own_org().is_none_or(|own| Some(own) == token.org.as_ref());
            let token = this.shared.store.token(&id).await?.filter(is_visible);
            let mut token = token.ok_or_else(|| Reason::NotFound.because(format_args!("there is no token {id}")))?;
            if token.revoked_at.is_none() {
                token.revoked_at = Some(Timestamp::now());
                this.shared.store.revoke_token(&token, change(&caller, "token.revoked", &token)).await?;
                this.announce_revocation();
            }
            Ok(token)
        };
        self.shared.tasks.detach(work).await
    }

    /// A delegator makes only short-lived tokens for a user, and for no agent beyond its own.
    async fn limit_to_delegation(&self, delegator: &Token, asked: NewToken) -> Result<NewToken> {
        let agents = if asked.agents.is_empty() { delegator.agents.clone() } else { asked.agents.clone() };
        let ttl = asked.ttl.unwrap_or(NewToken::LONGEST_FOR_USER);
        let is_own = |agent: &Name| delegator.agents.is_empty() || delegator.agents.contains(agent);
        let problems = [
            (asked.role != Role::Approver || asked.user.is_none(), "only approvers' tokens that are limited to a user"),
            (ttl > NewToken::LONGEST_FOR_USER, "tokens for 12 hours at most"),
            (!agents.iter().all(is_own), "tokens only for its own agents"),
        ];
        if let Some((_, problem)) = problems.into_iter().find(|(applies, _)| *applies) {
            return Err(Reason::PermissionDenied.because(format_args!("a delegator makes {problem}")));
        } else if self.shared.store.count_tokens_made_by(&delegator.id).await? >= MAX_DELEGATED {
            return Err(exceeded("tokens_per_delegator", MAX_DELEGATED as usize));
        }
        Ok(NewToken { agents, ttl: Some(ttl), ..asked })
    }

    fn check_new(&self, asked: &NewToken, org: Option<&Name>) -> Result<()> {
        let config = self.shared.config();
        let is_listed = org.is_none_or(|org| config.orgs.is_empty() || config.orgs.contains_key(org));
        let is_limitable = matches!(asked.role, Role::Runtime | Role::Approver | Role::Delegator);
        let problems = [
            (asked.principal.contains(':'), "a principal holds no colon, which marks those that are not tokens"),
            (asked.role.is_for_one_session(), "only a runtime makes a token of that role, with CreateSessionToken"),
            (asked.is_for_e2b && asked.role != Role::Runtime, "a token for E2B's SDKs has the role runtime"),
            (asked.role == Role::Admin && org.is_some(), "an admin's token is for the host, and has no organization"),
            (!is_listed, "the configuration does not list that organization"),
            (!is_limitable && !asked.agents.is_empty(), "an operator's or an admin's token is not limited to agents"),
            (asked.user.is_some() && asked.role != Role::Approver, "only an approver's token is limited to a user"),
            (
                asked.conversation.is_some() && asked.user.is_none(),
                "a token that is limited to a conversation needs a user",
            ),
            (asked.agents.len() > MAX_AGENTS, "a token is limited to at most 20 agents"),
            (asked.ttl.is_some_and(|ttl| ttl.is_zero() || ttl > MAX_TTL), "a ttl is above zero and at most 10 years"),
        ];
        guard::check_names(
            "a name",
            asked.agents.iter().chain([&asked.principal]).chain(org).chain(&asked.user).map(|name| &**name),
        )?;
        guard::check_names("a name", asked.conversation.as_deref())?;
        problems.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, problem)| Err(Error::invalid(problem)))
    }
}

/// A random secret, in the form that the credential guard recognizes.
pub(super) fn new_secret(prefix: &str) -> Result<String> {
    let random: [u8; 32] = generate(&SystemRandom::new()).map_err(Error::provider)?.expose();
    Ok(format!("{prefix}{}", hex::encode(random)))
}

fn holder_of(token: Option<Token>) -> Result<Caller> {
    let token = check_valid(token)?;
    Ok(Caller::Token(Arc::new(token)))
}

fn check_valid(token: Option<Token>) -> Result<Token> {
    let problem = match token {
        None => {
            return Err(Reason::Unauthenticated
                .because("the token is not one of this daemon's")
                .with("token", "unknown"));
        }
        Some(token) if token.revoked_at.is_some() => "has been revoked",
        Some(token) if token.expires_at <= Timestamp::now() => "has expired",
        Some(token) => return Ok(token),
    };
    Err(Reason::Unauthenticated.because(format_args!("the token {problem}")))
}

fn change(caller: &Caller, action: &str, token: &Token) -> Change {
    let change = Change::new(token.org.as_ref(), &caller.principal(), action, &token.id);
    let limits = [("user", token.user.as_deref()), ("conversation", token.conversation.as_deref())];
    let limits = limits.into_iter().filter_map(|(name, value)| Some((name, value?)));
    limits.fold(change.with("principal", &token.principal).with("role", token.role), |change, (name, it)| {
        change.with(name, it)
    })
}
