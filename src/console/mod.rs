//! The web console. It authenticates, calls the supervisor, and renders pages. It makes no policy decisions.

mod agents;
mod audit;
mod call;
mod calls;
mod changes;
mod decision;
mod download;
mod grants;
mod guard;
mod highlight;
mod images;
mod inbox;
mod listing;
mod network;
mod output;
mod page;
mod policy;
mod preview;
mod rehearsal;
mod review_files;
mod routing;
mod session;
mod sessions;
mod sign_in;
mod table;
mod text;
mod viewer;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::header::CONTENT_TYPE,
    middleware::{from_fn, from_fn_with_state},
    routing::{get, post},
};
pub use guard::guarded;

use crate::{cluster::Peers, model::Reason, supervisor::Supervisor};

/// The size limit of a form. It fits a reason of 2000 bytes, however that is encoded.
const MAX_FORM_BYTES: usize = 16 << 10;

/// The routes of every page. Wrap them with [`guarded`] before serving them to a browser.
pub fn router(supervisor: Arc<Supervisor>, peers: Option<Arc<Peers>>) -> Router {
    let asset = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    let script = |text| asset("text/javascript; charset=utf-8", text);
    Router::new()
        .route("/", get(inbox::page))
        .route("/inbox", get(inbox::list))
        .route("/inbox/events", get(inbox::events))
        .route("/calls", get(calls::page))
        .route("/calls/{id}", get(call::page))
        .route("/calls/{id}/status", get(call::status))
        .route("/calls/{id}/approve", post(decision::approve))
        .route("/calls/{id}/reject", post(decision::reject))
        .route("/calls/{id}/rehearse", post(decision::rehearse))
        .route("/calls/{id}/cancel", post(decision::cancel))
        .route("/calls/{id}/events", get(output::events))
        .route("/calls/{id}/output", get(download::output))
        .route("/calls/{id}/preview", get(preview::fragment))
        .route("/calls/{id}/file", get(download::file))
        .route("/calls/{id}/rehearsal", get(download::rehearsal))
        .route("/grants", get(grants::page))
        .route("/grants/revoke", post(grants::revoke))
        .route("/sessions", get(sessions::page))
        .route("/session", get(session::page))
        .route("/session/artifact", get(download::artifact))
        .route("/session/reset", post(session::reset))
        .route("/session/restore", post(session::restore))
        .route("/session/delete-snapshot", post(session::delete_snapshot))
        .route("/links/revoke", post(session::revoke_link))
        .route("/session/delete", post(session::delete))
        .route("/network", get(network::page))
        .route("/images", get(images::page))
        .route("/agents", get(agents::page))
        .route("/agents/review", post(agents::accept))
        .route("/policy", get(policy::page))
        .route("/audit", get(audit::page))
        .route("/sign-out", post(sign_in::leave))
        .fallback(async || page::Failed(Reason::NotFound.because("there is no such page")))
        .method_not_allowed_fallback(page::wrong_method)
        .layer(from_fn_with_state(peers, routing::route))
        .layer(from_fn(page::frame_failure))
        .layer(from_fn_with_state(supervisor.clone(), sign_in::identify))
        .route("/sign-in", get(sign_in::page).post(sign_in::enter))
        .route("/console.css", asset("text/css; charset=utf-8", include_str!("assets/console.css")))
        .route("/console.js", script(include_str!("assets/console.js")))
        .route("/forms.js", script(include_str!("assets/forms.js")))
        .route("/keys.js", script(include_str!("assets/keys.js")))
        .route("/live.js", script(include_str!("assets/live.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
        .with_state(supervisor)
}
