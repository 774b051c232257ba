//! Artifacts' bytes on S3-compatible storage. Its address and credentials come from the `AWS_*` variables.

use std::{collections::BTreeMap, ops::Range, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use object_store::{
    ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    buffered::BufWriter,
    path::Path as Key,
};
use tokio::io::AsyncWriteExt;
use url::Url;

use crate::model::{Error, Id, Reason, Result};

/// How many 10 MiB parts of an upload are in memory at once.
const PARTS_AT_ONCE: usize = 2;

/// How long the store may be silent. A whole download has no time limit, since its reader sets the pace.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// Each source of credentials, with the variables that it needs. With none complete, the client would ask a cloud's
/// metadata service unbidden.
const SOURCES: [&[&str]; 5] = [
    &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
    &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    &["AWS_METADATA_ENDPOINT"],
];

pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    prefix: Key,
}

impl Bucket {
    /// Connects to the bucket, and checks that it is writable.
    pub async fn open(url: &Url) -> anyhow::Result<Self> {
        let open = async {
            let variables =
                std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
            let variables = variables.filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty()).collect();
            check_source_of_credentials(&variables)?;
            let objects = Arc::new(client_settings(&variables).with_url(url.as_str()).build()?);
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

    /// Without a range, it gets the whole.
    pub async fn get(&self, id: &Id, range: Option<Range<u64>>) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        match self.objects.get_opts(&self.key(id), GetOptions::new().with_range(range)).await {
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

fn check_source_of_credentials(variables: &BTreeMap<String, String>) -> anyhow::Result<()> {
    let is_set = |name: &&&str| variables.contains_key(**name);
    if SOURCES.iter().any(|source| source.iter().all(|name| is_set(&name))) {
        return Ok(());
    }
    let half_set =
        SOURCES.iter().find_map(|source| source.iter().find(is_set).zip(source.iter().find(|it| !is_set(it))));
    match half_set {
        Some((set, missing)) => anyhow::bail!("{set} is set, and needs {missing} too"),
        None => anyhow::bail!("set one of {}", SOURCES.map(|source| source.join(" with ")).join(", ")),
    }
}

/// Our defaults, and over them whatever the variables say.
fn client_settings(variables: &BTreeMap<String, String>) -> AmazonS3Builder {
    let defaults = AmazonS3Builder::new()
        .with_client_options(ClientOptions::new().with_timeout_disabled().with_read_timeout(SILENCE_TIMEOUT))
        .with_retry(RetryConfig { max_retries: 3, retry_timeout: SILENCE_TIMEOUT, ..Default::default() })
        // Some stores lack the call that deletes many objects.
        .with_config(AmazonS3ConfigKey::DisableBulkDelete, "true");
    let known = variables.iter().filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)));
    known.fold(defaults, |settings, (key, value)| settings.with_config(key, value))
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::provider(format_args!("the object store failed: {cause}"))
}
