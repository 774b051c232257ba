//! Builds sandboxes: for a session that needs one, and as spares ahead of need.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    sync::Arc,
    time::{Duration, Instant},
};

use tempfile::TempPath;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    copies::settle_arrivals,
    live::{LiveSandbox, adapt_to},
    seed,
    session::Session,
    spares::Spares,
};
use crate::{
    config::{Profile, RootMode, Whose},
    egress::{self, Authority, Egress},
    model::*,
    resources::{Account, Work, blocking},
    sandbox::{Host, LaunchError, Layers, NetworkSockets, Root, Sandbox, Spec},
    supervisor::{
        images::{Hold, Images},
        shared::Shared,
    },
};

/// The wait before a spare is replaced, so that building it does not slow the new session's first command.
const RESTOCK_PAUSE: Duration = Duration::from_millis(10);

/// The room that a session must have to get a workspace. An empty one takes less.
pub(super) const NEW_WORKSPACE: u64 = 1 << 20;

pub struct SandboxFactory {
    shared: Arc<Shared>,
    images: Arc<Images>,
    host: Arc<Host>,
    authority: Arc<Authority>,
    spares: Arc<Spares>,
}

/// What a sandbox's egress goes by.
struct Network {
    policy: Box<dyn Fn() -> egress::Policy + Send + Sync>,
    changes: watch::Receiver<()>,
    span: tracing::Span,
}

impl SandboxFactory {
    pub fn new(
        shared: Arc<Shared>,
        images: Arc<Images>,
        host: Arc<Host>,
        authority: Arc<Authority>,
        spares: Arc<Spares>,
    ) -> Arc<Self> {
        Arc::new(Self { shared, images, host, authority, spares })
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// `None` means that the session's disk is damaged.
    pub(super) async fn launch(&self, session: &Session, images: &mut Hold<'_>) -> Result<Option<Arc<LiveSandbox>>> {
        let record = session.record();
        let profile = self.shared.profile(&record)?;
        let is_new = record.storage.is_none();
        if is_new {
            session.account.check_room(NEW_WORKSPACE)?;
            // A workspace with no files yet may not use a retired image, so its image is chosen again.
            let approved = |wanted| self.images.approved_digest(wanted);
            let digest = approved(&record.image).or_else(|_| approved(&profile.image))?;
            session.edit(|record| record.image = digest);
        }
        let image = self.images.open(&session.record().image)?;
        let layout = self.images.layout_for(&session.record(), &profile)?;
        let seeds = if is_new { image.seeds(&layout) } else { Vec::new() };

        let began = Instant::now();
        fs::create_dir_all(self.shared.dir.outputs(&session.id)).map_err(Error::provider)?;
        let spec = spec_for(&profile, image.root, layout.clone());
        let disk = self.shared.dir.disk(&session.id);
        session.edit(|record| {
            record.writable_root = spec.writable_root;
            record.layout = layout.clone();
        });
        let launched = match is_new.then(|| self.spares.take(&spec, &disk)).flatten() {
            Some(spare) => Ok(spare),
            None => {
                let (host, shared, account, spec) =
                    (self.host.clone(), self.shared.clone(), session.account.clone(), spec.clone());
                let workspace = WorkspaceId::of_session(&record);
                let launch = move || {
                    settle_arrivals(&shared.dir, &account, &workspace).map(|()| host.launch(&spec, &disk, is_new))
                };
                blocking(launch).await??
            }
        };
        let launched = match launched {
            Ok(launched) => launched,
            Err(LaunchError::DamagedDisk) => return Ok(None),
            Err(LaunchError::Fault(fault)) => return Err(Error::provider(fault)),
        };
        self.shared.metrics.sandbox_start.observe(began.elapsed().as_secs_f64());

        let live = self.assemble(launched, spec, image.env, &session.account, self.network_of(session, &record))?;
        if !seeds.is_empty() {
            self.images.narrow(images, &session.record().image);
        }
        if let Err(error) = seed::fill(&live, seeds).await {
            let account = session.account.clone();
            let disk = self.shared.dir.disk(&session.id);
            let discard = move || {
                live.stop();
                account.remove_disk(&disk)
            };
            blocking(discard).await??;
            return Err(error);
        }
        Ok(Some(live))
    }

    /// A sandbox in memory for the workspace that `record` describes, with the files of a pack.
    pub(super) async fn launch_from_pack(
        &self,
        session: &Session,
        record: &SessionRecord,
        pack: File,
    ) -> Result<Arc<LiveSandbox>> {
        let image = self.images.open(&record.image)?;
        let spec = spec_for(&self.shared.profile(record)?, image.root, record.layout.clone());
        fs::create_dir_all(self.shared.dir.outputs(&session.id)).map_err(Error::provider)?;
        let (host, own_spec) = (self.host.clone(), spec.clone());
        let fill = move || {
            let (sandbox, sockets) = host.launch_beside(&own_spec, None).map_err(Error::provider)?;
            sandbox.files()?.unpack(&pack)?;
            Result::<_>::Ok((sandbox, sockets))
        };
        let launched = session.account.run(Work::Long, fill).await??;
        self.assemble(launched, spec, image.env, &session.account, self.network_of(session, record))
    }

    /// A sandbox like `base` that reaches no host. Without layers, its folders are empty.
    pub(super) async fn launch_beside(
        &self,
        base: &LiveSandbox,
        layers: Option<Arc<Layers>>,
    ) -> Result<Arc<LiveSandbox>> {
        let (host, spec) = (self.host.clone(), base.spec.clone());
        let launch = move || {
            host.launch_beside(&spec, layers.as_deref()).inspect_err(|_| layers.iter().for_each(|it| it.remove()))
        };
        let launched = base.account.run(Work::Long, launch).await?.map_err(Error::provider)?;
        let network = self.shared.config().network.clone();
        let closed = move || egress::Policy {
            allowlist: Arc::default(),
            secrets: Arc::default(),
            network: network.clone(),
            max_connections: 1,
        };
        let network = Network { policy: Box::new(closed), changes: watch::channel(()).1, span: tracing::Span::none() };
        self.assemble(launched, base.spec.clone(), base.env.clone(), &base.account, network)
    }

    /// A sandbox on the host's own programs that belongs to no session, and whose network nobody serves. Its disk goes
    /// with the path.
    pub(super) async fn launch_scratch(&self, limits: Limits) -> Result<(Sandbox, TempPath)> {
        let root = self.images.open(HOST_IMAGE)?.root;
        let spec = Spec { root, writable_root: false, limits, layout: Layout::default(), mounts: BTreeMap::new() };
        let disk = TempPath::try_from_path(self.shared.dir.spool().join(&*Id::generate())).map_err(Error::provider)?;
        let host = self.host.clone();
        blocking(move || Ok((host.launch(&spec, &disk, true).map_err(Error::provider)?.0, disk))).await?
    }

    fn assemble(
        &self,
        (sandbox, sockets): (Sandbox, NetworkSockets),
        spec: Spec,
        env: BTreeMap<String, String>,
        account: &Account,
        Network { policy, changes, span }: Network,
    ) -> Result<Arc<LiveSandbox>> {
        let serve = || {
            Egress::serve(sockets, sandbox.socket_owners(), self.authority.clone(), account.clone(), policy, changes)
        };
        Ok(Arc::new(LiveSandbox {
            disk: sandbox.disk().map(|disk| account.attach(disk)).transpose()?,
            egress: span.in_scope(serve).map_err(Error::provider)?,
            sandbox,
            account: account.clone(),
            limits: spec.limits.clone(),
            env: adapt_to(&spec.layout, env),
            layout: spec.layout.clone(),
            spec,
            forwarded: Arc::default(),
            stopped: CancellationToken::new(),
        }))
    }

    /// The egress asks for its policy at each connection, so a reload holds at once.
    fn network_of(&self, session: &Session, record: &SessionRecord) -> Network {
        let span = tracing::info_span!(parent: None, "egress", session = %session.id);
        let config = self.shared.watch_config();
        let SessionRecord { profile, generation, .. } = record.clone();
        let permissions = session.permissions.clone();
        let policy = move || {
            let config = config.borrow();
            let profile = config.profiles.get(&profile);
            let opened = permissions.open_hosts(config.policy(), generation);
            egress::Policy {
                allowlist: profile.map(|profile| profile.network.with_opened(&opened)).unwrap_or_default(),
                secrets: profile.map(|profile| profile.secrets.clone()).unwrap_or_default(),
                network: config.network.clone(),
                max_connections: profile.map_or(0, |profile| profile.limits.connections as usize),
            }
        };
        Network { policy: Box::new(policy), changes: session.permissions.watch(), span }
    }

    /// Replaces all spares, at the start and after a reload. The new ones are built for the default profile.
    pub async fn restock_spares(&self) {
        self.spares.discard().await;
        if let Ok((_, profile)) = self.shared.profile_for(&Name::default(), &Name::default(), None)
            && let Ok(image) = self.images.approved_digest(&profile.image).and_then(|digest| self.images.open(&digest))
            && let Ok(layout) = image.layout(profile.working_dir == Whose::Image, profile.user == Whose::Image)
        {
            for _ in 0..self.shared.config().lifecycle.spare_sandboxes {
                self.spares.want(&spec_for(&profile, image.root.clone(), layout.clone()));
            }
        }
        self.build_spares().await;
    }

    /// Replaces each spare that is taken, until the daemon stops.
    pub async fn keep_spares(self: Arc<Self>) {
        while self.shared.tasks.unless_stopping(self.spares.wanted()).await.is_ok() {
            tokio::time::sleep(RESTOCK_PAUSE).await;
            self.build_spares().await;
        }
    }

    async fn build_spares(&self) {
        while !self.shared.tasks.is_stopping() {
            // The removal of an image waits for this, and then takes the spares with it.
            let _image_kept = self.images.hold().await;
            if self.shared.resources.space.room() < NEW_WORKSPACE || !self.spares.build_next().await {
                return;
            }
        }
    }
}

fn spec_for(profile: &Profile, root: Root, layout: Layout) -> Spec {
    let writable_root = profile.root == RootMode::Writable;
    Spec { root, writable_root, limits: profile.limits.clone(), layout, mounts: profile.mounts.clone() }
}
