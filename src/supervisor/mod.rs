//! The use cases, which every front door calls. Each folder is a part that owns its state. [`Supervisor`] only builds
//! the parts, starts them and stops them.
//!
//! A part uses only those that come before it here: `shared`, `access`, `cluster`, `governance`, `images`, `webhooks`,
//! `sessions`, `gate`, `functions`, `links`, `upkeep`.

mod access;
mod cluster;
pub mod functions;
mod gate;
mod governance;
mod images;
mod links;
mod sessions;
mod shared;
mod upkeep;
mod webhooks;

use std::sync::Arc;

pub use access::{Authorized, Caller, NewToken, rights};
use access::{SignIns, Tokens};
use cluster::Cluster;
pub use cluster::NodeIdentity;
use futures::FutureExt;
pub use gate::{
    AtWork, Chunk, ConnectionView, DescribeCall, Event, Explanation, Giving, Inquiry, Offer, Piece, Ruling, Target,
    ToolView,
};
use gate::{Dependencies, Gate};
use governance::{AcceptedTools, Agents, Audit, Configuration};
use images::Images;
pub use images::{ImageHeader, ImageView, LayerPart};
use links::Links;
pub use links::Presented;
pub use sessions::{Opening, Ranking, Reconciliation, SessionUse, SessionView, Update};
use sessions::{SandboxFactory, Sessions, Spares};
pub use shared::{Gauge, Metrics, Storage, migrate};
use shared::{Hook, Shared, log_failure};
use upkeep::{Accounting, Cleanup, Failover, Signals};
use url::Url;
use webhooks::Webhooks;

use crate::{
    config::Config,
    egress::Authority,
    images::Library,
    model::{DAEMON, LinkSite},
    resources::{Quota, Resources},
    sandbox::Host,
};

pub struct Supervisor {
    pub tokens: Arc<Tokens>,
    pub sign_ins: SignIns,
    pub cluster: Arc<Cluster>,
    pub configuration: Arc<Configuration>,
    pub agents: Arc<Agents>,
    pub audit: Audit,
    pub images: Arc<Images>,
    pub sessions: Arc<Sessions>,
    pub gate: Arc<Gate>,
    pub links: Arc<Links>,
    shared: Arc<Shared>,
    spares: Arc<Spares>,
    factory: Arc<SandboxFactory>,
}

/// Where people reach the daemon. Each is absent if it is off.
#[derive(Clone)]
pub struct PublicUrls {
    pub console: Option<Url>,
    pub links: Option<Url>,
}

impl Supervisor {
    /// Proves that this host can isolate, then picks up what the last daemon left. Only a node of a cluster has an
    /// `identity`.
    pub async fn start(
        config: Config,
        storage: Storage,
        urls: PublicUrls,
        identity: Option<NodeIdentity>,
    ) -> anyhow::Result<Arc<Self>> {
        let (this, upkeep) = Self::build(config, storage, urls, identity)?;
        let Upkeep { signals, failover, cleanup, accounting } = upkeep;
        let tasks = &this.shared.tasks;

        signals.read_governance().await?;
        this.configuration.put_in_force(this.shared.config(), DAEMON).await?;
        this.images.refresh_all();
        if this.cluster.is_member() {
            this.cluster.join().await?;
            tasks.spawn_until_stopped(signals.run());
            tasks.spawn_until_stopped(failover.run());
        }

        tasks.spawn_until_stopped(this.gate.grants().clone().follow_revocations(this.tokens.watch_revocations()));
        this.gate.grants().end_disallowed().await?;
        this.sessions.recover().await?;
        cleanup.remove_stray_artifacts().await?;
        this.gate.recover().await?;

        this.resources().space.database_reserve.refill();
        tasks.spawn_until_stopped(accounting.run());
        this.factory.restock_spares().await;
        tasks.spawn(this.factory.clone().keep_spares());
        tasks.spawn(cleanup.webhooks.clone().run());
        tasks.spawn(cleanup.run());
        Ok(Arc::new(this))
    }

    /// Interrupts what is running and suspends every session. Pending and approved calls wait for the next start.
    pub async fn stop(&self) {
        self.shared.tasks.begin_stopping();
        self.sessions.suspend_all().await;
        self.gate.calls().stop_all();
        self.shared.tasks.wait().await;
        self.spares.discard().await;
        self.cluster.leave().await;
        self.shared.store.close().await;
        self.factory.host().stop();
    }

    pub fn resources(&self) -> &Arc<Resources> {
        &self.shared.resources
    }

    pub fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    fn build(
        config: Config,
        storage: Storage,
        urls: PublicUrls,
        identity: Option<NodeIdentity>,
    ) -> anyhow::Result<(Self, Upkeep)> {
        let (shared, switches) = Shared::new(config, storage, urls.console);
        let library = Library::open(shared.dir.path())?;
        let host = Arc::new(Host::start(shared.dir.path(), &shared.dir.spool(), library.host_root())?);
        let authority = Arc::new(Authority::generate()?);
        let live_sessions = Quota::default();

        let tokens = Tokens::new(shared.clone());
        let cluster = Cluster::new(shared.clone(), host.clone(), identity, live_sessions.clone());
        let agents = Agents::new(shared.clone());
        let accepted_tools = AcceptedTools::new(shared.clone());
        let webhooks = Webhooks::new(shared.clone());
        let spares = Spares::new(shared.clone(), host.clone());
        let discard_spares = hook(&spares, |spares| async move { spares.discard().await });
        let images = Images::new(shared.clone(), cluster.clone(), library, authority.clone(), discard_spares);
        let factory = SandboxFactory::new(shared.clone(), images.clone(), host.clone(), authority, spares.clone());
        let sessions = Sessions::new(
            shared.clone(),
            cluster.clone(),
            agents.clone(),
            images.clone(),
            factory.clone(),
            live_sessions,
        );
        let gate = Gate::new(Dependencies {
            shared: shared.clone(),
            cluster: cluster.clone(),
            sessions: sessions.clone(),
            images: images.clone(),
            agents: agents.clone(),
            accepted_tools: accepted_tools.clone(),
            webhooks: webhooks.clone(),
        });
        let after_reload = hook(&Arc::new((gate.clone(), factory.clone())), |parts| async move {
            let (gate, factory) = &*parts;
            log_failure(gate.grants().end_disallowed().await);
            factory.restock_spares().await;
        });
        let configuration = Configuration::new(shared.clone(), cluster.clone(), switches, host.storage(), after_reload);

        let sign_ins = SignIns::new(shared.clone(), tokens.clone());
        let audit = Audit::new(shared.clone());
        let links = Arc::new(Links {
            shared: shared.clone(),
            tokens: tokens.clone(),
            sessions: sessions.clone(),
            gate: gate.clone(),
            site: urls.links.map(LinkSite),
        });
        let this = Self {
            tokens,
            sign_ins,
            cluster,
            configuration,
            agents,
            audit,
            images,
            sessions,
            gate,
            links,
            shared,
            spares,
            factory,
        };
        let upkeep = this.upkeep(accepted_tools, webhooks);
        Ok((this, upkeep))
    }

    fn upkeep(&self, accepted_tools: Arc<AcceptedTools>, webhooks: Arc<Webhooks>) -> Upkeep {
        let Self { shared, cluster, tokens, agents, images, sessions, gate, .. } = self;
        Upkeep {
            signals: Signals {
                shared: shared.clone(),
                cluster: cluster.clone(),
                tokens: tokens.clone(),
                agents: agents.clone(),
                accepted_tools,
                images: images.clone(),
                calls: gate.calls().clone(),
            },
            failover: Failover {
                shared: shared.clone(),
                cluster: cluster.clone(),
                sessions: sessions.clone(),
                calls: gate.calls().clone(),
            },
            accounting: Accounting { shared: shared.clone(), sessions: sessions.clone(), gate: gate.clone() },
            cleanup: Cleanup {
                shared: shared.clone(),
                sessions: sessions.clone(),
                gate: gate.clone(),
                images: images.clone(),
                webhooks,
            },
        }
    }
}

/// The background tasks, before they are started.
struct Upkeep {
    signals: Signals,
    failover: Failover,
    cleanup: Cleanup,
    accounting: Accounting,
}

fn hook<T: Send + Sync + 'static, F: Future<Output = ()> + Send + 'static>(
    part: &Arc<T>,
    work: fn(Arc<T>) -> F,
) -> Hook {
    let part = part.clone();
    Box::new(move || work(part.clone()).boxed())
}
