//! Reading a file that has changes: from the journal, from other nodes, and from the version beneath.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use forebay_origin::{Error, Result};
use forebay_tier::Blob;
use rustix::io::Errno;

use crate::core::{Stop, refusal};
use crate::journal::{Segments, read_chunk};
use crate::model::{Base, Piece, locate};
use crate::{Content, Draft, Drain};

/// A range of a file, where it is, and the segment that holds it if that is the journal.
type Located = (Range<u64>, Piece, Option<Arc<dyn Blob>>);

/// A range of a file, ready to be read outside the lock.
pub(crate) struct Reading {
    pub range: Range<u64>,
    pieces: Vec<Located>,
    pub base: Option<Base>,
    rescued: Option<Arc<dyn Content>>,
}

impl Reading {
    pub fn new(
        segments: Option<&Segments>,
        range: Range<u64>,
        pieces: Vec<(Range<u64>, Piece)>,
        base: Option<Base>,
    ) -> Self {
        let blob = |piece| if let Piece::Local(chunk, _) = piece { segments?.blob(chunk.segment) } else { None };
        let mut pieces: Vec<_> = pieces.into_iter().map(|(range, piece)| (range, piece, blob(piece))).collect();
        pieces.sort_unstable_by_key(|(range, ..)| range.start);
        Self { range, pieces, base, rescued: None }
    }

    pub fn has(&self, wanted: fn(Piece) -> bool) -> bool {
        self.pieces.iter().any(|(_, piece, _)| wanted(*piece))
    }

    pub fn pieces(&self) -> impl Iterator<Item = (Range<u64>, Piece)> {
        self.pieces.iter().map(|(range, piece, _)| (range.clone(), *piece))
    }

    pub fn is_rescued(&self) -> bool {
        self.rescued.is_some()
    }

    /// Whether it is all one stretch of the base.
    pub fn is_unchanged(&self) -> bool {
        matches!(&self.pieces[..], [(range, Piece::Base, _)] if *range == self.range)
    }

    /// The bytes, with zeros where the base's and other nodes' belong. Blocks.
    pub fn local_bytes(&self) -> Result<Vec<u8>> {
        let length = (self.range.end - self.range.start) as usize;
        // Unsealing works in the space after the bytes so far, and needs a little more than it yields.
        let mut bytes = Vec::with_capacity(length + length.min(1 << 20) / 16 + (80 << 10));
        for (range, piece, blob) in
            self.pieces.iter().filter(|(_, piece, _)| !matches!(piece, Piece::Base | Piece::Parcel(..)))
        {
            bytes.resize((range.start - self.range.start) as usize, 0);
            let Piece::Local(chunk, skipped) = *piece else {
                return Err(refusal(Errno::IO, "part of the file was in an upload that the origin no longer has"));
            };
            let within = skipped as usize..skipped as usize + (range.end - range.start) as usize;
            if !blob.as_deref().is_some_and(|blob| read_chunk(blob, chunk, within, &mut bytes)) {
                return Err(refusal(Errno::IO, format!("the journal's copy is damaged at byte {}", range.start)));
            }
        }
        bytes.resize(length, 0);
        Ok(bytes)
    }
}

impl Drain {
    /// Up to `length` bytes from `offset`. `None` if the draft has no changes, so that the origin's version serves.
    pub async fn read(&self, draft: &Draft, offset: u64, length: usize) -> Result<Option<Bytes>> {
        let (mut missed, mut has_lost_parcel) = (None, false);
        while let Some(reading) = self.locate(draft, offset, length).await? {
            match self.fill(&reading, reading.local_bytes()?).await {
                Err(Error::Changed) if missed != reading.base => self.await_commits(draft).await?,
                // Its member may have been given it back just now.
                Err(_) if reading.has(|piece| piece.parcel().is_some()) && !has_lost_parcel => {
                    has_lost_parcel = true;
                    continue;
                }
                result => return result.map(|bytes| Some(bytes.into())),
            }
            missed = reading.base;
        }
        Ok(None)
    }

    /// Where those bytes are.
    pub(crate) async fn locate(&self, draft: &Draft, offset: u64, length: usize) -> Result<Option<Reading>> {
        let plan = || {
            let mut core = self.core.lock();
            let Some(id) = draft.id() else { return Ok(None) };
            core.flush(id)?;
            let file = core.model.files.get(&id).filter(|file| !file.holed).ok_or(Error::Changed)?;
            let range = offset.min(file.attr.size)..offset.saturating_add(length as u64).min(file.attr.size);
            let pieces = locate(file.layers.iter().rev(), range.clone());
            let reading =
                Reading::new(core.journal.as_ref().map(|it| &it.segments), range.clone(), pieces, file.base.clone());
            if reading.has(|piece| piece == Piece::Evicted) && (file.path.is_some() || !file.ops.is_empty()) {
                // It can be read again once it has landed.
                core.make_changeable(id, range)?;
                return Err(core.first_failure(core.model.files[&id].ops.clone()).map_or(Stop::Busy, Stop::Failed));
            }
            Ok(Some(Reading {
                rescued: core.rescued.get(&id).cloned().filter(|_| core.model.files[&id].path.is_none()),
                ..reading
            }))
        };
        self.persist(plan).await
    }

    /// Waits until it is known what the origin has made of the changes to a file that it may have acted on.
    async fn await_commits(&self, draft: &Draft) -> Result<()> {
        let attempt = || {
            let core = self.core.lock();
            let first = draft.id().and_then(|id| core.model.files[&id].ops.first().copied());
            let Some(op) = first.filter(|op| core.runs[op].committed) else { return Ok(()) };
            Err(core.first_failure([op]).map_or(Stop::Busy, Stop::Failed))
        };
        self.persist(attempt).await?;
        self.steady().await;
        Ok(())
    }

    /// Puts the base's share, and other nodes', into what [`Reading::local_bytes`] gave.
    pub(crate) async fn fill(&self, reading: &Reading, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let place = |at: u64| (at - reading.range.start) as usize;
        let remote = reading.pieces().filter_map(|(range, piece)| match piece {
            Piece::Parcel(parcel, offset) => Some((place(range.start)..place(range.end), parcel, offset)),
            _ => None,
        });
        if let Some(courier) = &self.courier {
            courier.fetch(remote.collect(), &mut bytes).await?;
        }
        let wanted =
            || reading.pieces.iter().filter(|(_, piece, _)| *piece == Piece::Base).map(|(range, ..)| range.clone());
        let Some((base, span)) = reading.base.as_ref().zip(wanted().reduce(|first, last| first.start..last.end)) else {
            return Ok(bytes);
        };
        let content = reading.rescued.clone().unwrap_or_else(|| self.mirror.version(base.path.as_ref(), &base.attr));
        let beneath = content.read(span.clone()).await?;
        for range in wanted() {
            let (to, from) = (place(range.start), (range.start - span.start) as usize);
            let length = (range.end - range.start) as usize;
            bytes[to..to + length].copy_from_slice(beneath.get(from..from + length).ok_or(Error::Changed)?);
        }
        Ok(bytes)
    }
}
