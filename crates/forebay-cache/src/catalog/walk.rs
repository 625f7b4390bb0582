//! Visits every name under a directory, listing many directories at once.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use forebay_origin::{Attr, Kind, Result};
use futures::future::ready;
use futures::stream::{BoxStream, FuturesUnordered, StreamExt};
use tokio::sync::mpsc;

use super::records::Reach;
use super::{Catalog, Watch};

const LISTINGS_MAX: usize = 48;
const BATCH_NAMES: usize = 256;

/// A name, or a directory that could not be listed.
type Found = (PathBuf, Result<Attr>);

/// A directory to list.
struct Visit {
    directory: PathBuf,
    /// How many levels below it are wanted.
    depth: usize,
    /// False once a survey above it has shown nothing whole, as where every directory is large.
    surveys: bool,
    is_top: bool,
}

impl Catalog {
    /// The regular files in `root` and up to `depth` levels below it. Listing keeps just ahead of the caller.
    pub fn walk(self: &Arc<Self>, root: PathBuf, depth: usize) -> BoxStream<'static, Found> {
        let is_file = |(_, attr): &Found| ready(!attr.as_ref().is_ok_and(|attr| attr.kind != Kind::File));
        self.walk_names(root, depth).filter(is_file).boxed()
    }

    /// The same with names of every kind. A directory comes before what is in it.
    pub fn walk_names(self: &Arc<Self>, root: PathBuf, depth: usize) -> BoxStream<'static, Found> {
        let (catalog, began, (names, mut found)) = (self.clone(), Instant::now(), mpsc::channel(BATCH_NAMES));
        // Peers share whole listings, and each would survey for itself.
        let first = Visit { directory: root, depth, surveys: self.hearsay.get().is_none(), is_top: true };
        tokio::spawn(async move {
            let (mut waiting, mut running) = (vec![first], FuturesUnordered::new());
            while !names.is_closed() {
                let room = (LISTINGS_MAX - running.len()).min(waiting.len());
                let next = waiting.drain(waiting.len() - room..).rev();
                running.extend(next.map(|visit| catalog.visit(visit, began, &names)));
                let Some(below) = running.next().await else { break };
                waiting.extend(below.into_iter().rev());
            }
        });
        futures::stream::poll_fn(move |context| found.poll_recv(context)).boxed()
    }

    /// Sends a directory's names, and returns its directories. A listing made since the walk `began` will do.
    async fn visit(self: &Arc<Self>, visit: Visit, began: Instant, names: &mpsc::Sender<Found>) -> Vec<Visit> {
        let (Visit { directory, depth, mut surveys, is_top }, mut below) = (visit, Vec::new());
        let age_max = || self.options().ttl.max(began.elapsed());
        if surveys && depth > 0 && (is_top || !self.was_listed_within(&directory, age_max())) {
            surveys = self.survey(&directory).await;
        }
        let listed = async {
            let (mut listing, mut last) = (self.list_no_older_than(&directory, age_max()).await?, OsString::new());
            loop {
                let entries = listing.after(&last, BATCH_NAMES).await?;
                let Some(entry) = entries.last().filter(|_| !names.is_closed()) else { return Ok(()) };
                last.clone_from(&entry.name);
                for entry in entries {
                    let path = directory.join(entry.name);
                    if entry.attr.kind == Kind::Directory && depth > 0 {
                        below.push(Visit { directory: path.clone(), depth: depth - 1, surveys, is_top: false });
                    }
                    let _ = names.send((path, Ok(entry.attr))).await;
                }
            }
        };
        if let Err(error) = listed.await {
            let _ = names.send((directory, Err(error))).await;
        }
        below
    }

    /// Records the listings that one request gives of a tree, and says whether there were any.
    async fn survey(self: &Arc<Self>, top: &Path) -> bool {
        let watch = Watch::new(self, top, Reach::Tree);
        // A failure shows when the directory is listed.
        let listings = self.origin.survey(top).await.unwrap_or_default();
        !listings.is_empty()
            && listings.into_iter().all(|(directory, entries)| {
                let names = entries.into_iter().map(|entry| (entry.name, Some(entry.attr)));
                self.put_listed(&watch, &directory, watch.began, names.chain([(OsString::new(), None)]))
            })
    }
}
