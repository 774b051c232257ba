//! Origin checks and security headers, which keep other sites and workspace content from acting in the
//! console's origin.

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};

use crate::config::Site;

const HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
         form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    ("x-frame-options", "DENY"),
    ("x-content-type-options", "nosniff"),
    // Not `no-referrer`, under which a browser hides the origin of our own forms.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub fn guarded(router: Router, site: Site) -> Router {
    router.layer(from_fn_with_state(site, guard))
}

async fn guard(State(site): State<Site>, request: Request, next: Next) -> Response {
    let is_from_us = request.headers().get(header::ORIGIN).map(|origin| site.is_own_origin(origin));
    let mut response = if !site.is_addressed_by(request.uri(), request.headers()) {
        let own = site.url().map(String::from).unwrap_or_default();
        let text = format!("The console does not answer to this host name. Open {own}, or set server.console_url.\n");
        (StatusCode::FORBIDDEN, text).into_response()
    } else if !is_from_us.unwrap_or(request.method().is_safe()) {
        (StatusCode::FORBIDDEN, "The request did not come from the console's own pages.\n").into_response()
    } else {
        next.run(request).await
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
