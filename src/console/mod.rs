//! The web console. It authenticates, calls the supervisor, and renders pages. It makes no policy decisions.

mod call;
mod calls;
mod guard;
mod highlight;
mod inbox;
mod output;
mod overview;
mod page;
mod preview;
mod routing;
mod sessions;
mod sign_in;
mod text;
mod viewer;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::header::CONTENT_TYPE,
    middleware::from_fn_with_state,
    routing::{get, post},
};
pub use guard::guarded;

use crate::{cluster::Peers, model::Reason, supervisor::Supervisor};

/// The size limit of a form. It fits a reason of 2000 bytes, however that is encoded.
const MAX_FORM_BYTES: usize = 16 << 10;

/// The routes of every page. Wrap them with [`guarded`] before serving them to a browser.
pub fn router(supervisor: Arc<Supervisor>, peers: Option<Arc<Peers>>) -> Router {
    let asset = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(inbox::page))
        .route("/inbox", get(inbox::list))
        .route("/inbox/events", get(inbox::events))
        .route("/calls", get(calls::page))
        .route("/calls/{id}", get(call::page))
        .route("/calls/{id}/approve", post(call::approve))
        .route("/calls/{id}/reject", post(call::reject))
        .route("/calls/{id}/cancel", post(call::cancel))
        .route("/calls/{id}/events", get(output::events))
        .route("/calls/{id}/output", get(output::download))
        .route("/calls/{id}/preview", get(preview::fragment))
        .route("/calls/{id}/file", get(preview::file))
        .route("/sessions", get(sessions::list))
        .route("/session", get(sessions::page))
        .route("/session/reset", post(sessions::reset))
        .route("/session/delete", post(sessions::delete))
        .route("/network", get(overview::denials))
        .route("/images", get(overview::images))
        .route("/agents", get(overview::agents))
        .route("/agents/review", post(overview::review_agent))
        .route("/policy", get(overview::policy))
        .route("/audit", get(overview::audit))
        .route("/sign-out", post(sign_in::leave))
        .fallback(async || page::Failed(Reason::NotFound.because("there is no such page")))
        .layer(from_fn_with_state(peers, routing::route))
        .layer(from_fn_with_state(supervisor.clone(), sign_in::identify))
        .route("/sign-in", get(sign_in::page).post(sign_in::enter))
        .route("/console.css", asset("text/css; charset=utf-8", include_str!("assets/console.css")))
        .route("/console.js", asset("text/javascript; charset=utf-8", include_str!("assets/console.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .with_state(supervisor)
}
