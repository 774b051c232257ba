//! Finds the daemon's own cgroup, and claims a tree beneath it.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use cgroups_rs::hierarchies::is_cgroup2_unified_mode;

use super::{Cgroup, freeze::FreezerGroup, remove_trees, write};

/// Set when systemd has already been asked for a scope, so that it is asked only once.
const ASKED: &str = "SANDBOXD_IN_SCOPE";

/// Set when the daemon has re-executed itself, and so is already in its leaf cgroup.
const AGAIN: &str = "SANDBOXD_AGAIN";

/// The daemon's cgroup tree. Dropping it removes the cgroups.
pub struct Tree {
    pub top: Cgroup,
    /// On v1, its group in the freezer's hierarchy, if the daemon may have one.
    freezer: Option<PathBuf>,
    note: PathBuf,
}

/// On cgroup v2 the daemon needs a group to itself. If it shares one, as it does when started from a shell, this
/// executes it again in a delegated systemd scope. Otherwise it returns, and [`Tree::claim`] says what is wrong.
pub fn ensure_delegated() {
    if !is_cgroup2_unified_mode() || env::var_os(ASKED).is_some() || own_unified().is_ok_and(|own| is_ours(&own)) {
        return;
    }
    let in_scope = || {
        let mut command = Command::new("systemd-run");
        command.args((!rustix::process::geteuid().is_root()).then_some("--user"));
        command.args(["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--"]).env(ASKED, "1");
        command
    };
    // Try with `true` first, because after the real `exec` no process is left to explain a failure.
    let works = in_scope().arg("true").stdin(Stdio::null()).stderr(Stdio::null()).status();
    if let (Ok(true), Ok(program)) = (works.map(|status| status.success()), env::current_exe()) {
        let _ = in_scope().arg(program).args(env::args_os().skip(1)).exec();
    }
}

/// Starts the daemon afresh in this same process. Returns only if that fails.
pub fn execute_again() -> std::io::Error {
    let mut arguments = env::args_os();
    Command::new("/proc/self/exe").arg0(arguments.next().unwrap_or_default()).args(arguments).env(AGAIN, "1").exec()
}

impl Tree {
    /// Removes the tree that `note` names, which a crash left, and makes a new one.
    pub fn claim(note: PathBuf) -> Result<Self> {
        if let Ok(old) = fs::read_to_string(&note) {
            let is_tree =
                |dir: &PathBuf| dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"sandboxd-"));
            remove_trees(&old.lines().map(PathBuf::from).filter(is_tree).collect::<Vec<_>>())?;
        }
        let name = format!("sandboxd-{:08x}", uuid::Uuid::new_v4().as_fields().0);
        let own = if is_cgroup2_unified_mode() { vacate_unified()? } else { own_legacy()? };
        let top = Cgroup { cpuset: own.cpuset.as_ref().map(|dir| dir.join(&name)), ..own.child(&name) };

        let is_writable = |dir: &PathBuf| rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok();
        let freezer = own_directory("freezer").ok().filter(is_writable).map(|dir| dir.join(&name));

        let tree = Self { top, freezer, note };
        let dirs: Vec<_> = tree.dirs().iter().map(|dir| format!("{}\n", dir.display())).collect();
        fs::write(&tree.note, dirs.concat()).with_context(|| format!("write {}", tree.note.display()))?;
        tree.top.create()?;
        tree.top.enable_controllers()?;
        tree.freezer.iter().try_for_each(fs::create_dir_all).context("make the freezer's cgroup")?;
        if let (Some(parent), Some(dir)) = (&own.cpuset, &tree.top.cpuset) {
            fs::create_dir_all(dir).with_context(|| format!("make {}", dir.display()))?;
            for file in ["cpuset.cpus", "cpuset.mems"] {
                write(dir, file, &fs::read_to_string(parent.join(file))?)?;
            }
        }
        Ok(tree)
    }

    pub fn dirs(&self) -> Vec<PathBuf> {
        self.top.dirs().into_iter().chain(self.top.cpuset.clone()).chain(self.freezer.clone()).collect()
    }

    pub fn freezer_for(&self, sandbox: &str) -> Option<FreezerGroup> {
        self.freezer.as_ref().map(|dir| FreezerGroup(dir.join(sandbox)))
    }

    pub fn remove(&self) {
        match remove_trees(&self.dirs()) {
            Ok(()) => drop(fs::remove_file(&self.note)),
            Err(error) => tracing::warn!("the next start will remove the cgroups: {error:#}"),
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.remove();
    }
}

/// A v2 group with processes cannot give controllers to children, so the daemon moves into a leaf.
fn vacate_unified() -> Result<Cgroup> {
    let mut dir = own_unified()?;
    ensure!(is_ours(&dir), "{} is shared with other processes, or is not writable", dir.display());
    if env::var_os(AGAIN).is_some() && dir.ends_with("daemon") {
        dir.pop();
    }
    let offered = fs::read_to_string(dir.join("cgroup.controllers"))?;
    for needed in ["cpu", "memory", "pids"] {
        ensure!(offered.split_whitespace().any(|name| name == needed), "{} has no {needed} controller", dir.display());
    }
    if !is_root_group(&dir) {
        let leaf = dir.join("daemon");
        fs::create_dir_all(&leaf).with_context(|| format!("make {}", leaf.display()))?;
        write(&leaf, "cgroup.procs", "0")?;
    }
    let [memory, pids, cpu, cpuacct] = [(); 4].map(|()| dir.clone());
    let own = Cgroup { unified: true, memory, pids, cpu, cpuacct, cpuset: None, files: Default::default() };
    own.enable_controllers()?;
    Ok(own)
}

fn is_ours(dir: &Path) -> bool {
    let alone = fs::read_to_string(dir.join("cgroup.procs")).is_ok_and(|all| all.trim() == process::id().to_string());
    let writable = rustix::fs::access(dir.join("cgroup.subtree_control"), rustix::fs::Access::WRITE_OK).is_ok();
    writable && (alone || is_root_group(dir))
}

/// Whether `dir` is the host's root cgroup, which may have both processes and controlled children. The root of a
/// container's namespace may not, and has a `cgroup.type` file.
fn is_root_group(dir: &Path) -> bool {
    !dir.join("cgroup.type").exists()
}

fn own_unified() -> Result<PathBuf> {
    Ok(Path::new("/sys/fs/cgroup").join(own_path("")?.trim_start_matches('/')))
}

fn own_legacy() -> Result<Cgroup> {
    let memory = own_directory("memory")?;
    let pids = own_directory("pids")?;
    let cpu = own_directory("cpu")?;
    let cpuacct = own_directory("cpuacct")?;
    Ok(Cgroup {
        unified: false,
        memory,
        pids,
        cpu,
        cpuacct,
        cpuset: own_directory("cpuset").ok(),
        files: Default::default(),
    })
}

/// This process's group in the v1 hierarchy that has `controller`.
fn own_directory(controller: &str) -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mountinfo").context("read /proc/self/mountinfo")?;
    let own = PathBuf::from(own_path(controller)?);
    let found = mounts.lines().find_map(|mount| directory_under(mount, controller, &own));
    found.with_context(|| format!("the {controller} controller is not mounted"))
}

/// Where a group lies under the mount that one line of mountinfo describes, if that is a v1 hierarchy with `controller`.
/// A container may have only part of a hierarchy mounted, and cgroups-rs does not say which part.
fn directory_under(mount: &str, controller: &str, group: &Path) -> Option<PathBuf> {
    let fields: Vec<_> = mount.split(' ').collect();
    let [_, _, _, root, mount_point, .., "-", "cgroup", _, options] = fields[..] else { return None };
    let directory = Path::new(mount_point).join(group.strip_prefix(root).ok()?);
    options.split(',').any(|option| option == controller).then_some(directory)
}

/// This process's path in the hierarchy that has `controller`. The v2 hierarchy lists none.
fn own_path(controller: &str) -> Result<String> {
    let table = fs::read_to_string("/proc/self/cgroup").context("read /proc/self/cgroup")?;
    let mut rows = table.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let row = rows.find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
    Ok(row.with_context(|| format!("the kernel has no {controller} cgroup for this process"))?.1.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_found_under_the_mount_that_has_its_controller_and_its_part_of_the_hierarchy() {
        let mount =
            "35 26 0:30 /docker/a /sys/fs/cgroup/cpu,cpuacct rw,nosuid shared:15 - cgroup cgroup rw,cpu,cpuacct";
        let find = |mount, controller, group: &str| directory_under(mount, controller, group.as_ref());
        assert_eq!(find(mount, "cpu", "/docker/a/b"), Some("/sys/fs/cgroup/cpu,cpuacct/b".into()));
        assert_eq!(find(mount, "cpuset", "/docker/a/b"), None);
        assert_eq!(find(mount, "cpu", "/docker/other"), None);
        assert_eq!(find("36 26 0:31 / /mnt rw - tmpfs tmpfs rw,cpu", "cpu", "/"), None);
    }
}
