//! Approving, choosing and retiring images.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::{Caller, Supervisor, state_dir::remove};
use crate::{images::Image, model::*};

/// The fewest digits that stand for a digest.
const SHORT_DIGEST: usize = 12;

pub struct ImageView {
    pub record: ImageRecord,
    pub sessions: i64,
    pub packages: Vec<Package>,
}

/// The built-in image has a stored record only once it has been retired.
pub fn with_built_in(mut stored: Vec<ImageRecord>) -> Vec<ImageRecord> {
    if !stored.iter().any(|image| image.digest == HOST_IMAGE) {
        let (size, file_count, env, imported_at, approved_at) = Default::default();
        let (name, digest, source) = (HOST_IMAGE.into(), HOST_IMAGE.into(), "the host's /usr".into());
        let state = ImageState::Approved;
        stored.push(ImageRecord { name, digest, state, source, size, file_count, env, imported_at, approved_at });
    }
    stored
}

impl Supervisor {
    /// Newest first.
    pub async fn list_images(&self) -> Result<Vec<ImageView>> {
        let (uses, mut records) = (self.store.image_uses().await?, self.images.lock().clone());
        records.sort_by_key(|image| std::cmp::Reverse(image.imported_at));
        let view = |record: ImageRecord| ImageView {
            sessions: uses.get(&record.digest).copied().unwrap_or(0),
            record,
            packages: Vec::new(),
        };
        Ok(records.into_iter().map(view).collect())
    }

    pub async fn get_image(&self, reference: &str) -> Result<ImageView> {
        let view = self.image_view(self.find_image(reference, true)?).await?;
        let image = self.library.image(&view.record);
        Ok(ImageView { packages: spawn_blocking(move || image.packages()).await?, ..view })
    }

    pub async fn approve_image(self: &Arc<Self>, caller: Caller, digest: String) -> Result<ImageView> {
        self.detached(async move |this| {
            let _changing = this.image_lock.write().await;
            let (state, approved_at) = (ImageState::Approved, Some(Timestamp::now()));
            let record = ImageRecord { state, approved_at, ..this.find_image(&digest, false)? };
            this.save_image(&caller, "image.approved", record).await
        })
        .await
    }

    pub async fn retire_image(self: &Arc<Self>, caller: Caller, reference: String) -> Result<ImageView> {
        self.detached(async move |this| {
            let changing = this.image_lock.write().await;
            let record = ImageRecord { state: ImageState::Retired, ..this.find_image(&reference, true)? };
            let view = this.save_image(&caller, "image.retired", record).await?;
            drop(changing);
            this.free_images().await.map(|()| view)
        })
        .await
    }

    /// Removes the retired images that no workspace uses.
    pub(super) async fn free_images(&self) -> Result<()> {
        let is_retired = |image: &ImageRecord| image.state == ImageState::Retired && image.digest != HOST_IMAGE;
        if !self.images.lock().iter().any(is_retired) {
            return Ok(());
        }
        // First without the lock, since waiting for it holds up every sandbox's start.
        let uses = self.store.image_uses().await?;
        if !self.images.lock().iter().any(|image| is_retired(image) && !uses.contains_key(&image.digest)) {
            return Ok(());
        }
        let changing = self.image_lock.write().await;
        let (uses, records) = (self.store.image_uses().await?, self.images.lock().clone());
        for image in records.iter().filter(|image| is_retired(image) && !uses.contains_key(&image.digest)) {
            self.store.delete_image(&image.digest, change(DAEMON, "image.removed", image)).await?;
            self.images.lock().retain(|own| own.digest != image.digest);
        }
        self.remove_stray_images(changing).await
    }

    /// Those that have no record.
    pub(super) async fn remove_stray_images(&self, changing: tokio::sync::RwLockWriteGuard<'_, ()>) -> Result<()> {
        let mut doomed = Vec::new();
        for stray in self.library.strays(&self.images.lock()).map_err(Error::provider)? {
            // Out of the way at once, so that no session waits for the removal.
            let aside = self.dir.spool().join(&*Id::generate());
            std::fs::rename(stray, &aside).map_err(Error::provider)?;
            doomed.push(aside);
        }
        if !doomed.is_empty() {
            self.drop_spares().await;
        }
        drop(changing);
        Ok(spawn_blocking(move || doomed.iter().try_for_each(|dir| remove(dir))).await??)
    }

    /// In a cluster an image's record is everyone's, and its files are only where it was imported.
    pub(super) fn holds_image(&self, digest: &str) -> bool {
        self.library.path(digest).exists()
    }

    /// The digest that a new session gets from a profile's `image`: of those that it names, the one approved last.
    pub(super) fn approved_image(&self, wanted: &str) -> Result<String> {
        let images = self.images.lock();
        let named = images.iter().filter(|image| image.name == wanted || image.digest == wanted);
        let approved = named.filter(|image| image.state == ImageState::Approved).max_by_key(|image| image.approved_at);
        let missing = || Reason::ImageNotApproved.because(format_args!("no approved image is called {wanted:?}"));
        approved.map(|image| image.digest.clone()).ok_or_else(missing)
    }

    pub(super) fn image(&self, digest: &str) -> Result<Image> {
        let absent =
            || Reason::ImageNotApproved.because(format_args!("the image {digest} has not been imported on this node"));
        let record = self.find_image(digest, false)?;
        self.holds_image(digest).then(|| self.library.image(&record)).ok_or_else(absent)
    }

    /// The caller holds `image_lock`.
    pub(super) async fn save_image(&self, caller: &Caller, action: &str, record: ImageRecord) -> Result<ImageView> {
        self.store.save_image(&record, change(&caller.principal, action, &record)).await?;
        {
            let mut images = self.images.lock();
            images.retain(|own| own.digest != record.digest);
            images.push(record.clone());
        }
        self.image_view(record).await
    }

    pub(super) async fn image_view(&self, record: ImageRecord) -> Result<ImageView> {
        let sessions = self.store.image_uses().await?.get(&record.digest).copied().unwrap_or(0);
        Ok(ImageView { record, sessions, packages: Vec::new() })
    }

    pub(super) fn find_image(&self, reference: &str, by_name_too: bool) -> Result<ImageRecord> {
        let (digits, images) = (reference.trim_start_matches("sha256:"), self.images.lock());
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
