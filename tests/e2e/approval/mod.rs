//! Pausing calls, what an approval binds, and reviewed publishing.

mod binding;
mod coding_task;
mod decisions;
mod grants;
mod publishing;
