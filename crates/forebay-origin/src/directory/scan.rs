//! Asks something about each name in a directory.
//!
//! A network file system may have the answers at hand for the thread that read the names, as MooseFS and Lustre do,
//! and that thread asks for as long as they come quickly. Otherwise each is a round trip, and many threads ask.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;
use tokio::sync::mpsc;

use super::root::Root;
use crate::{Result, blocking, is_staging};

const PAGE_NAMES_MAX: usize = 1024;
const PAGE_THREADS_MAX: usize = 32;
/// An answer that takes longer has probably crossed the network.
const QUICK_ANSWER: Duration = Duration::from_micros(200);
/// Slow answers that a page bears with: at first, and at most, as each quick one adds another.
const PATIENCE: u32 = 2;
const PATIENCE_MAX: u32 = 32;

/// `None` leaves the name out.
type Ask<T> = fn(&Root, BorrowedFd<'_>, OsString) -> Result<Option<T>>;

struct Page<T> {
    directory: Arc<OwnedFd>,
    answers: Vec<T>,
    unasked: Vec<OsString>,
}

/// The answers, a page at a time.
pub(super) fn scan<T: Send + 'static>(
    root: &Arc<Root>,
    path: &Path,
    ask: Ask<T>,
) -> BoxStream<'static, Result<Vec<T>>> {
    let (root, path) = (root.clone(), path.to_owned());
    let begin = async move {
        let (reader, (pages, mut read)) = (root.clone(), mpsc::channel(1));
        let ended = tokio::spawn(blocking(move || read_pages(&reader, &path, ask, &pages)));
        let answers = stream::poll_fn(move |context| read.poll_recv(context));
        let failure = async { ended.await.unwrap_or_else(|error| Err(crate::Error::Unavailable(error.to_string()))) };
        let failure = stream::once(failure).try_filter_map(async |()| Ok(None));
        answers.then(move |page| ask_the_rest(root.clone(), page, ask)).chain(failure)
    };
    stream::once(begin).flatten().boxed()
}

fn read_pages<T>(root: &Root, path: &Path, ask: Ask<T>, pages: &mpsc::Sender<Page<T>>) -> Result<()> {
    let opened = root.place(path)?.open(OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty());
    let directory = Arc::new(opened.map_err(|errno| if errno == Errno::NOTDIR { Errno::NOENT } else { errno })?);
    // `readdir` may repeat a name that is replaced meanwhile.
    let (mut reader, mut seen, hasher) = (Dir::new(directory.try_clone()?)?, HashSet::new(), RandomState::new());
    loop {
        root.meter.requests.add(1);
        let mut page = Page { directory: directory.clone(), answers: Vec::new(), unasked: Vec::new() };
        let (mut count, mut patience) = (0, PATIENCE);
        while count < PAGE_NAMES_MAX
            && let Some(entry) = reader.read().transpose()?
        {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "."
                || name == ".."
                || is_staging(name)
                || !seen.insert([0, 1].map(|half| hasher.hash_one((half, name))))
            {
                continue;
            }
            count += 1;
            if patience == 0 {
                page.unasked.push(name.into());
                continue;
            }
            let began = Instant::now();
            page.answers.extend(ask(root, directory.as_fd(), name.into())?);
            patience = if began.elapsed() > QUICK_ANSWER { patience - 1 } else { PATIENCE_MAX.min(patience + 1) };
        }
        if pages.blocking_send(page).is_err() || count < PAGE_NAMES_MAX {
            return Ok(());
        }
    }
}

async fn ask_the_rest<T: Send + 'static>(root: Arc<Root>, page: Page<T>, ask: Ask<T>) -> Result<Vec<T>> {
    let Page { directory, answers, unasked } = page;
    let batches = unasked.chunks(unasked.len().div_ceil(PAGE_THREADS_MAX).max(1)).map(|names| {
        let (root, directory, names) = (root.clone(), directory.clone(), names.to_vec());
        let answers =
            move || names.into_iter().filter_map(|name| ask(&root, directory.as_fd(), name).transpose()).collect();
        blocking::<Vec<T>>(answers)
    });
    let batches = futures::future::try_join_all(batches.collect::<Vec<_>>()).await?;
    Ok(answers.into_iter().chain(batches.into_iter().flatten()).collect())
}
