//! What a workload sends first on a connection.

#![no_main]

use sandboxd_fuzz::sniff::{Opening, classify};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // Or a client could pass the checks by sending its start in pieces.
    if matches!(classify(data), Opening::Http | Opening::Tls(_)) {
        assert!((0..data.len().min(64)).all(|cut| classify(&data[..cut]) != Opening::Opaque));
    }
});
