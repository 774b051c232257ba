//! The logins that `docker login` has saved.

use std::{env, fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::Reference;

/// Docker keeps its own registry's login under this key.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: String,
    /// Where it came from, for a message that says it is wrong.
    pub origin: String,
}

/// The login for an image's registry, from Docker's file or from the helper that the file names.
pub fn saved_for(image: &Reference) -> Result<Option<Login>> {
    let folder = env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")));
    let Some(path) = folder.map(|folder| folder.join("config.json")) else { return Ok(None) };
    let origin = path.display().to_string();
    let settings = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other.with_context(|| format!("read {origin}"))?,
    };
    let server = if image.resolve_registry() == "index.docker.io" { DOCKER_HUB } else { image.registry() };
    match docker_credential::get_credential_from_reader(settings.trim_start_matches('\u{feff}').as_bytes(), server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Some(Login { user, password, origin })),
        Ok(DockerCredential::IdentityToken(_)) => bail!("{origin} has an identity token, which is not supported"),
        Err(CredentialRetrievalError::NoCredentialConfigured) => Ok(None),
        Err(CredentialRetrievalError::HelperFailure { stdout, .. }) if stdout.contains("not found") => Ok(None),
        Err(CredentialRetrievalError::HelperFailure { helper, .. }) => bail!("{helper}, which {origin} names, failed"),
        Err(CredentialRetrievalError::ConfigReadError) => bail!("{origin} is not the JSON that Docker writes"),
        Err(error) => bail!("read the login in {origin}: {error}"),
    }
}
