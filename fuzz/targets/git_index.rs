//! A git index, as a rehearsed command may have left it.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let index = [b"DIRC\0\0\0\x02\0\0\0", data].concat();
    if let Some(staged) = sandboxd_fuzz::git_index::staged_in(&index) {
        assert!(staged.len() <= index.len());
    }
});
