//! The headers that keep a preview apart from all other pages.

use axum::http::{HeaderMap, HeaderValue, Method, header::ORIGIN};

/// These replace whatever the workspace's server says. A link's secret is in its address, so no referrer leaves it.
const ISOLATION: [(&str, &str); 5] = [
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("referrer-policy", "same-origin"),
    ("x-robots-tag", "noindex"),
];

pub fn isolate(headers: &mut HeaderMap) {
    for (name, value) in ISOLATION {
        headers.insert(name, HeaderValue::from_static(value));
    }
}

/// Whether another site's page has sent this. Such a page may lead to a preview or frame it, and no more.
pub fn is_from_elsewhere(method: &Method, headers: &HeaderMap, own_origin: &str) -> bool {
    let says = |name, values: &[&str]| headers.get(name).is_some_and(|it| values.iter().any(|value| it == value));
    let is_visit = method == Method::GET && says("sec-fetch-mode", &["navigate"]);
    headers.get(ORIGIN).is_some_and(|origin| origin != own_origin)
        || (says("sec-fetch-site", &["cross-site", "same-site"]) && !is_visit)
}
