//! Where, and as whom, an image's programs expect to run, and what a profile must say to let them.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::Image;
use crate::{
    model::{HOME, ImageUser, Layout, Reason, Result, WORKSPACE},
    sandbox::{is_mount_point_beneath, is_mounted_over},
};

const MAX_ACCOUNTS: u64 = 1 << 20;
/// Variables that name a folder which their programs write to.
const WRITTEN_FOLDERS: [&str; 14] = [
    "HOME",
    "CARGO_HOME",
    "GOPATH",
    "GOCACHE",
    "GOMODCACHE",
    "GRADLE_USER_HOME",
    "MAVEN_CONFIG",
    "GEM_HOME",
    "COMPOSER_HOME",
    "NPM_CONFIG_CACHE",
    "PNPM_HOME",
    "UV_CACHE_DIR",
    "XDG_CACHE_HOME",
    "HF_HOME",
];
/// Where installers put tools in root's home.
const ROOTS_TOOLS: [&str; 9] =
    [".cargo", ".rustup", ".nvm", ".pyenv", ".local/bin", ".sdkman", ".bun", "miniconda3", "go"];
const AS_IN_DOCKER: &str = "set root = \"writable\" and user = \"image\" in the profile";

impl Image {
    /// Resolves a configuration's `User`: a name or an id, with a group after a colon. It is `None` for a name that the
    /// image's accounts lack.
    pub(super) fn find_user(&self, wanted: &str) -> Option<ImageUser> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() || user == "root" { "0" } else { user };
        let id = |text: &str| text.parse::<u32>().ok().map(|id| id.min(65_534));
        let account = self.account("/etc/passwd", user).unwrap_or_default();
        let field = |at: usize| account.get(at).map(String::as_str);
        let uid = id(field(2).unwrap_or(user))?;
        let gid = match group {
            "" => field(3).and_then(id).unwrap_or(0),
            group => id(group).or_else(|| id(self.account("/etc/group", group)?.get(2)?))?,
        };
        let home = field(5).or((uid == 0).then_some("/root")).filter(|home| *home != "/" && self.has_folder(home));
        let name = field(0).unwrap_or(if uid == 0 { "root" } else { user });
        Some(ImageUser { name: name.into(), uid, gid, home: home.unwrap_or(HOME).into() })
    }

    /// The fields of the line that has this name or id.
    fn account(&self, table: &str, wanted: &str) -> Option<Vec<String>> {
        let table = String::from_utf8_lossy(&self.read(table, MAX_ACCOUNTS)?).into_owned();
        let mut lines = table.lines().map(|line| line.split(':').map(String::from).collect::<Vec<_>>());
        lines.find(|fields| [0, 2].iter().any(|&at| fields.get(at).is_some_and(|field| field == wanted)))
    }

    /// The layout of a new workspace, for a profile that takes the image's `WorkingDir`, its `User`, both or neither.
    pub fn layout(&self, takes_working_dir: bool, takes_user: bool) -> Result<Layout> {
        let unfit =
            |why: &str| Reason::ImageNotApproved.because(format_args!("the profile cannot use its image: {why}"));
        if (takes_user || takes_working_dir && self.working_dir.is_none()) && self.user.is_none() {
            return Err(unfit(
                "its User or WorkingDir is not known; if an earlier version imported it, import it again",
            ));
        }
        let user = self.user.clone().filter(|_| takes_user);
        let working_dir = self.usable_working_dir().filter(|_| takes_working_dir);
        let Some(dir) = working_dir.filter(|dir| !is_mounted_over(dir.as_ref())) else {
            return Ok(Layout { working_dir: working_dir.map(String::from), is_mounted: false, user });
        };
        // The image's own user works in the image's own folder, if it can write there. Anyone else gets a copy.
        let owner = fs::metadata(self.on_host(dir.as_ref())).ok().map(|found| found.uid());
        let is_mounted = user.as_ref().is_none_or(|user| user.uid != 0 && Some(user.uid) != owner);
        if let Some(closed) =
            Path::new(dir).parent().and_then(|parent| self.closed_on_way_to(parent)).filter(|_| user.is_none())
        {
            return Err(unfit(&format!("its WorkingDir is in {}, which is closed; {AS_IN_DOCKER}", closed.display())));
        }
        Ok(Layout { working_dir: Some(dir.into()), is_mounted, user })
    }

    /// The `WorkingDir`, unless it is a place such as `/` or `/tmp` that cannot hold a project.
    pub fn usable_working_dir(&self) -> Option<&str> {
        self.working_dir.as_deref().filter(|dir| {
            let dir = Path::new(dir);
            let is_seeded = dir.starts_with(WORKSPACE) || dir.starts_with(HOME);
            is_seeded || !(is_mounted_over(dir) || is_mount_point_beneath(dir) || dir.starts_with("/etc"))
        })
    }

    /// The folders that a new workspace gets a copy of, with where each is on the host.
    pub fn seeds(&self, layout: &Layout) -> Vec<(String, PathBuf)> {
        let folders = [WORKSPACE, HOME].into_iter().chain(layout.is_mounted.then(|| layout.working_dir()));
        let seeds = folders.map(|folder| (folder.to_owned(), self.on_host(folder.as_ref())));
        seeds.filter(|(_, source)| fs::read_dir(source).is_ok_and(|mut entries| entries.next().is_some())).collect()
    }

    /// What would not work under a default profile, each with its remedy.
    pub fn needs(&self) -> Vec<String> {
        let mut needs = Vec::new();
        if let Some(dir) = self.usable_working_dir().filter(|dir| *dir != WORKSPACE) {
            needs.push(format!("its WorkingDir is {dir}; to work there, set working_dir = \"image\" in the profile"));
        }
        if let Some(user) = self.user.as_ref().filter(|user| user.uid != 0 && user.home != HOME) {
            needs.push(format!(
                "its User is {}, whose home is {}; to run as that user, {AS_IN_DOCKER}",
                user.name, user.home
            ));
        }
        let on_path = self.env.get("PATH").into_iter().flat_map(|path| path.split(':')).map(String::from);
        let tools = on_path.chain(ROOTS_TOOLS.map(|name| format!("/root/{name}"))).filter(|dir| self.has_folder(dir));
        let closed = tools.filter_map(|dir| Some((self.closed_on_way_to(&self.real_path(&dir)?)?, dir))).next();
        if let Some((closed, dir)) = closed {
            needs.push(format!(
                "it has tools in {dir}, and {} is closed to other users; {AS_IN_DOCKER}",
                closed.display()
            ));
        }
        for (name, folder) in WRITTEN_FOLDERS.iter().filter_map(|name| self.env.get_key_value(*name)) {
            if folder.starts_with('/') && !is_mounted_over(folder.as_ref()) {
                let otherwise = format!("or give commands another {name}");
                needs.push(format!(
                    "its {name} is {folder}, which commands cannot write to; {AS_IN_DOCKER}, {otherwise}"
                ));
            }
        }
        needs
    }

    pub fn has_folder(&self, path: &str) -> bool {
        self.real_path(path).is_some_and(|path| self.on_host(&path).is_dir())
    }

    /// The first folder on the way to `path`, which has no link in it, that other users may not enter.
    fn closed_on_way_to(&self, path: &Path) -> Option<PathBuf> {
        let is_closed = |dir: &&Path| fs::metadata(self.on_host(dir)).is_ok_and(|found| found.mode() & 0o1 == 0);
        path.ancestors().filter(|dir| dir.parent().is_some()).filter(is_closed).last().map(PathBuf::from)
    }
}
