//! What a sandbox cannot do, and that ordinary programs still work in it.

mod dns;
mod egress;
mod heavy_writers;
mod hosts;
pub mod isolation;
mod kernel_limits;
mod limits;
mod ordinary;
mod programs;
mod secrets;
mod teardown;
