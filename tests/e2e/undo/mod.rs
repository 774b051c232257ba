//! Rehearsals, snapshots, forks and mounts. Guests run `everywhere` too, rootless.

mod crashes;
mod everywhere;
mod harmless;
mod mounts;
mod rehearsals;
mod snapshots;

/// Lets everything run without a pause. It ends in an open `[functions]` table.
const FREE: &str = "[functions]\nrun_command = 'enabled'\nrestore_snapshot = 'enabled'\ndelete_snapshot = 'enabled'\n";
