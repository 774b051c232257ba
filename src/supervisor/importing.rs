//! Receives an image, and adds it to the library once it is whole.

use std::{
    io::{self, Read},
    pin::pin,
    sync::Arc,
};

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{Caller, ImageView, Supervisor, state_dir::remove, stopping};
use crate::{
    images::{Bounds, Import},
    model::*,
    policy::masking::mask,
};

const MAX_IMAGES: usize = 1000;

pub struct ImageHeader {
    pub name: String,
    pub source: String,
    pub manifest: Bytes,
    pub config: Bytes,
}

pub struct LayerPart {
    pub data: Bytes,
    pub is_last: bool,
}

/// One layer, read from the parts as they arrive.
struct Layer<'a> {
    part: LayerPart,
    rest: &'a mut mpsc::Receiver<LayerPart>,
}

impl Supervisor {
    /// An error in `parts` abandons the import. Importing an image again changes nothing.
    pub async fn import_image(
        self: &Arc<Self>,
        caller: Caller,
        header: ImageHeader,
        parts: impl Stream<Item = Result<LayerPart>>,
    ) -> Result<ImageView> {
        if !is_image_name(&header.name) || header.name == HOST_IMAGE {
            return Err(Error::invalid("an image's name is lower-case letters, digits, ., _ and -, and not \"host\""));
        } else if self.images.lock().len() >= MAX_IMAGES {
            return Err(Error::invalid(format_args!("a host holds at most {MAX_IMAGES} images; retire some")));
        }
        let (spool, storage) = (self.dir.spool(), self.config().storage.clone());
        let room = self.dir.free_space()?.0.saturating_sub(storage.min_free.0);
        let bounds = Bounds { bytes: storage.image_size.0.min(room), files: storage.image_files };
        let (sender, mut receiver) = mpsc::channel(4);
        let unpacking = self.tasks.spawn_blocking(move || {
            let mut import = Import::begin(&spool, &header.manifest, &header.config, bounds)?;
            while let Some(part) = receiver.blocking_recv() {
                import.add_layer(Layer { part, rest: &mut receiver })?;
            }
            import.finish(header.name, shorten(&mask(&header.source), 500).into_owned())
        });
        let feeding = async move {
            let mut parts = pin!(parts);
            while let Some(part) = parts.next().await {
                // The unpacking has failed, and says why.
                if sender.send(part?).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let fed = self.stopping.run_until_cancelled(feeding).await.unwrap_or_else(|| Err(stopping()));
        let unpacked = unpacking.await?.map_err(|error| {
            error.downcast().unwrap_or_else(|error| Error::invalid(format_args!("the image was refused: {error:#}")))
        });
        let (record, dir) = fed.and(unpacked)?;

        self.detached(async move |this| {
            let _changing = this.image_lock.write().await;
            let known = this.find_image(&record.digest, false).ok();
            match known.clone() {
                Some(known) if known.name != record.name => {
                    return Err(Error::invalid(format_args!("that image is already here, as {:?}", known.name)));
                }
                Some(known) if this.holds_image(&known.digest) => return this.image_view(known).await,
                _ => {}
            }
            let path = this.library.path(&record.digest);
            spawn_blocking(move || remove(&path).and_then(|()| Ok(std::fs::rename(dir.keep(), path)?))).await??;
            this.library.image(&record).trust(&this.authority.pem()).map_err(Error::provider)?;
            let view = this.save_image(&caller, "image.imported", known.unwrap_or(record)).await?;
            this.announce().await;
            Ok(view)
        })
        .await
    }
}

impl Read for Layer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.data.is_empty() && !self.part.is_last {
            self.part = self.rest.blocking_recv().ok_or_else(|| io::Error::other("the stream ended inside a layer"))?;
        }
        (&mut self.part.data).reader().read(buffer)
    }
}
