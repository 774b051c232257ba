//! The list of images.

use askama::Template;
use axum::{Extension, extract::State};

use super::{
    page::Answer,
    text::{Amount, Show, When},
    viewer::{Shared, Viewing},
};
use crate::supervisor::ImageView;

#[derive(Template)]
#[template(path = "images.html")]
struct Images(Vec<ImageView>);

pub async fn page(State(supervisor): Shared, Extension(viewer): Viewing) -> Answer {
    viewer.page("/images", "Images", &Images(supervisor.images.list(&viewer.authorize()?).await?))
}
