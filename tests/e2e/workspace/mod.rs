//! What an agent does in its workspace.

mod background;
mod commands;
mod files;
mod forwarding;
mod interactive;
mod lifecycle;
mod move_remove;
mod parking;
mod projects;
