//! The layout shared by every page, and the error page.

use std::str::FromStr;

use askama::Template;
use axum::{
    Extension,
    extract::Request,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::Next,
    response::{Html, IntoResponse, Response},
};

use super::{
    text::Show,
    viewer::{Viewer, Viewing},
};
use crate::{
    model::{Error, Page, Reason, Result, SessionKey},
    supervisor::rights::{self, Right, Rule},
};

/// Rows in a listing.
pub const ROWS: usize = 50;

/// Each section's path, its name, and the right that it takes to see it.
pub const SECTIONS: [(&str, &str, Rule); 9] = [
    ("/", "Inbox", rights::WatchPending::RULE),
    ("/calls", "Calls", rights::ListToolCalls::RULE),
    ("/grants", "Grants", rights::ListGrants::RULE),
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

    /// A page that says what was wrong with its filter or its form, if anything was, and has that error's status.
    pub fn page_with(&self, problem: Option<&Error>, section: &str, title: &str, body: &impl Template) -> Answer {
        Ok((problem.map_or(StatusCode::OK, status_of), self.page(section, title, body)?).into_response())
    }
}

/// Gives an error the console's layout. That includes the bare text with which axum refuses a URL.
pub async fn frame_failure(Extension(viewer): Viewing, request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    let is_bare = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"));
    let error = match response.extensions_mut().remove::<Error>() {
        Some(error) => error,
        None if is_bare && response.status() == StatusCode::BAD_REQUEST => {
            let text = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
            Error::invalid(format_args!("the address is not right: {}", String::from_utf8_lossy(&text)))
        }
        None => return response,
    };
    viewer.page_with(Some(&error), "", "Not done", &Failed(error.clone())).into_response()
}

pub async fn wrong_method() -> Response {
    let error = Error::invalid("this address belongs to a form, and nothing was done; go back to its page");
    (StatusCode::METHOD_NOT_ALLOWED, alone("Not done", &Failed(error)).unwrap_or_default()).into_response()
}

/// Parts the rows of a listing from the mistake in its filter, which its page shows above them.
pub fn or_problem<T: Default>(found: Result<T>) -> (T, Option<Error>) {
    found.map_or_else(|error| (T::default(), Some(error)), |found| (found, None))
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

/// The host in what someone has typed or pasted, which may have a port.
pub fn host_in(text: &str) -> String {
    let text = text.trim().to_lowercase().replace('\0', "\\0");
    let with_port = text.split_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    with_port.map_or(&*text, |(host, _)| host).into()
}

/// Parses an optional form field, in which the empty string means absent.
pub fn filled<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| text.parse().map_err(Error::invalid)).transpose()
}

/// The next page of a listing that is held whole, and where the page after it starts.
pub fn rows_from<T>(all: Vec<T>, from: usize) -> (Vec<T>, Option<String>) {
    let end = from.saturating_add(ROWS);
    let next = (end < all.len()).then(|| end.to_string());
    (all.into_iter().skip(from).take(ROWS).collect(), next)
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
        (status_of(&self.0), Extension(self.0.clone()), alone("Not done", &self).unwrap_or_default()).into_response()
    }
}

fn status_of(error: &Error) -> StatusCode {
    match error.reason {
        Reason::InvalidArgument => StatusCode::BAD_REQUEST,
        Reason::PermissionDenied | Reason::FunctionDisabled => StatusCode::FORBIDDEN,
        Reason::NotFound | Reason::CallNotFound | Reason::SessionNotFound | Reason::FileNotFound => {
            StatusCode::NOT_FOUND
        }
        _ if error.recoverable() => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::CONFLICT,
    }
}
