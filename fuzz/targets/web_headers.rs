//! The headers of a visitor's request, or of a sandbox's response, one to a line.

#![no_main]

use http::{HeaderMap, HeaderName, HeaderValue, header::SET_COOKIE};
use sandboxd_fuzz::headers::{Names, asks_for_websocket};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let header = |(name, value): (&str, &str)| Some((name.parse::<HeaderName>().ok()?, value.parse::<HeaderValue>().ok()?));
    let mut headers: HeaderMap = text.lines().filter_map(|line| header(line.split_once(':')?)).take(100).collect();
    let (names, is_websocket) = (Names { public: "https://a.test", port: 80 }, asks_for_websocket(&headers));
    names.translate_request(&mut headers.clone(), is_websocket);
    names.translate_response(&mut headers, is_websocket);
    for cookie in headers.get_all(SET_COOKIE) {
        let cookie = String::from_utf8_lossy(cookie.as_bytes()).to_ascii_lowercase();
        assert!(cookie.split(';').skip(1).all(|attribute| !attribute.trim_ascii().starts_with("domain=")));
    }
    assert!(headers["cache-control"].as_bytes().starts_with(b"private"));
});
