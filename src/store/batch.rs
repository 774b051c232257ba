//! Group commit for SQLite: statements that are waiting for its one writer share a transaction, and so one sync. No
//! statement is delayed to fill a batch.

use sqlx::{Any, AnyPool, any::AnyArguments, query::Query, query_with};
use tokio::sync::{mpsc, oneshot};

use crate::model::{Error, Result};

const MAX_BATCH: usize = 64;

pub struct Batcher(mpsc::Sender<(Statement, oneshot::Sender<Result<u64>>)>);

/// SQL and its arguments. They are kept separately for a retry, since a `Query` can be executed only once.
pub struct Statement(pub &'static str, pub AnyArguments);

impl Batcher {
    pub fn new(writer: AnyPool) -> Self {
        let (sender, mut receiver) = mpsc::channel::<(Statement, oneshot::Sender<_>)>(MAX_BATCH);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while receiver.recv_many(&mut batch, MAX_BATCH).await > 0 {
                let (statements, answers): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let counts = if statements.len() > 1 { together(&writer, &statements).await.ok() } else { None };
                for (at, answer) in answers.into_iter().enumerate() {
                    // If the batch failed, run each statement alone, so that one cannot fail the others.
                    let _ = answer.send(match &counts {
                        Some(counts) => Ok(counts[at]),
                        None => statements[at]
                            .query()
                            .execute(&writer)
                            .await
                            .map(|it| it.rows_affected())
                            .map_err(Error::from),
                    });
                }
            }
        });
        Self(sender)
    }

    /// Runs a statement, and returns how many rows it changed once it is synced to disk.
    pub async fn execute(&self, statement: Statement) -> Result<u64> {
        let (answer, answered) = oneshot::channel();
        self.0.send((statement, answer)).await.map_err(Error::provider)?;
        answered.await.map_err(Error::provider)?
    }
}

impl Statement {
    pub fn query(&self) -> Query<'static, Any, AnyArguments> {
        let mut arguments = AnyArguments::default();
        arguments.values.0.clone_from(&self.1.values.0);
        query_with(self.0, arguments)
    }
}

async fn together(writer: &AnyPool, statements: &[Statement]) -> sqlx::Result<Vec<u64>> {
    let mut tx = writer.begin().await?;
    let mut counts = Vec::new();
    for statement in statements {
        counts.push(statement.query().execute(&mut *tx).await?.rows_affected());
    }
    tx.commit().await.map(|()| counts)
}
