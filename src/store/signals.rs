//! PostgreSQL's notifications, by which nodes learn of each other's changes.

use std::time::Duration;

use futures::Stream;
use sqlx::{AnyConnection, postgres::PgListener, query};

use super::Store;
use crate::model::{Result, Signal};

const CHANNEL: &str = "sandboxd";
/// How long the listener may be idle before its connection is tested. It also limits connecting, and that test.
const TIMEOUT: Duration = Duration::from_mins(1);

impl Store {
    /// Notifies the other nodes, if and when the transaction commits.
    pub(super) async fn signal(&self, tx: &mut AnyConnection, signal: Signal) -> Result<()> {
        if self.shared.is_some() {
            let notify = query("SELECT CAST(pg_notify($1, $2) AS TEXT)").bind(CHANNEL);
            notify.bind(serde_json::json!([self.node, signal]).to_string()).execute(tx).await?;
        }
        Ok(())
    }

    /// The signals from other nodes, with a `Signal::Gap` each time that listening starts or resumes.
    pub fn signals(&self) -> impl Stream<Item = Signal> {
        async_stream::stream! {
            while let Some(shared) = &self.shared {
                if let Ok(Ok(mut listener)) = tokio::time::timeout(TIMEOUT, listen(shared.url.as_str())).await {
                    yield Signal::Gap;
                    loop {
                        match tokio::time::timeout(TIMEOUT, listener.try_recv()).await {
                            Ok(Ok(Some(heard))) => match serde_json::from_str::<(String, Signal)>(heard.payload()) {
                                Ok((sender, signal)) if sender != self.node => yield signal,
                                _ => {}
                            },
                            Err(_) if matches!(tokio::time::timeout(TIMEOUT, listener.listen(CHANNEL)).await, Ok(Ok(()))) => {}
                            _ => break,
                        }
                    }
                }
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

async fn listen(url: &str) -> sqlx::Result<PgListener> {
    let mut listener = PgListener::connect(url).await?;
    listener.eager_reconnect(false);
    listener.listen(CHANNEL).await.map(|()| listener)
}
