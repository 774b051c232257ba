//! The use cases. Every front door calls these, and every function passes the one [`gate`].

mod accepting;
mod agents;
mod approvals;
mod artifacts;
mod audit;
mod call;
mod caller;
mod commands;
mod environment;
mod explain;
mod format_1;
mod forwarding;
mod freezing;
mod gate;
mod guard;
mod images;
mod importing;
mod interactive;
mod janitor;
mod lifecycle;
mod links;
mod membership;
mod metrics;
mod moving;
mod named_files;
mod notifying;
mod operation;
mod output;
mod placing;
mod publishing;
mod quota;
mod reading;
mod reconcile;
mod records;
mod recovery;
mod review;
mod review_files;
mod roles;
mod session;
mod sessions;
mod sign_in;
mod slots;
mod spares;
mod staging;
mod state_dir;
mod storage;
mod succession;
mod survey;
mod tokens;
mod tools;
mod upload;
mod verdict;
mod versions;
mod workspace;
mod writes;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

pub use accepting::{ConnectionView, ToolView};
pub use caller::Caller;
pub use explain::{Explanation, Inquiry, Ruling};
pub use gate::Target;
pub use images::ImageView;
pub use importing::{ImageHeader, LayerPart};
pub use membership::NodeIdentity;
pub use output::Chunk;
use parking_lot::{Mutex, RwLock};
pub use reading::Piece;
pub use reconcile::Reconciliation;
pub use records::Event;
pub use sessions::{Opening, SessionView};
pub use storage::{Storage, migrate};
pub use tokens::Grant;
use tokio::sync::{Notify, broadcast, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use tools::Offer;
pub use upload::Part;
use url::Url;

use self::{
    call::Call, membership::Membership, metrics::Metrics, quota::Quota, session::Session, spares::Spares,
    state_dir::StateDir,
};
use crate::{
    config::Config,
    egress::{Authority, Outbound},
    images::Library,
    model::*,
    sandbox::Host,
    store::{Bucket, Store},
};

/// Changes that a watcher of pending calls may fall behind by.
const PENDING_BACKLOG: usize = 1024;

pub struct Supervisor {
    config: Arc<RwLock<Arc<Config>>>,
    store: Store,
    /// Where artifacts go, if not into the state directory.
    bucket: Option<Bucket>,
    /// Absent outside a cluster.
    membership: Option<Membership>,
    library: Library,
    authority: Arc<Authority>,
    /// As stored.
    images: Mutex<Vec<ImageRecord>>,
    /// Written to change an image, and read from choosing one until a session's record says that it uses it.
    image_lock: tokio::sync::RwLock<()>,
    /// As stored, by organization and name.
    agents: Mutex<BTreeMap<(Name, Name), Agent>>,
    /// As stored, by organization and function.
    acceptances: Mutex<BTreeMap<(Name, FunctionName), Acceptance>>,
    /// Held to change an agent, a tool, a token or the configuration.
    governing: tokio::sync::Mutex<()>,
    revocations: watch::Sender<()>,
    draining: watch::Sender<bool>,
    metrics: Metrics,
    /// Where people reach the console, if there is one.
    console_url: Option<Url>,
    outbound: Outbound,
    /// Says that the outbox has something new.
    posted: Notify,
    /// Stand-ins for sessions that are gone, through which their artifacts are read.
    archives: Mutex<HashMap<Id, Arc<Session>>>,
    /// The sessions in use. Each key has at most one, which is the truth about it.
    sessions: Mutex<HashMap<SessionKey, Arc<Session>>>,
    /// Held while a session enters `sessions`.
    loading: tokio::sync::Mutex<()>,
    /// The calls that are unfinished, or have left processes running.
    calls: Mutex<HashMap<Id, Arc<Call>>>,
    /// `None` says that changes may have been missed.
    pending_feed: broadcast::Sender<Option<Arc<ToolCall>>>,
    live_sessions: Quota,
    running_commands: Quota,
    pending_calls: Quota,
    tasks: TaskTracker,
    stopping: CancellationToken,
    spares: Spares,
    host: Arc<Host>,
    dir: StateDir,
}

impl Supervisor {
    /// Proves that this host can isolate, then picks up what the last daemon left.
    pub async fn start(
        config: Config,
        Storage { dir, store, bucket }: Storage,
        console_url: Option<Url>,
        seat: Option<NodeIdentity>,
    ) -> anyhow::Result<Arc<Self>> {
        let library = Library::open(dir.path())?;
        let host = Arc::new(Host::start(dir.path(), &dir.spool(), library.host_root())?);
        let supervisor = Arc::new(Self {
            config: Arc::new(RwLock::new(Arc::new(config))),
            images: Mutex::default(),
            image_lock: Default::default(),
            agents: Mutex::default(),
            acceptances: Mutex::default(),
            governing: Default::default(),
            revocations: Default::default(),
            draining: Default::default(),
            metrics: Metrics::default(),
            console_url,
            outbound: Outbound::default(),
            posted: Notify::new(),
            archives: Mutex::default(),
            store,
            bucket,
            membership: seat.map(Membership::new),
            library,
            authority: Arc::new(Authority::generate()?),
            sessions: Mutex::default(),
            loading: Default::default(),
            calls: Mutex::default(),
            pending_feed: broadcast::Sender::new(PENDING_BACKLOG),
            live_sessions: Quota::default(),
            running_commands: Quota::default(),
            pending_calls: Quota::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            spares: Spares::default(),
            host,
            dir,
        });
        supervisor.read_governance().await?;
        supervisor.adopt(supervisor.config(), DAEMON).await?;
        for record in supervisor.images.lock().iter() {
            // An image that is damaged says so when a session needs it.
            let _ = supervisor.library.image(record).trust(&supervisor.authority.pem());
        }
        supervisor.join().await?;
        supervisor.recover().await?;
        supervisor.restock_spares().await;
        supervisor.tasks.spawn(supervisor.clone().keep_spares());
        supervisor.tasks.spawn(supervisor.clone().keep_house());
        supervisor.tasks.spawn(supervisor.clone().deliver_notices());
        Ok(supervisor)
    }

    /// Interrupts what is running and suspends every session. Pending and approved calls wait for the next start.
    pub async fn stop(&self) {
        self.stopping.cancel();
        let sessions: Vec<_> = self.sessions.lock().values().cloned().collect();
        futures::future::join_all(sessions.iter().map(|session| self.put_away(session))).await;
        self.calls.lock().values().for_each(|call| call.stop(stopping()));
        self.tasks.close();
        self.tasks.wait().await;
        self.drop_spares().await;
        self.leave().await;
        self.store.close().await;
        self.host.stop();
    }

    /// Brings what is kept of images, agents and tools in line with the store.
    async fn read_governance(&self) -> Result<()> {
        {
            let _governing = self.governing.lock().await;
            let (agents, acceptances) = (self.store.agents().await?, self.store.acceptances().await?);
            *self.agents.lock() = agents.into_iter().map(|it| ((it.org.clone(), it.name.clone()), it)).collect();
            *self.acceptances.lock() =
                acceptances.into_iter().map(|it| ((it.org.clone(), it.function.clone()), it)).collect();
        }
        let changing = self.image_lock.write().await;
        let images = images::with_built_in(self.store.images().await?);
        *self.images.lock() = images;
        self.remove_stray_images(changing).await
    }

    /// Runs a use case to its end even if its caller hangs up, so that none is left half done.
    async fn detached<T: Send + 'static, F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.check_running()?;
        self.tasks.spawn(work(self.clone())).await?
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    pub fn console_url(&self) -> Option<&Url> {
        self.console_url.as_ref()
    }

    fn check_running(&self) -> Result<()> {
        if self.stopping.is_cancelled() { Err(stopping()) } else { Ok(()) }
    }
}

fn stopping() -> Error {
    Reason::Interrupted.because("the daemon is stopping")
}
