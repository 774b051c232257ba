//! Group commit for SQLite: statements that are waiting for its one writer share a transaction, and so one sync. No
//! statement is delayed to fill a batch.

use sqlx::{
    Any, AnyConnection, AnyPool, AssertSqlSafe, Connection, Execute, Executor, any::AnyArguments, query::Query,
    query_with,
};
use tokio::sync::{mpsc, oneshot};

use super::{Store, log::Log};
use crate::model::{Error, Result};

const MAX_BATCH: usize = 64;
const STOP_SYNCING: &str = "PRAGMA synchronous = NORMAL";
const SYNC_AGAIN: &str = "PRAGMA synchronous = FULL";

/// When a write is on the disk, and so survives a crash of the host.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Durability {
    /// Before it returns.
    #[default]
    Now,
    /// Just after, and before any later write is. It survives the daemon's death as soon as it returns.
    Soon,
}

pub struct Batcher(mpsc::Sender<(Statement, oneshot::Sender<Result<u64>>)>);

/// SQL and its arguments. They are kept separately for a retry, since a `Query` can be executed only once.
pub struct Statement {
    sql: &'static str,
    arguments: AnyArguments,
    durability: Durability,
}

impl Store {
    /// Runs a statement that is a transaction by itself, and returns how many rows it changed.
    pub(super) async fn execute(&self, statement: Statement) -> Result<u64> {
        let Some(Batcher(queue)) = &self.batcher else {
            return Ok(statement.query().execute(&self.writer).await?.rows_affected());
        };
        let (answer, answered) = oneshot::channel();
        queue.send((statement, answer)).await.map_err(Error::provider)?;
        answered.await.map_err(Error::provider)?
    }
}

impl Batcher {
    pub fn new(writer: AnyPool, log: Log) -> Self {
        let (sender, mut receiver) = mpsc::channel::<(Statement, oneshot::Sender<_>)>(MAX_BATCH);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while receiver.recv_many(&mut batch, MAX_BATCH).await > 0 {
                let (statements, answers): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let counts = if statements.len() > 1 { commit(&writer, &log, &statements).await.ok() } else { None };
                for (at, answer) in answers.into_iter().enumerate() {
                    // If the batch failed, run each statement alone, so that one cannot fail the others.
                    let _ = answer.send(match &counts {
                        Some(counts) => Ok(counts[at]),
                        None => commit(&writer, &log, &statements[at..=at]).await.map(|counts| counts[0]),
                    });
                }
            }
        });
        Self(sender)
    }
}

impl Statement {
    /// `bound` has the arguments of `sql`.
    pub fn new(sql: &'static str, mut bound: Query<'_, Any, AnyArguments>, durability: Durability) -> Result<Self> {
        Ok(Self { sql, arguments: bound.take_arguments().map_err(Error::provider)?.unwrap_or_default(), durability })
    }

    pub fn query(&self) -> Query<'static, Any, AnyArguments> {
        query_with(self.sql, self.arguments())
    }

    fn arguments(&self) -> AnyArguments {
        let mut arguments = AnyArguments::default();
        arguments.values.0.clone_from(&self.arguments.values.0);
        arguments
    }
}

/// Runs the statements as one transaction, which is synced unless none of them needs that.
async fn commit(writer: &AnyPool, log: &Log, statements: &[Statement]) -> Result<Vec<u64>> {
    let mut connection = writer.acquire().await?;
    let is_synced = statements.iter().any(|statement| statement.durability == Durability::Now);
    let counts = if is_synced {
        together(&mut connection, statements).await
    } else {
        unsynced(&mut connection, statements).await
    };
    match &counts {
        // SQLite syncs nothing for a commit that changes nothing.
        Ok(counts) if counts.iter().all(|&count| count == 0) => {}
        Ok(_) => log.note_commit(is_synced),
        // Every other user of the connection counts on its syncing.
        Err(_) if !is_synced && connection.execute(SYNC_AGAIN).await.is_err() => connection.close_on_drop(),
        Err(_) => {}
    }
    Ok(counts?)
}

async fn together(connection: &mut AnyConnection, statements: &[Statement]) -> sqlx::Result<Vec<u64>> {
    if let [only] = statements {
        return Ok(vec![only.query().execute(connection).await?.rows_affected()]);
    }
    let mut tx = connection.begin().await?;
    let mut counts = Vec::new();
    for statement in statements {
        counts.push(statement.query().execute(&mut *tx).await?.rows_affected());
    }
    tx.commit().await.map(|()| counts)
}

async fn unsynced(connection: &mut AnyConnection, statements: &[Statement]) -> sqlx::Result<Vec<u64>> {
    if let [only] = statements {
        // One trip to the connection's thread does all three. The count comes back as a row, since SQLite repeats the
        // last one for each pragma.
        let sql = format!("{STOP_SYNCING}; {} RETURNING 1; {SYNC_AGAIN}", only.sql);
        let changed = query_with(AssertSqlSafe(sql), only.arguments()).fetch_all(connection).await?;
        return Ok(vec![changed.len() as u64]);
    }
    connection.execute(STOP_SYNCING).await?;
    let counts = together(connection, statements).await?;
    connection.execute(SYNC_AGAIN).await.map(|_| counts)
}
