//! Adds to an image what every sandbox expects in it: mount points, the user, and name resolution.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result};

use super::{
    cgroup::V1_VIEWS,
    protocol::{DEVICES, GATEWAY, HOST_NAME, OWN_ADDRESS},
};
use crate::model::{HOME, MOUNT_POINTS, USER};

/// The directories that every root needs, parents first. None may be a link, since init mounts on them from outside.
const DIRECTORIES: [&str; 8] = ["etc", "home", "home/sandbox", "proc", "tmp", "var", "var/tmp", "workspace"];
const DEV_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Whether a sandbox may see something other than its image at this path.
pub fn is_mounted_over(path: &Path) -> bool {
    MOUNT_POINTS.iter().any(|dir| path.starts_with(dir))
}

pub fn is_mount_point_beneath(path: &Path) -> bool {
    MOUNT_POINTS.iter().any(|dir| Path::new(dir).starts_with(path))
}

/// Adds the mount points, the user and name resolution to a root. It follows no link in the image.
pub fn prepare_root(root: &Path) -> Result<()> {
    let steps = [add_mount_points, add_identity, add_runtime_files];
    steps.iter().try_for_each(|step| step(root)).with_context(|| format!("prepare {}", root.display()))
}

/// Adds what servers expect of a booted system. It also serves a root that an earlier version has prepared.
pub fn add_runtime_files(root: &Path) -> io::Result<()> {
    for dir in ["run", "run/lock"] {
        make_directory(&root.join(dir), 0o1777)?;
    }
    for (link, target) in [("var/run", "../run"), ("var/lock", "../run/lock")] {
        // A folder that has content is kept.
        let _ = fs::remove_dir(root.join(link));
        if root.join(link).symlink_metadata().is_err() {
            symlink(target, root.join(link))?;
        }
    }
    let machine_id = root.join("etc/machine-id");
    if !machine_id.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() >= 32) {
        remove(&machine_id)?;
        fs::write(machine_id, format!("{}\n", uuid::Uuid::new_v4().simple()))?;
    }
    Ok(())
}

/// Makes an empty folder in a root, on which a shared folder is mounted. It follows no link in the image.
pub fn add_mount_point(root: &Path, place: &Path) -> io::Result<()> {
    let mut path = root.to_owned();
    for name in place.iter().skip(1) {
        path.push(name);
        match fs::create_dir(&path) {
            Ok(()) => fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?,
            Err(_) if path.symlink_metadata().is_ok_and(|found| found.is_dir()) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Replaces anything else that is at `path`, and leaves a folder that is already right untouched.
fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    match path.symlink_metadata().ok().filter(|found| found.is_dir()) {
        Some(folder) if folder.permissions().mode() & 0o7777 == mode => return Ok(()),
        Some(_) => {}
        None => remove(path).and_then(|()| fs::create_dir(path))?,
    }
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

fn add_mount_points(root: &Path) -> io::Result<()> {
    let make = |dir: &str| DirBuilder::new().recursive(true).mode(0o755).create(root.join(dir));
    // Init has no special right to traverse these directories, so they must be open to everyone.
    DIRECTORIES.into_iter().try_for_each(|dir| make_directory(&root.join(dir), 0o755))?;
    remove(&root.join("dev"))?;
    remove(&root.join("sys"))?;
    ["dev/pts", "dev/shm", "sys/devices/system/cpu"].into_iter().try_for_each(make)?;
    V1_VIEWS.into_iter().try_for_each(|name| make(&format!("sys/fs/cgroup/{name}")))?;
    DEVICES.into_iter().try_for_each(|name| fs::write(root.join("dev").join(name), ""))?;
    DEV_LINKS.into_iter().try_for_each(|(name, target)| symlink(target, root.join("dev").join(name)))
}

fn add_identity(root: &Path) -> io::Result<()> {
    let shell = if root.join("bin/bash").symlink_metadata().is_ok() { "/bin/bash" } else { "/bin/sh" };
    let etc = root.join("etc");
    let users = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n";
    let files = [
        ("passwd", with_entry(&etc.join("passwd"), users, &format!("sandbox:x:{USER}:{USER}::{HOME}:{shell}"))?),
        ("group", with_entry(&etc.join("group"), "root:x:0:\nnogroup:x:65534:\n", &format!("sandbox:x:{USER}:"))?),
        ("hostname", format!("{HOST_NAME}\n")),
        ("hosts", format!("127.0.0.1 localhost\n{OWN_ADDRESS} {HOST_NAME}\n::1 localhost\n")),
        ("resolv.conf", format!("nameserver {GATEWAY}\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n".into()),
    ];
    for (name, content) in files {
        remove(&etc.join(name))?;
        fs::write(etc.join(name), content)?;
    }
    remove(&etc.join("mtab"))?;
    symlink("../proc/self/mounts", etc.join("mtab"))
}

/// The image's own accounts, or `fallback` if it has none, with `entry` in place of any that has its name. One that
/// has its id comes after it, so that the id stands for `entry` and the other name still works.
fn with_entry(path: &Path, fallback: &str, entry: &str) -> io::Result<String> {
    let known = match path.symlink_metadata() {
        Ok(found) if found.is_file() && found.len() < 1 << 20 => String::from_utf8_lossy(&fs::read(path)?).into_owned(),
        _ => fallback.to_owned(),
    };
    let shares = |line: &str, field| line.split(':').nth(field) == entry.split(':').nth(field);
    let (aliases, others): (Vec<_>, Vec<_>) =
        known.lines().filter(|line| !shares(line, 0)).partition(|line| shares(line, 2));
    Ok([others, vec![entry], aliases, vec![""]].concat().join("\n"))
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
