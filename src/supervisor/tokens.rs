//! Making, checking and revoking tokens.

use std::{sync::Arc, time::Duration};

use ring::rand::{SystemRandom, generate};

use super::{Caller, Supervisor, guard};
use crate::model::*;

const DEFAULT_TTL: Duration = Duration::from_hours(90 * 24);
const MAX_TTL: Duration = Duration::from_hours(3660 * 24);
const MAX_AGENTS: usize = 20;

/// What a new token is to allow.
pub struct Grant {
    pub principal: Name,
    pub role: Role,
    pub org: Option<Name>,
    pub agents: Vec<Name>,
    pub ttl: Option<Duration>,
}

impl Supervisor {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        holder_of(self.store.token_for(Digest::of(secret.as_bytes())).await?)
    }

    /// Changes whenever a token or a sign-in may have ended early.
    pub fn watch_revocations(&self) -> tokio::sync::watch::Receiver<()> {
        self.revocations.subscribe()
    }

    /// Resolves, with the reason, once the token is no longer valid.
    pub fn token_ends(self: &Arc<Self>, token: Arc<Token>) -> impl Future<Output = Error> + use<> {
        let (this, mut revocations) = (self.clone(), self.revocations.subscribe());
        async move {
            loop {
                if let Err(error) = this.store.token(&token.id).await.and_then(check_valid) {
                    return error;
                }
                let _ = tokio::time::timeout(token.expires_at.remaining(), revocations.changed()).await;
            }
        }
    }

    /// Returns the secret too, which is not kept.
    pub async fn create_token(&self, caller: &Caller, grant: Grant) -> Result<(Token, String)> {
        let org = match grant.role {
            Role::Admin if caller.own_org().is_some() => {
                return Err(Reason::PermissionDenied.because("an operator cannot make an admin's token"));
            }
            Role::Admin if grant.org.is_none() => None,
            _ => Some(caller.org(grant.org.clone())?),
        };
        self.check_grant(&grant, org.as_ref())?;
        let Grant { principal, role, agents, ttl, .. } = grant;
        let (created_at, ttl) = (Timestamp::now(), ttl.unwrap_or(DEFAULT_TTL));
        let token = Token {
            id: Id::generate(),
            principal,
            role,
            org,
            agents,
            created_at,
            expires_at: created_at + ttl,
            revoked_at: None,
        };
        let secret = new_secret()?;
        let agents: Vec<_> = token.agents.iter().map(|agent| &**agent).collect();
        let change = change(caller, "token.created", &token).with("expires", token.expires_at);
        self.store.add_token(&token, Digest::of(secret.as_bytes()), change.with("agents", agents.join(","))).await?;
        Ok((token, secret))
    }

    /// Returns one more than the page holds, if another page follows.
    pub async fn list_tokens(&self, caller: &Caller, org: Option<Name>, page: &Page) -> Result<Vec<Token>> {
        self.store.list_tokens(&caller.org_filter(org)?, page).await
    }

    pub async fn revoke_token(self: &Arc<Self>, caller: Caller, id: Id) -> Result<Token> {
        self.detached(async move |this| {
            let _governing = this.governing.lock().await;
            let is_visible = |token: &Token| caller.own_org().is_none_or(|own| Some(own) == token.org.as_ref());
            let token = this.store.token(&id).await?.filter(is_visible);
            let mut token = token.ok_or_else(|| Reason::NotFound.because(format_args!("there is no token {id}")))?;
            if token.revoked_at.is_none() {
                token.revoked_at = Some(Timestamp::now());
                this.store.revoke_token(&token, change(&caller, "token.revoked", &token)).await?;
                this.revocations.send_replace(());
            }
            Ok(token)
        })
        .await
    }

    fn check_grant(&self, grant: &Grant, org: Option<&Name>) -> Result<()> {
        let config = self.config();
        let is_listed = org.is_none_or(|org| config.orgs.is_empty() || config.orgs.contains_key(org));
        let is_limitable = matches!(grant.role, Role::Runtime | Role::Approver);
        let problems = [
            (grant.principal.contains(':'), "a principal holds no colon, which marks those that are not tokens"),
            (grant.role == Role::Admin && org.is_some(), "an admin's token is for the host, and has no organization"),
            (!is_listed, "the configuration does not list that organization"),
            (!is_limitable && !grant.agents.is_empty(), "only a runtime's or an approver's token is limited to agents"),
            (grant.agents.len() > MAX_AGENTS, "a token is limited to at most 20 agents"),
            (grant.ttl.is_some_and(|ttl| ttl.is_zero() || ttl > MAX_TTL), "a ttl is above zero and at most 10 years"),
        ];
        guard::check_names("a name", grant.agents.iter().chain([&grant.principal]).chain(org).map(|name| &**name))?;
        problems.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, problem)| Err(Error::invalid(problem)))
    }
}

/// In the form that the credential guard knows.
pub(super) fn new_secret() -> Result<String> {
    let random: [u8; 32] = generate(&SystemRandom::new()).map_err(Error::provider)?.expose();
    Ok(format!("{TOKEN_PREFIX}{}", hex::encode(random)))
}

pub(super) fn holder_of(token: Option<Token>) -> Result<Caller> {
    let token = check_valid(token)?;
    Ok(Caller { principal: token.principal.to_string(), token: Some(Arc::new(token)) })
}

fn check_valid(token: Option<Token>) -> Result<Token> {
    let problem = match token {
        None => "is not one of this daemon's",
        Some(token) if token.revoked_at.is_some() => "has been revoked",
        Some(token) if token.expires_at <= Timestamp::now() => "has expired",
        Some(token) => return Ok(token),
    };
    Err(Reason::Unauthenticated.because(format_args!("the token {problem}")))
}

fn change(caller: &Caller, action: &str, token: &Token) -> Change {
    let change = Change::new(token.org.as_ref(), &caller.principal, action, &token.id);
    change.with("principal", &token.principal).with("role", token.role)
}
