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

/// Gives the heaps' free pages back to the kernel. By itself glibc does that only at the end of a heap.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It takes no pointer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
