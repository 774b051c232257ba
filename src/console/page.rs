//! The layout shared by every page, and the error page.

use std::str::FromStr;

use askama::Template;
use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};

use super::{text::Show, viewer::Viewer};
use crate::{
    model::{Error, Page, Reason, Result, SessionKey},
    supervisor::rights::{self, Right, Rule},
};

/// Rows in a listing.
pub const ROWS: usize = 50;

/// Each section's path, its name, and the right that it takes to see it.
pub const SECTIONS: [(&str, &str, Rule); 8] = [
    ("/", "Inbox", rights::WatchPending::RULE),
    ("/calls", "Calls", rights::ListToolCalls::RULE),
    ("/sessions", "Sessions", rights::ListSessions::RULE),
    ("/network", "Network", rights::ListSessions::RULE),
    ("/agents", "Agents", rights::ListAgents::RULE),
    ("/policy", "Policy", rights::ListAgents::RULE),
    ("/images", "Images", rights::ListImages::RULE),
    ("/audit", "Audit", rights::ListAuditEntries::RULE),
];

pub type Answer = Result<Response, Failed>;

#[derive(Template)]
#[template(path = "failed.html")]
pub struct Failed(pub Error);

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame<'a> {
    viewer: Option<&'a Viewer>,
    section: &'a str,
    title: &'a str,
    /// The page's content, as rendered HTML.
    body: String,
}

impl Viewer {
    pub fn page(&self, section: &str, title: &str, body: &impl Template) -> Answer {
        part(&Frame { viewer: Some(self), section, title, body: body.render().map_err(Error::provider)? })
    }
}

/// A page with no navigation.
pub fn alone(title: &str, body: &impl Template) -> Answer {
    part(&Frame { viewer: None, section: "", title, body: body.render().map_err(Error::provider)? })
}

/// Renders a template without the page layout, for a script to insert into a page.
pub fn part(body: &impl Template) -> Answer {
    Ok(Html(body.render().map_err(Error::provider)?).into_response())
}

/// Builds a URL from a path and query parameters, leaving out the empty ones.
pub fn link(path: &str, parameters: &[(&str, &str)]) -> String {
    let set = parameters.iter().filter(|(_, value)| !value.is_empty());
    match url::form_urlencoded::Serializer::new(String::new()).extend_pairs(set).finish() {
        query if query.is_empty() => path.into(),
        query => format!("{path}?{query}"),
    }
}

/// The URL of the page at `path` for one conversation.
pub fn about(path: &str, key: &SessionKey) -> String {
    link(path, &[("org", &key.org), ("conversation", &key.conversation)])
}

/// Parses an optional form field, in which the empty string means absent.
pub fn filled<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| text.parse().map_err(Error::invalid)).transpose()
}

pub fn rows_before(id: &str) -> Result<Page> {
    Ok(Page { size: ROWS, before: filled(id)? })
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failed {
    fn into_response(self) -> Response {
        let status = match self.0.reason {
            Reason::InvalidArgument => StatusCode::BAD_REQUEST,
            Reason::PermissionDenied | Reason::FunctionDisabled => StatusCode::FORBIDDEN,
            Reason::NotFound | Reason::CallNotFound | Reason::SessionNotFound | Reason::FileNotFound => {
                StatusCode::NOT_FOUND
            }
            _ if self.0.recoverable() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::CONFLICT,
        };
        (status, alone("Not done", &self).unwrap_or_default()).into_response()
    }
}
