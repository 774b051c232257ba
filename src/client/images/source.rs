//! An image to import, from a file or a registry.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{TryStreamExt, stream::LocalBoxStream};
use oci_client::{
    client::current_platform_resolver,
    manifest::{OciImageManifest, OciManifest},
};

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    client::Client,
    model::Digest,
    proto::{Image, ImportImageRequest},
};

/// The size limit of a manifest, an index or a configuration. Two of them fit in one gRPC message.
pub const MAX_DOCUMENT: u64 = 1 << 20;
const MESSAGE_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Source {
    pub label: String,
    pub manifest: Bytes,
    pub config: Bytes,
    /// Each layer's size and bytes, lowest first. A layer is not read until it is sent.
    pub layers: Vec<(u64, LocalBoxStream<'static, Result<Bytes>>)>,
}

impl Source {
    pub async fn import(self, client: &Client, name: String) -> Result<Image> {
        let Self { label, manifest, config, layers } = self;
        let (sender, messages) = mpsc::channel(4);
        let progress = client.observer().progress(layers.iter().map(|(size, _)| size).sum());
        // A failure to send means that the daemon has answered already, with the reason.
        let send = async |message| drop(sender.send(message).await);
        let sending = async {
            send(ImportImageRequest { name, source: label, manifest, config, ..Default::default() }).await;
            for (_, mut layer) in layers {
                while let Some(chunk) = layer.try_next().await? {
                    progress.inc(chunk.len() as u64);
                    for data in chunk.chunks(MESSAGE_BYTES) {
                        send(ImportImageRequest { data: chunk.slice_ref(data), ..Default::default() }).await;
                    }
                }
                send(ImportImageRequest { end_of_layer: true, ..Default::default() }).await;
            }
            send(ImportImageRequest { complete: true, ..Default::default() }).await;
            Ok(())
        };
        let mut admin = client.admin();
        tokio::select! {
            Err(unreadable) = sending => Err(unreadable),
            answer = admin.import_image(ReceiverStream::new(messages)) => Ok(answer?.into_inner()),
        }
    }
}

/// Follows indexes from `document` to the manifest for this machine. `fetch` gets a document by its digest.
pub async fn descend(
    mut document: Bytes,
    fetch: impl AsyncFn(&str) -> Result<Bytes>,
) -> Result<(Bytes, OciImageManifest)> {
    for _ in 0..4 {
        ensure!(document.len() as u64 <= MAX_DOCUMENT, "the manifest is over 1 MiB");
        let entries = match serde_json::from_slice(&document).context("it has no OCI or Docker v2 manifest")? {
            OciManifest::Image(manifest) => return Ok((document, manifest)),
            OciManifest::ImageIndex(index) => index.manifests,
        };
        let only = (entries.len() == 1).then(|| entries[0].digest.clone());
        let digest = current_platform_resolver(&entries).or(only).context("it has no image for this architecture")?;
        document = fetch(&digest).await?;
        ensure!(digest == format!("sha256:{}", Digest::of(&document)), "the manifest {digest} has another digest");
    }
    bail!("its indexes are nested too deeply")
}
