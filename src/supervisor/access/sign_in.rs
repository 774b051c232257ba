//! Signing in to the console. A sign-in has the rights of the token behind it, for no longer than that lasts.

use std::{sync::Arc, time::Duration};

use url::Url;

use super::{Authorized, Caller, NewToken, Tokens, rights::CreateSignInLink, tokens::new_secret};
use crate::{model::*, supervisor::shared::Shared};

/// What a secret is used as. The stored digest includes it, so a link is of no use as a cookie.
#[derive(Clone, Copy, serde::Serialize)]
enum Proof {
    Link,
    Cookie,
}

pub struct SignIns {
    shared: Arc<Shared>,
    tokens: Arc<Tokens>,
}

impl SignIns {
    pub(in crate::supervisor) fn new(shared: Arc<Shared>, tokens: Arc<Tokens>) -> Self {
        Self { shared, tokens }
    }

    /// Where people reach the console, if there is one.
    pub fn console_url(&self) -> Option<&Url> {
        self.shared.console_url.as_ref()
    }

    /// Returns the link, and when it expires. It has the caller's rights or, for a `guest`, those of a new token.
    pub async fn create_link(
        &self,
        caller: &Authorized<CreateSignInLink>,
        guest: Option<NewToken>,
    ) -> Result<(String, Timestamp)> {
        let off = || Error::invalid("the console is off; start the daemon with --console 127.0.0.1:8080");
        let console = self.console_url().ok_or_else(off)?;
        let holder = match guest {
            Some(guest) => Caller::Token(self.tokens.create(&caller.authorize()?, guest).await?.0.into()),
            None => Caller::clone(caller),
        };
        check_may_sign_in(&holder)?;
        let (code, ends_at) = self.issue(&holder, Proof::Link).await?;
        Ok((format!("{console}sign-in?code={code}"), holder.token().map_or(ends_at, |it| ends_at.min(it.expires_at))))
    }

    /// Returns the secret for a cookie.
    pub async fn with_link(&self, code: &str) -> Result<String> {
        let used = || Reason::Unauthenticated.because("the link has been used, or has expired");
        let who = self.shared.store.take_sign_in(Proof::Link.digest(code)).await?.ok_or_else(used)?;
        Ok(self.issue(&self.tokens.caller_behind(who).await?, Proof::Cookie).await?.0)
    }

    /// Returns the secret for a cookie.
    pub async fn with_token(&self, token: &str) -> Result<String> {
        let caller = self.tokens.authenticate(token).await?;
        check_may_sign_in(&caller)?;
        Ok(self.issue(&caller, Proof::Cookie).await?.0)
    }

    pub async fn identify(&self, cookie: &str) -> Result<Caller> {
        let who = self.shared.store.sign_in(Proof::Cookie.digest(cookie)).await?;
        self.tokens.caller_behind(who.ok_or_else(|| Reason::Unauthenticated.because("nobody is signed in"))?).await
    }

    pub async fn sign_out(&self, cookie: &str) -> Result<()> {
        self.shared.store.take_sign_in(Proof::Cookie.digest(cookie)).await?;
        self.tokens.announce_revocation();
        Ok(())
    }

    async fn issue(&self, caller: &Caller, proof: Proof) -> Result<(String, Timestamp)> {
        let (action, lasts) = match proof {
            Proof::Link => ("console.link_created", Duration::from_mins(10)),
            Proof::Cookie => ("console.signed_in", Duration::from_hours(12)),
        };
        let who = caller.vouched();
        let change = Change::new(caller.own_org(), &who.principal, action, &who.principal);
        let secret = new_secret(TOKEN_PREFIX)?;
        let ends_at = Timestamp::now() + lasts;
        self.shared.store.add_sign_in(proof.digest(&secret), &who, ends_at, change).await?;
        Ok((secret, ends_at))
    }
}

fn check_may_sign_in(caller: &Caller) -> Result<()> {
    match caller.role() {
        Some(role @ (Role::Runtime | Role::Delegator | Role::Session | Role::Visitor)) => {
            Err(Reason::PermissionDenied.because(format_args!("the console is not for a {role}'s token")))
        }
        Some(Role::Approver | Role::Operator | Role::Admin) | None => Ok(()),
    }
}

impl Proof {
    fn digest(self, secret: &str) -> Digest {
        Digest::of_value(&(self, secret))
    }
}
