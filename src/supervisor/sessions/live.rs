//! A running sandbox, and the environment that a command starts with in it.

use std::{collections::BTreeMap, sync::Arc};

use tokio_util::sync::CancellationToken;

use crate::{
    config::Profile,
    egress::Egress,
    images::add_trust_variables,
    model::*,
    policy::placeholder,
    resources::{Account, Allowance, AttachedDisk, Permit, Work},
    sandbox::{Exec, Files, Sandbox, Spec},
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/sandbox/.local/bin";

/// A running sandbox. While anything but its session holds it, the session is not idle.
pub struct LiveSandbox {
    pub sandbox: Sandbox,
    /// Absent if the workspace is in memory. It comes after `sandbox`, which must be dropped first.
    pub(super) disk: Option<AttachedDisk>,
    pub account: Account,
    pub egress: Egress,
    /// The limits that the kernel was given.
    pub limits: Limits,
    pub env: BTreeMap<String, String>,
    pub layout: Layout,
    pub spec: Spec,
    /// Each connection that is being forwarded holds a clone.
    pub forwarded: Arc<()>,
    pub stopped: CancellationToken,
}

impl LiveSandbox {
    /// Stops the sandbox, and blocks until its resources are released.
    pub(super) fn stop(&self) {
        self.sandbox.stop();
        self.disk.iter().for_each(AttachedDisk::detach);
    }

    /// Whatever may write to the workspace must hold this. [`AttachedDisk::allow`] explains the arguments.
    pub fn allow_writes(
        &self,
        promised: u64,
        stop: impl Fn(Error) + Send + Sync + 'static,
    ) -> Result<Option<Allowance>> {
        self.disk.as_ref().map(|disk| disk.allow(promised, stop)).transpose()
    }

    /// Waits for the session's turn to have a thread work on its files, unless the sandbox stops first.
    pub async fn turn_for_files(&self) -> Result<Permit> {
        let turn = self.stopped.run_until_cancelled(self.account.turn(Work::Long)).await;
        turn.unwrap_or_else(|| Err(Error::provider("the sandbox has stopped")))
    }

    /// Gives `work` a file server that has a command's rights, off the runtime's threads.
    pub async fn with_files<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Files) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let live = self.clone();
        self.turn_for_files().await?.run(move || work(&live.sandbox.files()?)).await?
    }

    /// The same, with a process that can read every file whatever its mode.
    pub async fn with_files_for_review<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Files) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let live = self.clone();
        self.turn_for_files().await?.run(move || work(&live.sandbox.files_for_review()?)).await?
    }

    /// How to execute a command here. Each source of its environment overrides those before it: the defaults, the
    /// image, the profile's secrets, the request.
    pub fn exec_for(&self, profile: &Profile, command: &Command) -> Exec {
        let on_terminal = matches!(command.stdin, Stdin::Terminal(_));
        let own_name = self.layout.user.as_ref().map_or("sandbox", |user| &user.name);
        let (user, home) = if command.as_root { ("root", "/root") } else { (own_name, self.layout.home()) };
        // Some numerical libraries count the host's cores in /proc/cpuinfo.
        let threads = self.limits.cpu_count().to_string();
        let defaults = [
            ("PATH", DEFAULT_PATH),
            ("HOME", home),
            ("USER", user),
            ("LOGNAME", user),
            ("LANG", "C.UTF-8"),
            ("OMP_NUM_THREADS", &threads),
        ];
        let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
        let mut env: BTreeMap<_, _> =
            defaults.into_iter().chain(on_terminal.then_some(("TERM", "xterm"))).map(owned).collect();
        env.extend(self.env.clone());
        if !profile.secrets.is_empty() {
            add_trust_variables(&mut env);
        }
        env.extend(profile.secrets.keys().map(|name| (name.clone(), placeholder(name))));
        env.extend(command.env.clone());
        let stdin_path = command.stdin_path().map(ToString::to_string);
        Exec {
            program: command.program.clone(),
            cwd: command.cwd.to_string(),
            env,
            stdin_path,
            on_terminal,
            as_root: command.as_root,
        }
    }
}

/// An image's environment, as a sandbox with this layout has it.
pub(super) fn adapt_to(layout: &Layout, mut env: BTreeMap<String, String>) -> BTreeMap<String, String> {
    if layout.is_in_home() {
        env.remove("HOME");
        env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.replace(HOME, USERS_HOME));
    }
    env
}

/// The `PATH` of a command in an image with this environment.
pub fn search_path(env: &BTreeMap<String, String>) -> &str {
    env.get("PATH").map_or(DEFAULT_PATH, String::as_str)
}
