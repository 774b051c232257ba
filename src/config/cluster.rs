//! The settings that make a daemon a node of a cluster.

use std::time::Duration;

use super::{
    Cluster, Config,
    problem::{Checked, is_span, require},
};
use crate::model::Digest;

impl Config {
    /// A digest of the settings that all nodes of a cluster should share.
    pub fn shared_digest(&self) -> Digest {
        let mut settings = self.settings();
        settings.retain(|key, _| key != "cluster.listen" && key != "server" && !key.starts_with("server."));
        Digest::of_value(&settings)
    }

    /// The first setting that differs in `new` and is read only at start-up, if there is one.
    pub fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        let fixed = [
            ("[server]", self.server == new.server),
            ("[cluster]", self.cluster == new.cluster),
            ("database", self.database == new.database),
            ("storage.artifacts", self.storage.artifacts == new.storage.artifacts),
        ];
        fixed.into_iter().find(|(_, is_same)| !is_same).map(|(name, _)| name)
    }

    pub(super) fn check_cluster(&self) -> Checked {
        let is_node = self.database.is_some();
        let bucket = &self.storage.artifacts;
        let is_postgres = self.database.iter().all(|url| matches!(url.scheme(), "postgres" | "postgresql"));
        require(is_postgres, &["database"], "must start with postgres://; leave it out for SQLite")?;
        require(
            !is_node || bucket.is_some(),
            &["database"],
            "needs storage.artifacts, so that artifacts outlive a node",
        )?;
        let is_bucket = bucket.iter().all(|url| url.scheme() == "s3" && url.has_host());
        require(is_bucket, &["storage", "artifacts"], "must be like s3://BUCKET or s3://BUCKET/PREFIX")?;
        require(is_node || self.cluster == Cluster::default(), &["cluster"], "needs database")?;
        let is_sane = (Duration::from_secs(3)..=Duration::from_hours(1)).contains(&self.cluster.lease);
        require(is_sane, &["cluster", "lease"], "must be 3s to 1h")?;
        require(
            is_span(self.cluster.restart_grace),
            &["cluster", "restart_grace"],
            "must be above zero and at most a year",
        )
    }
}
