//! Calls the sandbox's user `user`, in a session that works in that user's home.

use std::{fs, io::Read};

use anyhow::{Context, Result};

use super::{paths::open_regular, rootfs::replace_file};
use crate::model::{HOME, HOME_USER, USERS_HOME};

const MAX_ACCOUNTS: u64 = 1 << 20;

/// A writable root's files are changed in place, since `useradd` cannot replace one that is a mount point. One that the
/// session has made unreadable, or has had changed before, is left alone.
pub fn rename_user(is_root_writable: bool) -> Result<()> {
    for path in ["/etc/passwd", "/etc/group"] {
        let mut table = String::new();
        let is_read = open_regular(path).is_ok_and(|file| file.take(MAX_ACCOUNTS).read_to_string(&mut table).is_ok());
        let Some(renamed) = renamed(&table).filter(|_| is_read && table.len() < MAX_ACCOUNTS as usize) else {
            continue;
        };
        if is_root_writable {
            fs::write(path, renamed).with_context(|| format!("write {path}"))?;
        } else {
            replace_file(path, &renamed)?;
        }
    }
    Ok(())
}

fn renamed(table: &str) -> Option<String> {
    let rest_of = |line: &str| line.strip_prefix("sandbox:").map(|rest| rest.replace(HOME, USERS_HOME));
    table.lines().find_map(rest_of)?;
    let lines = table.lines().filter(|line| line.split(':').next() != Some(HOME_USER));
    Some(lines.map(|line| rest_of(line).map_or(format!("{line}\n"), |rest| format!("{HOME_USER}:{rest}\n"))).collect())
}
