//! Paths, and the other text that is shown or scanned on its way in.

#![no_main]

use sandboxd_fuzz::{
    model::*,
    policy::{credentials, masking},
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(path) = text.parse::<WorkspacePath>() {
        assert!(path.starts_with('/') && !path.contains('\0') && !path.contains("//") && !path.contains("/./"));
        assert_eq!(path.parse::<WorkspacePath>().as_ref(), Ok(&path), "a stored path can be read again");
    }
    assert!(!escape(text).contains(is_hidden));
    assert_eq!(credentials::first_kind(text.as_bytes()).is_none(), masking::mask(text) == text);
    let _ = (text.parse::<FunctionName>(), text.parse::<Name>(), ToolRequest::new("a.b".parse().unwrap(), text));
});
