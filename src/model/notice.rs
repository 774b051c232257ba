//! A notification that waits to be sent to a webhook.

use super::Id;

#[derive(Clone, Debug)]
pub struct Notice {
    /// The same in every attempt, so that a receiver can drop a repeat.
    pub id: Id,
    pub webhook: String,
    pub body: String,
    pub attempts: i64,
}
