//! Reads the files that a configuration names, so that a reload takes them all or none.

use std::{path::Path, sync::Arc};

use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{Config, mounts, problem::Checked, secret::secret};
use crate::policy::{Key, key};

impl Config {
    pub(super) fn read_files(&mut self) -> Checked {
        let folder = self.resolve("".as_ref());
        let read = |file: &Path, key: Key| secret(&folder.join(file)).map_err(|problem| (key, problem));
        for (profile, its) in &mut self.profiles {
            mounts::resolve_sources(profile, &mut its.mounts, &folder)?;
            for (name, secret) in Arc::make_mut(&mut its.secrets) {
                secret.value = read(&secret.file, key(&["profiles", profile, "secrets", name, "file"]))?;
            }
        }
        for (name, connection) in &mut self.connections {
            connection.read_files(name, &folder)?;
        }
        for (name, webhook) in &mut self.webhooks {
            webhook.read_files(name, &folder)?;
        }
        let network = Arc::make_mut(&mut self.network);
        if let Some((file, proxy)) = network.proxy.as_mut().and_then(|it| Some((it.credentials_file.clone()?, it))) {
            proxy.credentials = read(&file, key(&["network", "proxy", "credentials_file"]))?;
        }
        if let Some(file) = &network.ca_file {
            let found = CertificateDer::pem_file_iter(folder.join(file)).and_then(Iterator::collect);
            network.authorities = match found {
                Ok(all) if !Vec::is_empty(&all) => all,
                Ok(_) => return Err((key(&["network", "ca_file"]), "holds no certificate in PEM".into())),
                Err(error) => return Err((key(&["network", "ca_file"]), format!("cannot be read: {error}"))),
            };
        }
        Ok(())
    }
}
