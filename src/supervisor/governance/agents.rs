//! Drift: noticing that an agent is no longer what was reviewed.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    model::*,
    policy::guard,
    supervisor::{
        access::{Authorized, Caller, rights},
        shared::Shared,
    },
};

const MAX_FIELD_BYTES: usize = 1000;
const AGENTS_PER_ORG: usize = 10_000;

pub struct Agents {
    shared: Arc<Shared>,
    /// A copy of what is stored, by organization and name.
    agents: Mutex<BTreeMap<(Name, Name), Agent>>,
    /// Held to change an agent.
    changing: tokio::sync::Mutex<()>,
}

impl Agents {
    pub(in crate::supervisor) fn new(shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self { shared, agents: Mutex::default(), changing: Default::default() })
    }

    /// Brings the copy in line with the store.
    pub(in crate::supervisor) async fn read_stored(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        let stored = self.shared.store.agents().await?;
        *self.agents.lock() = stored.into_iter().map(|it| ((it.org.clone(), it.name.clone()), it)).collect();
        Ok(())
    }

    /// The agents that the configuration lists and those that have been reported on, by organization and name.
    pub fn list(&self, caller: &Authorized<rights::ListAgents>, org: Option<Name>) -> Result<Vec<Agent>> {
        let org = caller.org_filter(org)?;
        let config = self.shared.config();
        let listed =
            config.orgs.iter().flat_map(|(org, its)| its.agents.keys().map(|name| (org.clone(), name.clone())));
        let mut all: BTreeMap<_, _> =
            listed.map(|(org, name)| ((org.clone(), name.clone()), Agent { org, name, ..Agent::default() })).collect();
        all.extend(self.agents.lock().clone());
        Ok(all.into_values().filter(|agent| org.as_ref().is_none_or(|org| *org == agent.org)).collect())
    }

    /// The known agents, and "default" in each organization that takes any agent.
    pub fn list_possible(&self, caller: &Authorized<rights::ListAgents>) -> Result<Vec<Agent>> {
        let mut agents = self.list(caller, None)?;
        let config = self.shared.config();
        let open = config.orgs.iter().filter(|(_, org)| org.agents.is_empty()).map(|(name, _)| name.clone());
        for org in open.chain(config.orgs.is_empty().then(|| caller.own_org().cloned().unwrap_or_default())) {
            let any = Agent { org, ..Agent::default() };
            if caller.reaches(&any.org, &any.name) && self.agent(&any.org, &any.name).is_none() {
                agents.push(any);
            }
        }
        Ok(agents)
    }

    /// `digest` is that of the report which the operator saw.
    pub async fn review(
        self: &Arc<Self>,
        caller: Authorized<rights::ReviewAgent>,
        org: Option<Name>,
        name: Name,
        digest: Digest,
    ) -> Result<Agent> {
        let org = caller.org(org)?;
        let this = self.clone();
        let work = async move {
            let _changing = this.changing.lock().await;
            let unknown = || Reason::NotFound.because(format_args!("no runtime has reported on \"{name}\""));
            let agent = this.agent(&org, &name).ok_or_else(unknown)?;
            if agent.digest() != digest {
                return Err(Reason::ReviewChanged.because("the agent has been reported otherwise since"));
            }
            let last_review = Some((caller.principal().clone(), Timestamp::now()));
            let agent = Agent { reviewed: agent.reported.clone(), drifted: false, last_review, ..agent };
            this.save(&caller, "agent.reviewed", agent).await
        };
        self.shared.tasks.detach(work).await
    }

    /// Records what a runtime says about an agent. The first report is taken as reviewed.
    pub(in crate::supervisor) async fn note_report(
        &self,
        caller: &Caller,
        org: &Name,
        name: &Name,
        report: &AgentReport,
    ) -> Result<()> {
        let fields = [&*report.owner, &report.purpose, &report.prompt_digest];
        if fields.iter().any(|field| field.len() > MAX_FIELD_BYTES) {
            return Err(Error::invalid(format_args!(
                "each field of an agent's report is at most {MAX_FIELD_BYTES} bytes"
            )));
        }
        guard::check_names("the agent's report", fields)?;
        let _changing = self.changing.lock().await;
        let reported = Some(report.clone());
        let (action, agent) = match self.agent(org, name) {
            Some(known) if known.reported == reported => return Ok(()),
            Some(known) => ("agent.drifted", Agent { reported, drifted: true, ..known }),
            None if self.agents.lock().keys().filter(|(own, _)| own == org).count() >= AGENTS_PER_ORG => {
                return Err(Error::invalid(format_args!("an organization has at most {AGENTS_PER_ORG} agents")));
            }
            None => {
                let org = org.clone();
                let name = name.clone();
                ("agent.reported", Agent { org, name, reviewed: reported.clone(), reported, ..Agent::default() })
            }
        };
        self.save(caller, action, agent).await.map(drop)
    }

    pub(in crate::supervisor) fn has_drifted(&self, org: &Name, name: &Name) -> bool {
        self.agents.lock().get(&(org.clone(), name.clone())).is_some_and(|agent| agent.drifted)
    }

    fn agent(&self, org: &Name, name: &Name) -> Option<Agent> {
        self.agents.lock().get(&(org.clone(), name.clone())).cloned()
    }

    async fn save(&self, caller: &Caller, action: &str, agent: Agent) -> Result<Agent> {
        let mut change = Change::new(Some(&agent.org), &caller.principal(), action, &agent.name);
        if let Some(AgentReport { owner, purpose, prompt_digest }) = &agent.reported {
            change = change.with("owner", owner).with("purpose", purpose).with("prompt_digest", prompt_digest);
        }
        self.shared.store.save_agent(&agent, change).await?;
        self.agents.lock().insert((agent.org.clone(), agent.name.clone()), agent.clone());
        Ok(agent)
    }
}
