//! Where, and as whom, a session's commands and file calls work.

use super::{HOME, ImageUser, Result, WORKSPACE, WorkspacePath};

/// Where a sandbox has folders of its own, in place of its image's.
pub const MOUNT_POINTS: [&str; 8] = ["/dev", "/proc", "/run", "/sys", "/tmp", "/var/tmp", HOME, WORKSPACE];

/// The uid and gid of `sandbox`, the user that commands run as unless their profile takes the image's.
pub const USER: u32 = 1000;
/// That user's name and home in a session that works in its home.
pub const HOME_USER: &str = "user";
pub const USERS_HOME: &str = "/home/user";

/// What a session has taken from its image. By default that is nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// The image's `WorkingDir`, in place of /workspace.
    pub working_dir: Option<String>,
    /// Whether a folder of the session's disk is mounted there, and starts as a copy of the image's.
    pub is_mounted: bool,
    /// The image's `User`, in place of `sandbox`.
    pub user: Option<ImageUser>,
}

/// The folders at which a request's relative paths start.
pub struct Folders {
    pub working_dir: String,
    pub home: String,
}

impl Layout {
    /// What programs that were written for a desktop expect: a user called `user`, who works in their home.
    pub fn in_home() -> Self {
        let user = ImageUser { name: HOME_USER.into(), uid: USER, gid: USER, home: USERS_HOME.into() };
        Self { working_dir: Some(USERS_HOME.into()), is_mounted: true, user: Some(user) }
    }

    pub fn is_in_home(&self) -> bool {
        self.is_mounted && *self == Self::in_home()
    }

    pub fn working_dir(&self) -> &str {
        self.working_dir.as_deref().unwrap_or(WORKSPACE)
    }

    pub fn home(&self) -> &str {
        self.user.as_ref().map_or(HOME, |user| &user.home)
    }

    /// Whether a file call can replace a file of the image.
    pub fn exposes_image(&self) -> bool {
        self.is_mounted || self.user.is_some()
    }
}

impl Folders {
    /// Makes a path absolute. As in a shell, `~` is the home only if it is the whole first name.
    pub fn resolve(&self, path: &str) -> Result<WorkspacePath> {
        match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{}{rest}", self.home).try_into(),
            _ if path.starts_with('/') => path.parse(),
            _ => format!("{}/{path}", self.working_dir).try_into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_starts_at_the_working_directory_or_the_home() {
        let folders = Folders { working_dir: "/app".into(), home: "/root".into() };
        for (given, want) in [
            ("", "/app"),
            ("/tmp/x", "/tmp/x"),
            ("~", "/root"),
            ("~/n.txt", "/root/n.txt"),
            ("./~/n.txt", "/app/~/n.txt"),
            ("~$lock.docx", "/app/~$lock.docx"),
        ] {
            assert_eq!(&*folders.resolve(given).unwrap(), want);
        }
    }
}
