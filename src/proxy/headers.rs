//! What is changed in the headers on their way to a sandbox's server, and back.

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        CACHE_CONTROL, CONNECTION, CONTENT_LENGTH, COOKIE, HOST, LOCATION, ORIGIN, REFERER, SET_COOKIE,
        TRANSFER_ENCODING, UPGRADE,
    },
};

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// What a proxy in front of the daemon says of the visitor and of the link's name.
const OF_PROXIES: [&str; 6] =
    ["forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto", "x-real-ip"];
/// With these a server could act on a browser, or on a proxy, beyond its own origin.
const FAR_REACHING: [&str; 7] = [
    "alt-svc",
    "cdn-cache-control",
    "clear-site-data",
    "surrogate-control",
    "x-accel-expires",
    "x-accel-redirect",
    "x-sendfile",
];
const OWN_HOSTS: [&str; 4] = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]"];

/// A server is told that it was reached at `localhost`, as it was when the agent tried it. Most accept no other name.
pub struct Names<'a> {
    pub public: &'a str,
    pub port: u16,
}

pub fn asks_for_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

impl Names<'_> {
    pub fn translate_request(&self, headers: &mut HeaderMap, is_websocket: bool) {
        start_hop(headers, is_websocket);
        OF_PROXIES.iter().for_each(|name| drop(headers.remove(*name)));
        let host = format!("localhost:{}", self.port);
        let as_local = |url: &str| Some(format!("http://{host}{}", url.strip_prefix(self.public)?));
        edit(headers, ORIGIN, |origin| as_local(origin).or(Some(origin.into())));
        edit(headers, REFERER, as_local);
        set(headers, HOST, host.as_bytes());
        // HTTP/2 may split the cookies into several headers, and HTTP/1.1 may not.
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if cookies.len() > 1 {
            let joined = cookies.join(&b"; "[..]);
            set(headers, COOKIE, &joined);
        }
    }

    pub fn translate_response(&self, headers: &mut HeaderMap, is_websocket: bool) {
        start_hop(headers, is_websocket);
        FAR_REACHING.iter().for_each(|name| drop(headers.remove(*name)));
        edit(headers, LOCATION, |url| Some(self.path_in(url).map_or(url.into(), |path| self.public.to_owned() + path)));
        // With a domain, a cookie would reach other previews.
        edit(headers, SET_COOKIE, |text| {
            let mut parts = text.split(';');
            let cookie = parts.next().into_iter().chain(parts.filter(|part| !is_named(part, &["domain"])));
            Some(cookie.collect::<Vec<_>>().join(";"))
        });
        // A cache on the way must not go on serving a link that has ended.
        let directives =
            headers.get_all(CACHE_CONTROL).iter().flat_map(HeaderValue::to_str).flat_map(|it| it.split(','));
        let kept = directives.filter(|it| !is_named(it, &["public", "private", "s-maxage"])).map(str::trim);
        let private = ["private"].into_iter().chain(kept).collect::<Vec<_>>().join(", ");
        set(headers, CACHE_CONTROL, private.as_bytes());
    }

    /// What follows the origin, in a URL of the server's own.
    fn path_in<'u>(&self, url: &'u str) -> Option<&'u str> {
        let address = url.strip_prefix("http:").unwrap_or(url).strip_prefix("//")?;
        let path = OWN_HOSTS.iter().find_map(|host| address.strip_prefix(&format!("{host}:{}", self.port)))?;
        (path.is_empty() || path.starts_with(['/', '?', '#'])).then_some(path)
    }
}

/// Whether an attribute such as `name=value` has one of these names.
fn is_named(attribute: &str, names: &[&str]) -> bool {
    names.iter().any(|name| attribute.split('=').next().is_some_and(|own| own.trim().eq_ignore_ascii_case(name)))
}

/// Removes what concerns only the connection that a message came on.
fn start_hop(headers: &mut HeaderMap, is_websocket: bool) {
    let listed = headers.get_all(CONNECTION).iter().flat_map(HeaderValue::to_str).flat_map(|it| it.split(','));
    let listed: Vec<_> = listed.map(|name| name.trim().to_owned()).collect();
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    listed.iter().map(String::as_str).chain(HOP_BY_HOP).for_each(|name| drop(headers.remove(name)));
    if is_websocket {
        set(headers, CONNECTION, b"Upgrade");
        set(headers, UPGRADE, b"websocket");
    }
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: &[u8]) {
    if let Ok(value) = HeaderValue::from_bytes(value) {
        headers.insert(name, value);
    }
}

/// Replaces each value of a header. One that is not text, or for which `change` gives nothing, is removed.
fn edit(headers: &mut HeaderMap, name: HeaderName, change: impl Fn(&str) -> Option<String>) {
    let values: Vec<_> = headers.get_all(&name).iter().cloned().collect();
    headers.remove(&name);
    for value in values.iter().filter_map(|value| change(str::from_utf8(value.as_bytes()).ok()?)?.try_into().ok()) {
        headers.append(&name, value);
    }
}
