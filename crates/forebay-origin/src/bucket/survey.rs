//! Lists many small directories with one request, by asking for keys at any depth.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::stream::{self, StreamExt, TryStreamExt};

use super::listing::Listing;
use super::{Object, Page, Query, REQUESTS_MAX, Tree, if_present};
use crate::{Entry, Result};

pub(super) async fn survey(tree: &Arc<Tree>, directory: &Path) -> Result<Vec<(PathBuf, Vec<Entry>)>> {
    // An empty folder has no key.
    if tree.service.folders().is_some() {
        return Ok(Vec::new());
    }
    let top = tree.prefix_to_list(directory)?;
    let query = Query::all_under(&top);
    let page = if_present(tree.service.list(&query).await, &top)?.unwrap_or_default();
    let listings = whole_directories(&top, page).into_iter().filter_map(|(prefix, page)| {
        let path: PathBuf = Path::new(&prefix[tree.root.len()..]).components().collect();
        // No path leads to a prefix such as `a//` or `../`.
        let is_reachable = tree.prefix_to_list(&path).is_ok_and(|reached| reached == prefix);
        let mut listing = Listing::new(tree.clone(), &prefix);
        is_reachable.then_some(async move { Ok((path, listing.entries(page, false).await?)) })
    });
    stream::iter(listings.collect::<Vec<_>>()).buffer_unordered(REQUESTS_MAX).try_collect().await
}

/// What a shallow listing would give for each prefix that the first `page` of keys under `top` holds all of.
fn whole_directories(top: &str, page: Page) -> Vec<(String, Page)> {
    let is_cut = page.next.is_some();
    // Only keys in order show where the cut is, and S3's directory buckets give them in none.
    if is_cut && !page.objects.is_sorted_by_key(|object| &object.key) {
        return Vec::new();
    }
    let cut_at = page.objects.last().filter(|_| is_cut).map(|object| object.key.clone());
    let mut directories = BTreeMap::<String, (Vec<Object>, BTreeSet<String>)>::new();
    for object in page.objects.into_iter().filter(|object| object.key.starts_with(top)) {
        let mut prefix = top.to_owned();
        for name in object.key[top.len()..].split_inclusive('/').filter(|name| name.ends_with('/')) {
            let (_, below) = directories.entry(prefix.clone()).or_default();
            prefix += name;
            below.insert(prefix.clone());
        }
        directories.entry(prefix).or_default().0.push(object);
    }
    directories.retain(|prefix, _| !cut_at.as_ref().is_some_and(|key| key.starts_with(prefix)));
    let page = |(objects, below): (_, BTreeSet<_>)| Page { objects, prefixes: Vec::from_iter(below), next: None };
    directories.into_iter().map(|(prefix, found)| (prefix, page(found))).collect()
}
