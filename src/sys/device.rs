//! The loop device's ioctls, from `linux/loop.h`.

use std::{fs::File, io, os::fd::AsRawFd};

use super::check;

const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const LO_FLAGS_DIRECT_IO: u32 = 16;

/// `struct loop_config`, with the fields that stay zero folded together.
#[repr(C, align(8))]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u8; 52],
    flags: u32,
    after_flags: [u8; 240],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

/// The number of a loop device that was free a moment ago.
pub fn free_loop_device(control: &File) -> io::Result<u32> {
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) }.into()).map(|number| number as u32)
}

/// Backs `device` with `image` until its last user closes it. Direct I/O keeps data from being cached twice.
pub fn attach_loop_device(device: &File, image: &File) -> io::Result<()> {
    let config = LoopConfig {
        fd: image.as_raw_fd() as u32,
        block_size: 4096,
        before_flags: [0; 52],
        flags: LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO,
        after_flags: [0; 240],
    };
    // SAFETY: the kernel reads 304 bytes, which is the size of `config`.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }.into()).map(drop)
}
