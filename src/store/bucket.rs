//! Artifacts' bytes on S3-compatible storage. Its address and credentials come from the `AWS_*` variables.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use object_store::{
    ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder, buffered::BufWriter, path::Path as Key,
};
use tokio::io::AsyncWriteExt;
use url::Url;

use crate::model::{Error, Id, Reason, Result};

/// How many 10 MiB parts of an upload are in memory at once.
const PARTS_AT_ONCE: usize = 2;

pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    prefix: Key,
}

impl Bucket {
    /// Connects to the bucket, and checks that it is writable.
    pub async fn open(url: &Url) -> anyhow::Result<Self> {
        let open = async {
            // Require an explicit source of credentials. Otherwise the client would query a cloud's metadata service.
            let sources = [
                "AWS_ACCESS_KEY_ID",
                "AWS_WEB_IDENTITY_TOKEN_FILE",
                "AWS_CONTAINER_CREDENTIALS_FULL_URI",
                "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                "AWS_METADATA_ENDPOINT",
            ];
            anyhow::ensure!(
                sources.iter().any(|name| std::env::var_os(name).is_some()),
                "set one of {}",
                sources.join(", ")
            );
            let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..Default::default() };
            let objects = Arc::new(AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry).build()?);
            let bucket = Self { objects, prefix: Key::from_url_path(url.path())? };
            let probe = Id::generate();
            bucket.objects.put(&bucket.key(&probe), "probe".into()).await?;
            bucket.remove(&probe).await?;
            anyhow::Ok(bucket)
        };
        open.await.with_context(|| format!("use {url} for artifacts"))
    }

    pub async fn put(&self, id: &Id, file: &Path) -> Result<()> {
        let mut object = BufWriter::new(self.objects.clone(), self.key(id)).with_max_concurrency(PARTS_AT_ONCE);
        let copy = async {
            let mut file = tokio::io::BufReader::with_capacity(256 << 10, tokio::fs::File::open(file).await?);
            tokio::io::copy_buf(&mut file, &mut object).await
        };
        if let Err(error) = copy.await {
            let _ = object.abort().await;
            return Err(failure(error));
        }
        object.shutdown().await.map_err(failure)
    }

    pub async fn get(&self, id: &Id) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        match self.objects.get(&self.key(id)).await {
            Err(object_store::Error::NotFound { .. }) => Err(Reason::NotFound.because("the artifact's object is gone")),
            found => Ok(found.map_err(failure)?.into_stream().map_err(failure)),
        }
    }

    pub async fn remove(&self, id: &Id) -> Result<()> {
        match self.objects.delete(&self.key(id)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            other => other.map_err(failure),
        }
    }

    fn key(&self, id: &Id) -> Key {
        self.prefix.parts().chain([(**id).into()]).collect()
    }
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::provider(format_args!("the object store failed: {cause}"))
}
