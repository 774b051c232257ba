//! Which role may do what. A right is a type, named after the RPC that uses it.
//!
//! Each use case takes an `Authorized<Right>`, so it holds for every front door.

use crate::model::{Reason, Result, Role};

pub trait Right: Send + Sync + 'static {
    const RULE: Rule;
}

/// The roles that have one right.
#[derive(Clone, Copy)]
pub struct Rule {
    /// The name of the RPC, as `Service/Method`.
    pub rpc: &'static str,
    pub roles: &'static [Role],
}

macro_rules! rights {
    ($($service:ident { $($method:ident: $($role:ident)|+;)+ })+) => {
        $($(
            pub enum $method {}

            impl Right for $method {
                const RULE: Rule = Rule {
                    rpc: concat!(stringify!($service), "/", stringify!($method)),
                    roles: &[$(Role::$role),+],
                };
            }
        )+)+

        const RULES: &[Rule] = &[$($($method::RULE,)+)+];
    };
}

rights! {
    Sandbox {
        OpenSession: Runtime;
        GetSession: Runtime | Operator | Session;
        ListSessions: Runtime | Operator;
        UpdateSession: Runtime;
        CreateSessionToken: Runtime;
        StageFiles: Runtime | Session;
        ReadFile: Runtime | Session;
        ListFiles: Runtime | Session;
        WatchFiles: Runtime | Session;
        TakeFileEvents: Runtime | Session;
        MoveFile: Runtime | Session;
        RemoveFile: Runtime | Session;
        RunCommand: Runtime | Session;
        WriteStdin: Runtime | Session;
        SignalCommand: Runtime | Session;
        ResizeTerminal: Runtime | Session;
        ForwardPort: Runtime | Session | Visitor;
        PublishFiles: Runtime;
        RequestHost: Runtime;
        ListFunctions: Runtime;
        CallTool: Runtime;
        ListArtifacts: Runtime | Operator;
        ReadArtifact: Runtime | Operator;
        CreateLink: Runtime | Operator;
        ResetWorkspace: Runtime | Operator;
        CreateSnapshot: Runtime;
        ListSnapshots: Runtime | Operator;
        RestoreSnapshot: Runtime | Operator;
        DeleteSnapshot: Runtime | Operator;
        ForkSession: Runtime;
        DeleteConversation: Runtime | Operator;
        Reconcile: Runtime | Operator;
    }
    ToolCalls {
        GetToolCall: Runtime | Approver | Operator | Session;
        ListToolCalls: Runtime | Approver | Operator | Session;
        WatchToolCall: Runtime | Approver | Operator | Session;
        WatchPending: Runtime | Approver | Operator;
        ReadReviewFile: Approver;
        RehearseToolCall: Approver;
        ApproveToolCall: Approver;
        RejectToolCall: Approver;
        CancelToolCall: Runtime | Operator | Session;
        ListGrants: Runtime | Approver | Operator;
        RevokeGrant: Approver | Operator;
        ListLinks: Runtime | Operator;
        RevokeLink: Runtime | Operator;
    }
    Admin {
        ImportImage: Admin;
        GetImage: Operator | Admin;
        ListImages: Operator | Admin;
        ApproveImage: Admin;
        RetireImage: Admin;
        CreateToken: Operator | Admin | Delegator;
        ListTokens: Operator | Admin;
        RevokeToken: Operator | Admin;
        ListAgents: Operator | Admin;
        ReviewAgent: Operator;
        ListConnections: Operator;
        AcceptTool: Operator;
        TestTool: Operator;
        GetIdentity: Runtime | Approver | Operator | Admin | Delegator | Session | Visitor;
        ExplainPolicy: Runtime | Operator | Admin;
        ListAuditEntries: Operator | Admin;
        VerifyAudit: Operator | Admin;
        ReloadConfig: Admin;
        Drain: Admin;
        ListNodes: Admin;
        CreateSignInLink: Approver | Operator | Admin | Delegator;
    }
}

/// An RPC that has no rule is refused to everyone.
pub fn rule_for(rpc: &str) -> Result<Rule> {
    let unknown = || Reason::UnknownRpc.because(format_args!("there is no RPC {rpc}"));
    RULES.iter().find(|rule| rule.rpc == rpc).copied().ok_or_else(unknown)
}
