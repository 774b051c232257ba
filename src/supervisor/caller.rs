//! Who is asking, and what is theirs to see.

use std::sync::Arc;

use crate::model::*;

/// An authenticated principal.
#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: String,
    /// Absent for root and the daemon's own user on the Unix socket, who could mint any token, and may do everything.
    pub token: Option<Arc<Token>>,
}

impl Caller {
    pub fn local(uid: u32) -> Self {
        Self { principal: format!("uid:{uid}"), token: None }
    }

    pub fn vouched(&self) -> Vouched {
        Vouched { principal: self.principal.clone(), token: self.token.as_ref().map(|token| token.id.clone()) }
    }

    pub fn role(&self) -> Option<Role> {
        self.token.as_ref().map(|token| token.role)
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
        self.token.as_ref()?.org.as_ref()
    }

    /// The agents that it is limited to. An empty list means no limit.
    pub fn agents(&self) -> &[Name] {
        self.token.as_ref().map_or(&[], |token| &token.agents)
    }

    pub fn reaches(&self, org: &Name, agent: &Name) -> bool {
        self.own_org().is_none_or(|own| own == org) && (self.agents().is_empty() || self.agents().contains(agent))
    }

    pub fn sees(&self, call: &ToolCall) -> bool {
        self.reaches(&call.key.org, &call.agent) && (self.role() != Some(Role::Runtime) || self.made(call))
    }

    pub fn made(&self, call: &ToolCall) -> bool {
        call.principal == self.principal
    }
}
