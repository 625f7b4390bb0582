//! Lands the changes that replace one checkpoint by another, so that anyone can finish them from the origin alone.
//!
//! Their payloads are all staged by then. A note at the origin lists what is left to do, and is touched while its
//! writer lives.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forebay_origin::{InPlace, Origin, Result};
use forebay_tier::{Lifetime, ObjectId};
use rustix::io::Errno;
use tokio::time::{Instant, sleep};
use twox_hash::XxHash3_64;

use crate::core::refusal;
use crate::model::{Model, Role, Seq};
use crate::{Abandoned, Drain, Reach, Site, in_place};

/// With the format's version.
const MAGIC: &[u8; 12] = b"FBSWAPNT\x01\0\0\0";
const PREFIX: &str = "swap-";
const TOUCH_PERIOD: Duration = Duration::from_secs(2);
/// A note's writer is dead if the note is seen to stay untouched for the first span, or by its time has for the second.
const UNTOUCHED: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(600));
const POLL_PERIOD: Duration = Duration::from_millis(200);

fn note_name(salt: u64) -> String {
    format!("{PREFIX}{salt:016x}")
}

impl Drain {
    /// Lands steps whose payloads have been sent, under a note if they are a swap.
    pub(crate) async fn land_noted(self: &Arc<Self>, steps: Vec<Vec<Seq>>) -> Result<()> {
        let (name, is_swap) = {
            let core = self.core.lock();
            let ops = || steps.iter().flatten().filter(|op| core.runs.get(op).is_some_and(|run| !run.routine));
            let is_swap = core.may_have_note || (ops().count() > 1 && ops().any(|op| core.replaces(*op)));
            (
                note_name(core.model.salt),
                is_swap && core.model.job.role != Role::Alone && self.origin.in_place().is_some(),
            )
        };
        if !is_swap {
            return self.land_steps(steps).await;
        }
        let land = async {
            // The origin recognises the repeat only of the last change to a name.
            let mut changed = None::<HashMap<_, _>>;
            for (index, step) in steps.iter().enumerate() {
                let changes: Vec<_> = {
                    let core = self.core.lock();
                    step.iter().filter_map(|op| Some(core.model.queue.get(op)?.change.clone())).collect()
                };
                if changed.as_ref().is_none_or(|changed| changes.iter().any(|change| change.repeats(changed))) {
                    self.write_note(&name, &steps[index..]).await?;
                    changed = Some(HashMap::new());
                }
                changed
                    .get_or_insert_default()
                    .extend(changes.iter().flat_map(|change| change.paths()).map(|path| (path.into(), ())));
                self.land_steps(vec![step.clone()]).await?;
            }
            Result::Ok(())
        };
        let touch = async {
            loop {
                sleep(TOUCH_PERIOD).await;
                let name = name.clone();
                // There is none if it could not be written.
                let _ = in_place(&self.origin, move |origin| {
                    Ok(origin.open_note(&name, false)?.set_modified(SystemTime::now())?)
                })
                .await;
            }
        };
        tokio::select! {
            landed = land => landed,
            never = touch => never,
        }?;
        in_place(&self.origin, move |origin| Ok(origin.remove_note(&name)?)).await?;
        self.core.lock().may_have_note = false;
        Ok(())
    }

    async fn write_note(&self, name: &str, steps: &[Vec<Seq>]) -> Result<()> {
        let excerpt = {
            let mut core = self.core.lock();
            core.may_have_note = true;
            core.model
                .excerpt(steps.iter().flatten().copied().filter(|op| core.runs.get(op).is_some_and(|run| !run.routine)))
        };
        let (name, body) = (name.to_owned(), super::protocol::encode(&excerpt));
        let write = move |origin: &dyn InPlace| {
            let draft = format!("next-{name}");
            let mut file = origin.open_note(&draft, true)?;
            file.write_all(&[&MAGIC[..], &XxHash3_64::oneshot(&body).to_le_bytes(), &body].concat())?;
            file.sync_all()?;
            Ok(origin.rename_note(&draft, &name)?)
        };
        match in_place(&self.origin, write).await {
            Err(error) if [Errno::ACCESS, Errno::PERM, Errno::ROFS].contains(&error.errno()) => {
                tracing::warn!(
                    "cannot note a swap at the top of the origin: {error}. Only this node's journal could finish it"
                );
                Ok(())
            }
            Err(error) => {
                steps.iter().flatten().take(1).for_each(|op| self.core.lock().fail(*op, error.clone()));
                Err(error)
            }
            written => written,
        }
    }
}

async fn notes(origin: &Arc<dyn Origin>) -> Result<Vec<(String, SystemTime)>> {
    if origin.in_place().is_none() {
        return Ok(Vec::new());
    }
    let mut notes = in_place(origin, |origin| Ok(origin.notes()?)).await?;
    notes.retain(|(name, _)| name.starts_with(PREFIX));
    Ok(notes)
}

/// Whether some job of this user is halfway through replacing files at an origin, or died there.
pub async fn has_swaps(origin: &Arc<dyn Origin>) -> Result<bool> {
    Ok(!notes(origin).await?.is_empty())
}

/// Waits for the swaps that are under way at an origin, and finishes those whose job has died. Names what each made.
pub async fn finish_swaps(site: &Site) -> Result<Vec<String>> {
    let (mut watched, mut since, mut remarks) = (Vec::new(), Instant::now(), Vec::new());
    loop {
        let found = notes(&site.origin).await?;
        let Some((name, touched)) = found.iter().min().cloned() else { return Ok(remarks) };
        if !watched.contains(&(name.clone(), touched)) {
            (watched, since) = (found, Instant::now());
        }
        if since.elapsed() < UNTOUCHED.0 && touched.elapsed().unwrap_or_default() < UNTOUCHED.1 {
            sleep(POLL_PERIOD).await;
            continue;
        }
        // Of those who try this at once, one succeeds.
        let salt = ObjectId::unique().0[0];
        let take = move |origin: &dyn InPlace| {
            let mut bytes = Vec::new();
            origin.open_note(&name, false)?.set_modified(SystemTime::now())?;
            origin.rename_note(&name, &note_name(salt))?;
            origin.open_note(&note_name(salt), false)?.read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        match in_place(&site.origin, take).await {
            Err(forebay_origin::Error::NotFound) => {}
            bytes => remarks.push(replay(site, salt, &bytes?).await?),
        }
    }
}

async fn replay(site: &Site, salt: u64, note: &[u8]) -> Result<String> {
    let body = note
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
        .filter(|(sum, body)| XxHash3_64::oneshot(body) == u64::from_le_bytes(**sum));
    let Some(mut model) = body.and_then(|(_, body)| postcard::from_bytes::<Model>(body).ok()) else {
        let name = note_name(salt);
        return Err(refusal(
            Errno::IO,
            format!(
                "the note {name} in the origin's .forebay-staging directory is damaged, or from a later Forebay; use that, or delete it"
            ),
        ));
    };
    (model.salt, model.job.role) = (salt, Role::Swap);
    let (count, last) = (model.queue.len(), model.queue.values().next_back().map(|op| op.change.path().to_owned()));
    let abandoned = Abandoned::of(site.tier.create_vault(Lifetime::Scratch)?, model);
    let drain = Drain::start_as(site.clone(), Role::Swap, Some(abandoned), None, None)?;
    let landed = drain.sync(Path::new(""), Reach::All).await;
    let _ = drain.persist(|| if drain.core.lock().jobs == 0 { Ok(()) } else { Err(crate::core::Stop::Busy) }).await;
    let is_done = drain.core.lock().model.queue.is_empty();
    drain.close_down().await;
    if is_done {
        in_place(&site.origin, move |origin| Ok(origin.remove_note(&note_name(salt))?)).await?;
    }
    landed.map_err(|reason| refusal(Errno::IO, format!("cannot finish the swap of a job that died: {reason}")))?;
    Ok(format!("finished the swap of a job that died: {count} changes, up to {:?}", last.unwrap_or_default()))
}
