//! Images in a registry.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::LocalBoxStream};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    errors::OciDistributionError,
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
        OciDescriptor,
    },
    secrets::RegistryAuth,
};

use super::{
    login::{self, Login},
    source::{MAX_DOCUMENT, Source, descend},
};

const MEDIA_TYPES: [&str; 4] =
    [OCI_IMAGE_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, IMAGE_MANIFEST_LIST_MEDIA_TYPE];

/// `typed` gives the user and the password, if any were given. Otherwise Docker's saved login is tried.
pub async fn read(
    client: &crate::client::Client,
    reference: &str,
    plain_http: bool,
    typed: impl FnOnce() -> Result<Option<(String, String)>>,
) -> Result<Source> {
    let image: Reference =
        reference.trim_start_matches("docker://").parse().context("it is no file and no reference")?;
    let read = async |login: Option<Login>| {
        let auth = login.clone().map_or(RegistryAuth::Anonymous, |it| RegistryAuth::Basic(it.user, it.password));
        pull(&image, plain_http, auth).await.map_err(|error| explain(error, &image, login))
    };
    if let Some((user, password)) = typed()? {
        return read(Some(Login { user, password, origin: "stdin".into() })).await;
    }
    let saved = login::saved_for(&image).unwrap_or_else(|error| {
        client.observer().note(format_args!("{error:#}; trying with no login"));
        None
    });
    match read(saved.clone()).await {
        // A public image needs no login, so one that has expired must not stand in its way.
        Err(error) if saved.is_some() => read(None).await.map_err(|_| error),
        outcome => outcome,
    }
}

/// Says what a registry's refusal means for the person who asked.
fn explain(error: anyhow::Error, image: &Reference, login: Option<Login>) -> anyhow::Error {
    use OciDistributionError::{AuthenticationFailure, UnauthorizedError};
    let registry = image.registry();
    match (error.downcast_ref(), login) {
        (Some(AuthenticationFailure(_) | UnauthorizedError { .. }), Some(Login { user, origin, .. })) => {
            anyhow!(
                "{registry} refused the user {user:?}: the password from {origin} is wrong, or the user may not read {image}"
            )
        }
        (Some(AuthenticationFailure(_) | UnauthorizedError { .. }), None) => {
            anyhow!("{image} does not exist, or needs a login; run `docker login {registry}`, or give --username")
        }
        _ => error,
    }
}

async fn pull(image: &Reference, plain_http: bool, auth: RegistryAuth) -> Result<Source> {
    let registry = Client::try_from(ClientConfig {
        protocol: if plain_http { ClientProtocol::Http } else { ClientProtocol::Https },
        connect_timeout: Some(Duration::from_secs(20)),
        read_timeout: Some(Duration::from_mins(2)),
        ..Default::default()
    })?;
    let fetch = async |image: &Reference| {
        let fetched = registry.pull_manifest_raw(image, &auth, &MEDIA_TYPES).await;
        anyhow::Ok(fetched.with_context(|| format!("fetch {image}"))?.0)
    };
    let top = fetch(image).await?;
    let (manifest, parsed) = descend(top, async |digest| fetch(&image.clone_with_digest(digest.into())).await).await?;
    let mut config = Vec::new();
    let mut chunks = blob(&registry, image, parsed.config);
    while let Some(chunk) = chunks.try_next().await? {
        config.extend(chunk);
        ensure!(config.len() as u64 <= MAX_DOCUMENT, "the configuration is over 1 MiB");
    }
    let layers = parsed.layers.into_iter().map(|layer| (layer.size.unsigned_abs(), blob(&registry, image, layer)));
    Ok(Source { label: image.whole(), manifest, config: config.into(), layers: layers.collect() })
}

fn blob(registry: &Client, image: &Reference, blob: OciDescriptor) -> LocalBoxStream<'static, Result<Bytes>> {
    let registry = registry.clone();
    let image = image.clone();
    let step = format!("fetch {}", blob.digest);
    // Fetch by digest alone: the URLs in a descriptor could point to any host.
    let open = async move { anyhow::Ok(registry.pull_blob_stream(&image, &*blob.digest).await?.err_into()) };
    futures::stream::once(open)
        .try_flatten()
        .map_err(move |error: anyhow::Error| error.context(step.clone()))
        .boxed_local()
}
