//! Thin wrappers round the system calls that no crate wraps safely. The only `unsafe` in the project.

#![allow(unsafe_code)]

mod device;
mod heap;
mod mount;
mod process;

pub use device::*;
pub use heap::*;
pub use mount::*;
pub use process::*;

use std::io;

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
