//! The C library's allocator.

/// Limits glibc to one heap for each core. By default it makes up to eight, and each keeps what its threads have freed,
/// so work that moves between threads costs many times its peak memory. Call this before there are threads.
pub fn keep_one_heap_per_core() {
    #[cfg(target_env = "gnu")]
    if let Ok(cores) = std::thread::available_parallelism() {
        // SAFETY: It takes no pointer, and only sets a number.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, cores.get() as libc::c_int) };
    }
}
