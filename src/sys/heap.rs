//! The C library's allocator.

/// glibc makes up to eight heaps for each core, and each keeps what its threads have freed. Work that passes through
/// many threads so costs its peak many times over. Call this before there are threads.
pub fn keep_one_heap_per_core() {
    #[cfg(target_env = "gnu")]
    if let Ok(cores) = std::thread::available_parallelism() {
        // SAFETY: It takes no pointer, and only sets a number.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, cores.get() as libc::c_int) };
    }
}
