//! Pausing calls, what an approval binds, and reviewed publishing.

mod binding;
mod decisions;
mod publishing;
