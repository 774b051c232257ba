//! Which role may do what. Every front door asks here, by the name of the RPC that does the same.

use super::Caller;
use crate::model::{
    Reason, Result,
    Role::{self, *},
};

/// The roles that may call each RPC. One that is not here is refused to everyone.
const ROLES: &[(&str, &[Role])] = &[
    ("Sandbox/OpenSession", &[Runtime]),
    ("Sandbox/GetSession", &[Runtime, Operator]),
    ("Sandbox/ListSessions", &[Runtime, Operator]),
    ("Sandbox/StageFiles", &[Runtime]),
    ("Sandbox/ReadFile", &[Runtime]),
    ("Sandbox/ListFiles", &[Runtime]),
    ("Sandbox/MoveFile", &[Runtime]),
    ("Sandbox/RemoveFile", &[Runtime]),
    ("Sandbox/RunCommand", &[Runtime]),
    ("Sandbox/WriteStdin", &[Runtime]),
    ("Sandbox/SignalCommand", &[Runtime]),
    ("Sandbox/ResizeTerminal", &[Runtime]),
    ("Sandbox/ForwardPort", &[Runtime]),
    ("Sandbox/PublishFiles", &[Runtime]),
    ("Sandbox/ListFunctions", &[Runtime]),
    ("Sandbox/CallTool", &[Runtime]),
    ("Sandbox/ListArtifacts", &[Runtime, Operator]),
    ("Sandbox/ReadArtifact", &[Runtime, Operator]),
    ("Sandbox/ResetWorkspace", &[Runtime, Operator]),
    ("Sandbox/DeleteConversation", &[Runtime, Operator]),
    ("Sandbox/Reconcile", &[Runtime, Operator]),
    ("ToolCalls/GetToolCall", &[Runtime, Approver, Operator]),
    ("ToolCalls/ListToolCalls", &[Runtime, Approver, Operator]),
    ("ToolCalls/WatchToolCall", &[Runtime, Approver, Operator]),
    ("ToolCalls/WatchPending", &[Approver, Operator]),
    ("ToolCalls/ReadReviewFile", &[Approver]),
    ("ToolCalls/ApproveToolCall", &[Approver]),
    ("ToolCalls/RejectToolCall", &[Approver]),
    ("ToolCalls/CancelToolCall", &[Runtime, Operator]),
    ("Admin/ImportImage", &[Admin]),
    ("Admin/GetImage", &[Operator, Admin]),
    ("Admin/ListImages", &[Operator, Admin]),
    ("Admin/ApproveImage", &[Admin]),
    ("Admin/RetireImage", &[Admin]),
    ("Admin/CreateToken", &[Operator, Admin]),
    ("Admin/ListTokens", &[Operator, Admin]),
    ("Admin/RevokeToken", &[Operator, Admin]),
    ("Admin/ListAgents", &[Operator, Admin]),
    ("Admin/ReviewAgent", &[Operator]),
    ("Admin/ListConnections", &[Operator]),
    ("Admin/AcceptTool", &[Operator]),
    ("Admin/TestTool", &[Operator]),
    ("Admin/GetIdentity", &[Runtime, Approver, Operator, Admin]),
    ("Admin/ExplainPolicy", &[Runtime, Operator, Admin]),
    ("Admin/ListAuditEntries", &[Operator, Admin]),
    ("Admin/VerifyAudit", &[Operator, Admin]),
    ("Admin/ReloadConfig", &[Admin]),
    ("Admin/Drain", &[Admin]),
    ("Admin/ListNodes", &[Admin]),
    ("Admin/CreateSignInLink", &[Approver, Operator, Admin]),
];

impl Caller {
    pub fn check_role(&self, rpc: &str) -> Result<()> {
        match (ROLES.iter().find(|(name, _)| *name == rpc), self.role()) {
            (None, _) => Err(Reason::UnknownRpc.because(format_args!("there is no RPC {rpc}"))),
            (Some((_, roles)), Some(role)) if !roles.contains(&role) => {
                let roles: Vec<_> = roles.iter().map(Role::to_string).collect();
                Err(Reason::PermissionDenied
                    .because(format_args!("{rpc} needs the role {}, not {role}", roles.join(" or "))))
            }
            _ => Ok(()),
        }
    }
}
