//! Signing in to the console. A sign-in has the rights of the token behind it, for no longer than that lasts.

use std::time::Duration;

use super::{
    Caller, Supervisor,
    tokens::{holder_of, new_secret},
};
use crate::model::*;

#[derive(Clone, Copy, serde::Serialize)]
enum Proof {
    Link,
    Cookie,
}

impl Supervisor {
    /// Returns the link, and when it expires.
    pub async fn create_sign_in_link(&self, caller: &Caller) -> Result<(String, Timestamp)> {
        let off = || Error::invalid("the console is off; start the daemon with --console 127.0.0.1:8080");
        let console = self.console_url().ok_or_else(off)?;
        let (code, ends_at) = self.issue(caller, Proof::Link).await?;
        Ok((format!("{console}sign-in?code={code}"), ends_at))
    }

    /// Returns the secret for a cookie.
    pub async fn sign_in_with_link(&self, code: &str) -> Result<String> {
        let used = || Reason::Unauthenticated.because("the link has been used, or has expired");
        let who = self.store.take_sign_in(Proof::Link.digest(code)).await?.ok_or_else(used)?;
        Ok(self.issue(&self.caller_behind(who).await?, Proof::Cookie).await?.0)
    }

    /// Returns the secret for a cookie.
    pub async fn sign_in_with_token(&self, token: &str) -> Result<String> {
        let caller = self.authenticate(token).await?;
        let refused = |_| Reason::PermissionDenied.because("the console is not for a runtime's token");
        caller.check_role("Admin/CreateSignInLink").map_err(refused)?;
        Ok(self.issue(&caller, Proof::Cookie).await?.0)
    }

    pub async fn signed_in(&self, cookie: &str) -> Result<Caller> {
        let who = self.store.sign_in(Proof::Cookie.digest(cookie)).await?;
        self.caller_behind(who.ok_or_else(|| Reason::Unauthenticated.because("nobody is signed in"))?).await
    }

    pub async fn sign_out(&self, cookie: &str) -> Result<()> {
        self.store.take_sign_in(Proof::Cookie.digest(cookie)).await?;
        self.revocations.send_replace(());
        Ok(())
    }

    async fn issue(&self, caller: &Caller, proof: Proof) -> Result<(String, Timestamp)> {
        let (action, lasts) = match proof {
            Proof::Link => ("console.link_created", Duration::from_mins(10)),
            Proof::Cookie => ("console.signed_in", Duration::from_hours(12)),
        };
        let who = caller.vouched();
        let change = Change::new(caller.own_org(), &caller.principal, action, &caller.principal);
        let (secret, ends_at) = (new_secret()?, Timestamp::now() + lasts);
        self.store.add_sign_in(proof.digest(&secret), &who, ends_at, change).await?;
        Ok((secret, ends_at))
    }

    /// The caller that a sign-in, or another node, vouches for.
    pub async fn caller_behind(&self, Vouched { principal, token }: Vouched) -> Result<Caller> {
        match token {
            Some(id) => holder_of(self.store.token(&id).await?),
            None => Ok(Caller { principal, token: None }),
        }
    }
}

impl Proof {
    fn digest(self, secret: &str) -> Digest {
        Digest::of_value(&(self, secret))
    }
}
