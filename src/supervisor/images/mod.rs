//! Approving, choosing and retiring images.

mod import;

use std::sync::{Arc, Weak};

pub use import::{ImageHeader, LayerPart};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::{
    access::{Authorized, Caller, rights},
    cluster::Cluster,
    shared::{Hook, Shared},
};
use crate::{
    config::{Profile, Whose},
    egress::Authority,
    images::{Image, Library},
    model::*,
    resources::{blocking, remove},
};

/// The fewest digits that stand for a digest.
const SHORT_DIGEST: usize = 12;

pub struct Images {
    shared: Arc<Shared>,
    cluster: Arc<Cluster>,
    library: Library,
    authority: Arc<Authority>,
    /// A copy of what is stored.
    records: Mutex<Vec<ImageRecord>>,
    /// Locked for writing to change an image, and for reading by [`Images::hold`].
    changing: RwLock<()>,
    /// The digests that a [`Hold`] has been narrowed to.
    pins: Mutex<Vec<Weak<str>>>,
    /// Runs when an image's files are about to go, while no sandbox can start.
    on_removal: Hook,
}

/// Keeps images in place for a session that is starting.
pub enum Hold<'a> {
    All { _changes: RwLockReadGuard<'a, ()> },
    One { _digest: Arc<str> },
}

pub struct ImageView {
    pub record: ImageRecord,
    /// How many workspaces use it, of those that the caller may see.
    pub sessions: i64,
    pub packages: Vec<Package>,
    /// What would not work under a default profile. A listing has none.
    pub needs: Vec<String>,
}

impl Images {
    pub(super) fn new(
        shared: Arc<Shared>,
        cluster: Arc<Cluster>,
        library: Library,
        authority: Arc<Authority>,
        on_removal: Hook,
    ) -> Arc<Self> {
        let (records, changing, pins) = Default::default();
        Arc::new(Self { shared, cluster, library, authority, records, changing, pins, on_removal })
    }

    /// Brings the copy in line with the store, and removes the files of images that are no longer there.
    pub(super) async fn read_stored(&self) -> Result<()> {
        let changing = self.changing.write().await;
        let stored = with_built_in(self.shared.store.images().await?);
        self.change_records(|records| *records = stored);
        self.remove_strays(changing).await
    }

    /// Readies every image for this run, in which the egress has a new certificate authority.
    pub(super) fn refresh_all(&self) {
        for record in self.records.lock().iter() {
            // An image that is damaged says so when a session needs it.
            let _ = self.library.image(record).refresh(&self.authority.pem());
        }
    }

    /// Keeps every image in place. A session holds this from choosing its image until its record says that it uses it.
    pub(super) async fn hold(&self) -> Hold<'_> {
        Hold::All { _changes: self.changing.read().await }
    }

    /// Lets go of every other image. This comes before a slow step, since a change that waits for a hold stops all
    /// sandboxes from starting.
    pub(super) fn narrow(&self, hold: &mut Hold, digest: &str) {
        let digest = Arc::from(digest);
        let mut pins = self.pins.lock();
        pins.retain(|pin| pin.strong_count() > 0);
        pins.push(Arc::downgrade(&digest));
        *hold = Hold::One { _digest: digest };
    }

    /// Every image, newest first.
    pub async fn list(&self, caller: &Authorized<rights::ListImages>) -> Result<Vec<ImageView>> {
        let uses = self.shared.store.image_uses(caller.own_org()).await?;
        let mut records = self.records.lock().clone();
        records.sort_by_key(|image| std::cmp::Reverse(image.imported_at));
        let view = |record: ImageRecord| ImageView {
            sessions: uses.get(&record.digest).copied().unwrap_or(0),
            record,
            packages: Vec::new(),
            needs: Vec::new(),
        };
        Ok(records.into_iter().map(view).collect())
    }

    pub async fn get(&self, caller: &Authorized<rights::GetImage>, reference: &str) -> Result<ImageView> {
        let view = self.view(caller, self.find(reference, true)?).await?;
        let image = self.library.image(&view.record);
        Ok(ImageView { packages: blocking(move || image.packages()).await?, ..view })
    }

    pub async fn approve(
        self: &Arc<Self>,
        caller: Authorized<rights::ApproveImage>,
        digest: String,
    ) -> Result<ImageView> {
        let this = self.clone();
        let work = async move {
            let _changing = this.changing.write().await;
            let state = ImageState::Approved;
            let approved_at = Some(Timestamp::now());
            let record = ImageRecord { state, approved_at, ..this.find(&digest, false)? };
            this.save(&caller, "image.approved", record).await
        };
        self.shared.tasks.detach(work).await
    }

    pub async fn retire(
        self: &Arc<Self>,
        caller: Authorized<rights::RetireImage>,
        reference: String,
    ) -> Result<ImageView> {
        let this = self.clone();
        let work = async move {
            let changing = this.changing.write().await;
            let record = ImageRecord { state: ImageState::Retired, ..this.find(&reference, true)? };
            let view = this.save(&caller, "image.retired", record).await?;
            drop(changing);
            this.remove_unused().await.map(|()| view)
        };
        self.shared.tasks.detach(work).await
    }

    /// Removes the retired images that no workspace uses.
    pub(super) async fn remove_unused(&self) -> Result<()> {
        let is_retired = |image: &ImageRecord| image.state == ImageState::Retired && image.digest != HOST_IMAGE;
        if !self.records.lock().iter().any(is_retired) {
            return Ok(());
        }
        // Check first without the lock, since waiting for it holds up every sandbox's start.
        let uses = self.shared.store.image_uses(None).await?;
        if !self.records.lock().iter().any(|image| is_retired(image) && !uses.contains_key(&image.digest)) {
            return Ok(());
        }
        let changing = self.changing.write().await;
        // A pin is dropped only once its use is stored, so the pins are read first.
        let pinned: Vec<_> = self.pins.lock().iter().filter_map(Weak::upgrade).map(|it| (it.to_string(), 1)).collect();
        let mut uses = self.shared.store.image_uses(None).await?;
        uses.extend(pinned);
        let records = self.records.lock().clone();
        for image in records.iter().filter(|image| is_retired(image) && !uses.contains_key(&image.digest)) {
            self.shared.store.delete_image(&image.digest, change(DAEMON, "image.removed", image)).await?;
            self.change_records(|records| records.retain(|own| own.digest != image.digest));
        }
        self.remove_strays(changing).await
    }

    /// Removes the files of images that have no record.
    async fn remove_strays(&self, changing: RwLockWriteGuard<'_, ()>) -> Result<()> {
        let mut doomed = Vec::new();
        for stray in self.library.strays(&self.records.lock()).map_err(Error::provider)? {
            // The folder is moved aside now and deleted after unlocking, so that no session waits for that.
            let aside = self.shared.dir.spool().join(&*Id::generate());
            std::fs::rename(stray, &aside).map_err(Error::provider)?;
            doomed.push(aside);
        }
        if !doomed.is_empty() {
            (self.on_removal)().await;
        }
        drop(changing);
        Ok(blocking(move || doomed.iter().try_for_each(|dir| remove(dir))).await??)
    }

    /// In a cluster an image's record is everyone's, and its files are only where it was imported.
    fn has_files_of(&self, digest: &str) -> bool {
        self.library.path(digest).exists()
    }

    /// The digest that a new session gets from a profile's `image`: of those that it names, the one approved last.
    pub(super) fn approved_digest(&self, wanted: &str) -> Result<String> {
        let images = self.records.lock();
        let named = images.iter().filter(|image| image.name == wanted || image.digest == wanted);
        let approved = named.filter(|image| image.state == ImageState::Approved).max_by_key(|image| image.approved_at);
        let missing = || Reason::ImageNotApproved.because(format_args!("no approved image is called {wanted:?}"));
        approved.map(|image| image.digest.clone()).ok_or_else(missing)
    }

    /// An image whose files are on this node.
    pub(super) fn open(&self, digest: &str) -> Result<Image> {
        let absent =
            || Reason::ImageNotApproved.because(format_args!("the image {digest} has not been imported on this node"));
        let record = self.find(digest, false)?;
        self.has_files_of(digest).then(|| self.library.image(&record)).ok_or_else(absent)
    }

    /// The layout that a session's sandbox would start with now. A workspace keeps the one that it was made with.
    pub(super) fn layout_for(&self, session: &SessionRecord, profile: &Profile) -> Result<Layout> {
        let takes_working_dir = profile.working_dir == Whose::Image;
        let takes_user = profile.user == Whose::Image;
        match session.storage {
            None if takes_working_dir || takes_user => self.open(&session.image)?.layout(takes_working_dir, takes_user),
            None if session.works_in_home => Ok(Layout::in_home()),
            None => Ok(Layout::default()),
            Some(_) if session.layout.is_in_home() => Ok(Layout::in_home()),
            Some(_) if session.layout.user.is_some() && !takes_user => Err(Reason::ImageNotApproved
                .because("the workspace belongs to its image's user, which the profile no longer takes; reset it")),
            Some(_) => Ok(session.layout.clone()),
        }
    }

    /// The layout of a session's workspace, or else that of its next.
    pub(super) fn layout_of(&self, session: &SessionRecord) -> Layout {
        let next = || self.layout_for(session, &self.shared.profile(session).ok()?).ok();
        session.storage.is_none().then(next).flatten().unwrap_or_else(|| session.layout.clone())
    }

    pub(super) fn folders_of(&self, session: &SessionRecord) -> Folders {
        let layout = self.layout_of(session);
        let records = self.records.lock();
        let own_home =
            records.iter().find(|image| image.digest == session.image).and_then(|image| image.env.get("HOME"));
        let home = own_home
            .map(String::as_str)
            .filter(|home| home.starts_with('/') && !layout.is_in_home())
            .unwrap_or(layout.home());
        Folders { working_dir: layout.working_dir().into(), home: home.into() }
    }

    /// The caller holds `changing`.
    async fn save(&self, caller: &Caller, action: &str, record: ImageRecord) -> Result<ImageView> {
        self.shared.store.save_image(&record, change(&caller.principal(), action, &record)).await?;
        self.change_records(|records| {
            records.retain(|own| own.digest != record.digest);
            records.push(record.clone());
        });
        self.view(caller, record).await
    }

    /// Changes the copy of the records, and tells the cluster where to look for each image's files.
    fn change_records(&self, change: impl FnOnce(&mut Vec<ImageRecord>)) {
        let mut records = self.records.lock();
        change(&mut records);
        let folders = records.iter().map(|record| (record.digest.clone(), self.library.path(&record.digest)));
        self.cluster.set_images(folders.collect());
    }

    async fn view(&self, caller: &Caller, record: ImageRecord) -> Result<ImageView> {
        let sessions = self.shared.store.image_uses(caller.own_org()).await?.get(&record.digest).copied().unwrap_or(0);
        let image = self.library.image(&record);
        Ok(ImageView { record, sessions, packages: Vec::new(), needs: blocking(move || image.needs()).await? })
    }

    fn find(&self, reference: &str, by_name_too: bool) -> Result<ImageRecord> {
        let digits = reference.trim_start_matches("sha256:");
        let images = self.records.lock();
        let matches = |image: &&ImageRecord| {
            let is_start =
                digits.len() >= SHORT_DIGEST && image.digest.trim_start_matches("sha256:").starts_with(digits);
            is_start || image.digest == reference || (by_name_too && image.name == reference)
        };
        match images.iter().filter(matches).collect::<Vec<_>>()[..] {
            [only] => Ok(only.clone()),
            [] if by_name_too => Err(Reason::NotFound.because(format_args!("there is no image {reference:?}"))),
            [] => Err(Reason::NotFound.because(format_args!("no image has the digest {reference:?}"))),
            _ => Err(Error::invalid(format_args!("several images are called {reference:?}; give a digest"))),
        }
    }
}

fn change(principal: &str, action: &str, image: &ImageRecord) -> Change {
    Change::new(None, principal, action, &image.digest).with("name", &image.name).with("source", &image.source)
}

/// The built-in image has a stored record only once it has been retired.
fn with_built_in(mut stored: Vec<ImageRecord>) -> Vec<ImageRecord> {
    if !stored.iter().any(|image| image.digest == HOST_IMAGE) {
        let (size, file_count, env, working_dir, user, imported_at, approved_at) = Default::default();
        let name = HOST_IMAGE.into();
        let digest = HOST_IMAGE.into();
        let source = "the host's /usr".into();
        let state = ImageState::Approved;
        stored.push(ImageRecord {
            name,
            digest,
            state,
            source,
            size,
            file_count,
            env,
            working_dir,
            user,
            imported_at,
            approved_at,
        });
    }
    stored
}
