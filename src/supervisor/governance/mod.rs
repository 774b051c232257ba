//! What operators decide and read: the configuration, agents' drift, accepted tools, and the audit log.

mod agents;
mod audit;
mod configuration;
mod tool_acceptance;

pub use agents::Agents;
pub use audit::Audit;
pub use configuration::Configuration;
pub use tool_acceptance::AcceptedTools;
