//! The grants that are in force.

use askama::Template;
use axum::{
    Extension,
    extract::{Query, State},
    response::{IntoResponse, Redirect},
};
use serde::Deserialize;

use super::{
    page::{Answer, about, link, rows_before},
    sign_in::Posted,
    text::{Show, When, on_behalf},
    viewer::{Shared, Viewer, Viewing},
};
use crate::model::*;

#[derive(Template)]
#[template(path = "grants.html")]
struct Grants<'a> {
    viewer: &'a Viewer,
    grants: Vec<Grant>,
    older: Option<String>,
}

#[derive(Deserialize)]
pub struct Position {
    #[serde(default)]
    before: String,
}

#[derive(Deserialize)]
pub struct Revocation {
    id: Id,
}

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing, Query(position): Query<Position>) -> Answer {
    let page = rows_before(&position.before)?;
    let (grants, next) = supervisor.gate.grants().list(&viewer.authorize()?, GrantFilter::default(), &page).await?;
    let older = next.map(|before| link("/grants", &[("before", &before)]));
    viewer.page("/grants", "Grants", &Grants { viewer: &viewer, grants, older })
}

pub async fn revoke(
    State(supervisor): Shared,
    Extension(viewer): Viewing,
    Posted(Revocation { id }): Posted<Revocation>,
) -> Answer {
    supervisor.gate.grants().revoke(viewer.authorize()?, id).await?;
    Ok(Redirect::to("/grants").into_response())
}
