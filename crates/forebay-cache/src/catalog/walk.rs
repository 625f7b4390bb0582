//! Visits every file under a directory, listing many directories at once.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use forebay_origin::{Attr, Kind, Result};
use futures::stream::{BoxStream, FuturesUnordered, StreamExt};
use tokio::sync::mpsc;

use super::Catalog;

const LISTINGS_MAX: usize = 48;
const BATCH_NAMES: usize = 256;

/// A file, or a directory that could not be listed.
type Found = (PathBuf, Result<Attr>);

impl Catalog {
    /// The regular files in `root` and up to `depth` levels below it. Listing keeps just ahead of the caller.
    pub fn walk(self: &Arc<Self>, root: PathBuf, depth: usize) -> BoxStream<'static, Found> {
        let (catalog, (files, mut found)) = (self.clone(), mpsc::channel(BATCH_NAMES));
        tokio::spawn(async move {
            let (mut waiting, mut running) = (vec![(root, depth)], FuturesUnordered::new());
            while !files.is_closed() {
                let room = (LISTINGS_MAX - running.len()).min(waiting.len());
                let next = waiting.drain(waiting.len() - room..).rev();
                running.extend(next.map(|(directory, depth)| catalog.visit(directory, depth, &files)));
                let Some(below) = running.next().await else { break };
                waiting.extend(below.into_iter().rev());
            }
        });
        futures::stream::poll_fn(move |context| found.poll_recv(context)).boxed()
    }

    /// Sends a directory's files, and returns its directories.
    async fn visit(
        self: &Arc<Self>,
        directory: PathBuf,
        depth: usize,
        files: &mpsc::Sender<Found>,
    ) -> Vec<(PathBuf, usize)> {
        let mut below = Vec::new();
        let listed = async {
            let (mut listing, mut last) = (self.list(&directory).await?, OsString::new());
            loop {
                let entries = listing.after(&last, BATCH_NAMES).await?;
                let Some(entry) = entries.last().filter(|_| !files.is_closed()) else { return Ok(()) };
                last.clone_from(&entry.name);
                for entry in entries {
                    match entry.attr.kind {
                        Kind::Directory if depth > 0 => below.push((directory.join(entry.name), depth - 1)),
                        Kind::File => drop(files.send((directory.join(entry.name), Ok(entry.attr))).await),
                        _ => {}
                    }
                }
            }
        };
        if let Err(error) = listed.await {
            let _ = files.send((directory, Err(error))).await;
        }
        below
    }
}
