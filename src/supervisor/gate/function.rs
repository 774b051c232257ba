//! What the gate must know of a function, and the step from a [`Request`] to the function that it names.

use std::time::Duration;

use futures::{FutureExt, future::BoxFuture};

use super::{
    admitted::{Admission, Admitted, Screened},
    rehearsals::Rehearsing,
};
use crate::{model::*, policy::guard::Field, supervisor::access::rights::Right};

/// Something that an agent can do. The type of a function's arguments implements this, in `functions/`.
///
/// Nothing that protects anyone has a default, so a new function cannot leave it out.
pub trait Function: Send + Sync + 'static {
    /// The right that a caller needs to call this function.
    type Right: Right
    where
        Self: Sized;

    fn needs(&self) -> Needs<'_>;

    fn binds(&self) -> Binds<'_>;

    /// Every field of the request whose text the agent chose. The credential guard scans and masks these.
    fn fields(&mut self) -> Vec<Field<'_>>;

    /// What is asked, for a row in a listing or a notification.
    fn summary(&self, call: &ToolCall) -> String;

    /// The one path or id that it is about.
    fn subject(&self) -> Option<&str>;

    /// What an approver must see besides its command or its subject.
    fn arguments(&self) -> Vec<(&'static str, String)>;

    /// How long it asks to run for, which the profile limits.
    fn timeout(&self) -> Option<Duration>;

    /// Another function whose work this request does too, and whose mode it must therefore obey.
    fn also_does(&self) -> Option<FunctionName> {
        None
    }

    /// Whether it gives a whole workspace's room back. Such a call must get through even when the state disk is full.
    fn frees_room(&self) -> bool {
        false
    }

    /// Copies files before anyone reviews the call. Only a function that binds [`Binds::FrozenCopies`] needs this.
    fn freeze(_: Screened<Self>) -> impl Future<Output = Result<()>> + Send
    where
        Self: Sized,
    {
        async { Err(Error::provider("the function has nothing to freeze")) }
    }

    /// Does the work in a throwaway sandbox, and ends all that it has started. Only a command can.
    fn rehearse(_: Rehearsing<Self>) -> impl Future<Output = Result<(Outcome, CommandResult)>> + Send
    where
        Self: Sized,
    {
        async { Err(Error::provider("the function cannot be rehearsed")) }
    }

    /// Does the work, and finishes the call. If it returns an error, the gate fails the call with that.
    fn act(call: Admitted<Self>) -> impl Future<Output = Result<()>> + Send
    where
        Self: Sized;
}

/// What the gate gets ready before a function acts.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs<'a> {
    /// Only the conversation's records. It works on a session that is suspended, retired or deleted, and leaves it so.
    Records,
    /// A session that is in service, even if no sandbox can start.
    Session,
    Sandbox,
    /// A sandbox, a command slot, and a cgroup and pipes for a new process.
    Process,
    /// A command slot, and a link to the server of this tool. The call is pinned to the tool's definition there.
    Connection(&'a FunctionName),
}

/// What a review shows and an approval binds, besides the request and the profile.
pub enum Binds<'a> {
    Nothing,
    /// Every write to the workspace so far. The files that the command names come first.
    Workspace(&'a Command),
    /// The files that come with the call, and the places that their paths lead to.
    Upload,
    /// The places that these paths lead to.
    Paths(Vec<&'a WorkspacePath>),
    /// The copies that [`Function::freeze`] has made.
    FrozenCopies,
}

/// A call's request as front doors show it.
pub trait DescribeCall {
    /// What was asked, in about `max_bytes` at most.
    fn summary(&self, max_bytes: usize) -> String;
    fn subject(&self) -> Option<&str>;
    fn arguments(&self) -> Vec<(&'static str, String)>;
    fn has_output(&self) -> bool;
}

impl Needs<'_> {
    /// Whether a program is set to work, ours or another server's. Such a call takes a slot, and has output.
    pub(super) fn is_work(self) -> bool {
        match self {
            Self::Process | Self::Connection(_) => true,
            Self::Records | Self::Session | Self::Sandbox => false,
        }
    }

    pub(super) fn includes_sandbox(self) -> bool {
        match self {
            Self::Sandbox | Self::Process => true,
            Self::Records | Self::Session | Self::Connection(_) => false,
        }
    }
}

impl Binds<'_> {
    /// Whether what is bound could change if another write came between the last check and the act.
    pub(super) fn depends_on_workspace(&self) -> bool {
        match self {
            Self::Workspace(_) | Self::Upload | Self::Paths(_) => true,
            Self::Nothing | Self::FrozenCopies => false,
        }
    }
}

impl DescribeCall for ToolCall {
    fn summary(&self, max_bytes: usize) -> String {
        shorten(&function_of(&self.request).summary(self), max_bytes).into_owned()
    }

    fn subject(&self) -> Option<&str> {
        function_of(&self.request).subject()
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        function_of(&self.request).arguments()
    }

    fn has_output(&self) -> bool {
        function_of(&self.request).needs().is_work()
    }
}

macro_rules! dispatch {
    ($($name:ident($arguments:ident) $(or $other_name:ident)?: $effect:ident, is_write = $is_write:literal;)+) => {
        dispatch!($($name,)+ CallTool);
    };
    ($($name:ident),+) => {
        pub(super) fn function_of(request: &Request) -> &dyn Function {
            match request {
                $(Request::$name(function) => function,)+
            }
        }

        pub(super) fn fields_of(request: &mut Request) -> Vec<Field<'_>> {
            match request {
                $(Request::$name(function) => function.fields(),)+
            }
        }

        pub(super) fn freeze(screened: Screened<Request>) -> BoxFuture<'static, Result<()>> {
            match screened.request.clone() {
                $(Request::$name(request) => Function::freeze(screened.with_request(request)).boxed(),)+
            }
        }

        pub(super) fn act(admission: Admission) -> BoxFuture<'static, Result<()>> {
            match admission.job.call.request.clone() {
                $(Request::$name(request) => Function::act(Admitted { request, admission }).boxed(),)+
            }
        }
    };
}
with_built_in_functions!(dispatch);
