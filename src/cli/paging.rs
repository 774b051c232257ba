//! Reading a listing that comes in pages.

use anyhow::Result;

use super::render::print;

/// The first `limit` items of a listing. `page` takes a page token, and gives that page with the next token.
pub async fn pages<T>(limit: usize, mut page: impl AsyncFnMut(String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new()).await?;
    while items.len() < limit && !token.is_empty() {
        let (more, next) = page(token).await?;
        items.extend(more);
        token = next;
    }
    if items.len() > limit || !token.is_empty() {
        print::note(format_args!("these are the newest {limit}; raise --limit for more"));
        items.truncate(limit);
    }
    Ok(items)
}
