//! Receives an image, and adds it to the library once it is whole.

use std::{
    io::{self, Read},
    pin::pin,
    sync::Arc,
};

use bytes::{Buf, Bytes};
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;

use super::{ImageView, Images};
use crate::{
    images::{Bounds, Import},
    model::*,
    policy::masking::mask,
    resources::{blocking, remove},
    supervisor::access::{Authorized, rights},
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

impl Images {
    /// An error in `parts` abandons the import. Importing an image again changes nothing.
    pub async fn import(
        self: &Arc<Self>,
        caller: Authorized<rights::ImportImage>,
        header: ImageHeader,
        parts: impl Stream<Item = Result<LayerPart>>,
    ) -> Result<ImageView> {
        if !is_image_name(&header.name) || header.name == HOST_IMAGE {
            return Err(Error::invalid("an image's name is lower-case letters, digits, ., _ and -, and not \"host\""));
        } else if self.records.lock().len() >= MAX_IMAGES {
            return Err(Error::invalid(format_args!("a host holds at most {MAX_IMAGES} images; retire some")));
        }
        let spool = self.shared.dir.spool();
        let storage = self.shared.config().storage.clone();
        let room = self.shared.resources.space.room();
        let bounds = Bounds { bytes: storage.image_size.0.min(room), files: storage.image_files };
        let (sender, mut receiver) = mpsc::channel(4);
        let unpacking = self.shared.tasks.spawn_blocking(move || {
            let mut import = Import::begin(&spool, &header.manifest, &header.config, bounds)?;
            while let Some(part) = receiver.blocking_recv() {
                import.add_layer(Layer { part, rest: &mut receiver })?;
            }
            import.finish(header.name, shorten(&mask(&header.source), 500).into_owned())
        });
        let feeding = async move {
            let mut parts = pin!(parts);
            while let Some(part) = parts.next().await {
                // Sending fails only if the unpacking has failed, and its error is reported below.
                if sender.send(part?).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let fed = self.shared.tasks.unless_stopping(feeding).await.flatten();
        let unpacked = unpacking.await?.map_err(|error| {
            error.downcast().unwrap_or_else(|error| Error::invalid(format_args!("the image was refused: {error:#}")))
        });
        let (record, dir) = fed.and(unpacked)?;

        let this = self.clone();
        let work = async move {
            let _changing = this.changing.write().await;
            let known = this.find(&record.digest, false).ok();
            match known.clone() {
                Some(known) if known.name != record.name => {
                    return Err(Error::invalid(format_args!("that image is already here, as {:?}", known.name)));
                }
                Some(known) if this.has_files_of(&known.digest) && known.user == record.user => {
                    return this.view(&caller, known).await;
                }
                // An earlier version imported it, and did not keep these two. Sandboxes may be using its files.
                Some(known) if this.has_files_of(&known.digest) => {
                    let ImageRecord { working_dir, user, .. } = record;
                    let working_dir = working_dir.filter(|dir| this.library.image(&known).has_folder(dir));
                    return this.save(&caller, "image.imported", ImageRecord { working_dir, user, ..known }).await;
                }
                _ => {}
            }
            let path = this.library.path(&record.digest);
            blocking(move || remove(&path).and_then(|()| Ok(std::fs::rename(dir.keep(), path)?))).await??;
            this.library.image(&record).refresh(&this.authority.pem()).map_err(Error::provider)?;
            let view = this.save(&caller, "image.imported", known.unwrap_or(record)).await?;
            this.cluster.announce().await;
            Ok(view)
        };
        self.shared.tasks.detach(work).await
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
