//! Console authentication: signing in and out, and CSRF checks on forms.

use std::time::Duration;

use askama::Template;
use axum::{
    Extension, Form,
    extract::{FromRequest, Query, Request, State},
    http::StatusCode,
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    page::{Answer, Failed, alone, link},
    viewer::{Shared, Viewer, Viewing},
};
use crate::{
    cluster::Forwarded,
    model::{Digest, Error, Reason, Result},
    resources::metered,
    supervisor::Supervisor,
};

/// The cookie's name with TLS, and without.
const COOKIE_NAMES: [&str; 2] = ["__Host-sandboxd", "sandboxd"];
const FORM_TIMEOUT: Duration = Duration::from_secs(10);

/// A submitted form whose CSRF token has been checked.
pub struct Posted<T>(pub T);

#[derive(Deserialize)]
struct Signed<T> {
    csrf: Digest,
    #[serde(flatten)]
    fields: T,
}

#[derive(Deserialize)]
pub struct Nothing {}

#[derive(Default, Deserialize, Template)]
#[serde(default)]
#[template(path = "sign_in.html")]
pub struct SignIn {
    /// The one-time code from a sign-in link.
    code: String,
    token: String,
    /// The page to return to after signing in.
    next: String,
    /// A form was sent, and had no effect.
    undone: bool,
    #[serde(skip)]
    problem: String,
}

pub async fn identify(State(supervisor): Shared, jar: CookieJar, mut request: Request, next: Next) -> Response {
    // The node that took the request may have TLS where this one has none, or the other way round.
    let is_forwarded = request.extensions().get::<Forwarded>().is_some();
    let own = cookie(&supervisor, String::new());
    let mut names = COOKIE_NAMES.into_iter().filter(|name| is_forwarded || *name == own.name());
    let secret = names.find_map(|name| jar.get(name)).map_or("", Cookie::value);
    match supervisor.sign_ins.identify(secret).await {
        Ok(caller) => {
            let tenant = caller.tenant();
            let counted = match supervisor.resources().messages.open(&tenant) {
                Ok(counted) => counted,
                Err(error) => return Failed(error).into_response(),
            };
            let viewer = Viewer { caller, csrf: Digest::of_value(&("csrf", secret)), secret: secret.into() };
            request.extensions_mut().insert(viewer);
            metered(supervisor.resources(), tenant, counted, next.run(request).await, |error| {
                Err(axum::Error::new(error))
            })
        }
        Err(error) if error.reason == Reason::Unauthenticated => Redirect::to(&way_back(&request)).into_response(),
        Err(error) => Failed(error).into_response(),
    }
}

/// The sign-in page, from which someone gets to the page that they wanted, or to the one whose form they sent.
fn way_back(request: &Request) -> String {
    let (path, query) = (request.uri().path(), request.uri().query());
    if request.method().is_safe() {
        return link("/sign-in", &[("next", request.uri().path_and_query().map_or("", |it| it.as_str()))]);
    }
    // A form's address is that of its page, and one more step.
    match path.rsplit_once('/').map(|(page, _)| page).filter(|page| !page.is_empty()) {
        Some(page) => {
            link("/sign-in", &[("next", &format!("{page}?{}", query.unwrap_or("undone=true"))), ("undone", "true")])
        }
        None => "/sign-in".into(),
    }
}

/// Shows the sign-in form. This does not consume a link's code, since chat programs prefetch links.
pub async fn page(Query(form): Query<SignIn>) -> Answer {
    alone("Sign in", &form)
}

pub async fn enter(State(supervisor): Shared, jar: CookieJar, request: Request) -> Answer {
    let form: SignIn = read_form(request).await?;
    let entered = match form.code.as_str() {
        "" => supervisor.sign_ins.with_token(form.token.trim()).await,
        code => supervisor.sign_ins.with_link(code).await,
    };
    let is_ours = form.next.starts_with('/')
        && !form.next.starts_with("//")
        && form.next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    match entered {
        Ok(secret) => {
            let next = Redirect::to(if is_ours { &form.next } else { "/" });
            Ok((jar.add(cookie(&supervisor, secret)), next).into_response())
        }
        Err(error) => {
            let again = SignIn { next: form.next, problem: error.message, ..SignIn::default() };
            Ok((StatusCode::UNAUTHORIZED, alone("Sign in", &again)?).into_response())
        }
    }
}

pub async fn leave(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    jar: CookieJar,
    _: Posted<Nothing>,
) -> Answer {
    supervisor.sign_ins.sign_out(&viewer.secret).await?;
    Ok((jar.remove(cookie(&supervisor, String::new())), Redirect::to("/sign-in")).into_response())
}

/// The session cookie. It is `SameSite=Lax`, so that the link in a notification opens the review.
fn cookie(supervisor: &Supervisor, secret: String) -> Cookie<'static> {
    let is_secure = supervisor.sign_ins.console_url().is_some_and(|url| url.scheme() == "https");
    let name = COOKIE_NAMES[usize::from(!is_secure)];
    Cookie::build((name, secret)).path("/").http_only(true).same_site(SameSite::Lax).secure(is_secure).build()
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Posted<T> {
    type Rejection = Failed;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failed> {
        // The tokens are compared by digest, so that the comparison's timing reveals nothing.
        let expected = request.extensions().get::<Viewer>().map(|viewer| Digest::of_value(&viewer.csrf));
        match read_form(request).await? {
            Signed { csrf, fields } if Some(Digest::of_value(&csrf)) == expected => Ok(Self(fields)),
            _ => Err(Reason::PermissionDenied.because("the form is from another sign-in; reload its page").into()),
        }
    }
}

async fn read_form<T: DeserializeOwned>(request: Request) -> Result<T> {
    let read = tokio::time::timeout(FORM_TIMEOUT, Form::from_request(request, &())).await;
    let Form(form) = read.map_err(|_| Error::invalid("the form was never finished"))?.map_err(Error::invalid)?;
    Ok(form)
}
