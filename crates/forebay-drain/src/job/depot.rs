//! A member's written bytes, and what it does with them at the head's word.
//!
//! It is a drain that never lands anything: each parcel is a file with no name, which is held until it is given back.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use forebay_origin::{Attr, Error, Result};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::Member;
use super::protocol::{Delivery, Inventory, Order, Plan, Visit, encode};
use crate::core::{Attempt, Core};
use crate::model::{FileId, JobRecord, Label, MemberId, Piece, Record};
use crate::reading::Reading;
use crate::{Draft, Drain, Lineage, Standing, blocking};

/// This node's client of the origin may take a moment to see what the head has just made there.
const SIGHT_PAUSES: [Duration; 4] =
    [Duration::from_millis(50), Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(3)];

pub(super) struct Depot {
    pub drain: Arc<Drain>,
    number: MemberId,
    /// None in a recovery.
    pub member: OnceLock<Weak<Member>>,
    has_rebooted: bool,
    /// When the head last gave an order, and its last word in a recovery.
    pub heard: Mutex<Instant>,
    pub end: SetOnce<Option<String>>,
}

impl Depot {
    /// It takes orders from now on.
    pub fn open(drain: Arc<Drain>, number: MemberId, has_rebooted: bool) -> Result<Arc<Self>> {
        let (member, heard, end) = (OnceLock::new(), Mutex::new(Instant::now()), SetOnce::new());
        let depot = Arc::new(Self { drain, number, member, has_rebooted, heard, end });
        let courier = depot.drain.courier()?;
        courier.desk.depots.lock().insert((courier.job, number), Arc::downgrade(&depot));
        Ok(depot)
    }

    /// Starts a parcel.
    pub fn pack(&self, attr: &Attr, label: Label) -> Attempt<Arc<Draft>> {
        let (mut core, draft) = (self.drain.core.lock(), Draft::of(attr.clone()));
        core.admit(0)?;
        let file = FileId(core.model.tick());
        core.note(JobRecord::Pack { file, attr: Attr { size: 0, ..attr.clone() }, label })?;
        draft.set(Standing::Changed(file.0));
        core.drafts.insert(file, draft.clone());
        Ok(draft)
    }

    /// Ends a parcel, and says what is in it. The caller adds when that was written.
    pub fn seal(&self, draft: &Draft) -> Attempt<Delivery> {
        let (mut core, file) = (self.drain.core.lock(), draft.id().ok_or(Error::Changed)?);
        // No write is acknowledged ahead of an earlier one.
        core.flush_all()?;
        core.note(JobRecord::Seal { file })?;
        core.activity.remove(&file);
        let (layer, appends) = (&core.model.files[&file].layers[0], core.model.job.labels[&file].appends);
        let (ranges, style, meta) = (layer.extents.runs(0..u64::MAX), layer.style, layer.meta);
        Ok(Delivery { parcel: file, ranges, appends, style, meta, since: 0, age: 0 })
    }

    /// The bytes of a plan, from wherever they are.
    pub async fn gather(&self, Plan { range, pieces, base, nodes }: Plan) -> Result<Bytes> {
        self.drain.courier()?.learn(nodes);
        let reading = {
            let (core, mut located) = (self.drain.core.lock(), Vec::new());
            for (range, piece) in pieces {
                match piece {
                    Piece::Parcel(parcel, offset) if parcel.member == self.number => {
                        core.unpack(parcel.file, offset, range, &mut located)?
                    }
                    piece => located.push((range, piece)),
                }
            }
            Reading::new(core.journal.as_ref().map(|journal| &journal.segments), range, located, base)
        };
        self.drain.gather(reading).await
    }

    pub async fn carry_out(&self, order: Order) -> Result<Vec<u8>> {
        *self.heard.lock() = Instant::now();
        let (drain, member) = (&self.drain, self.member.get().and_then(Weak::upgrade));
        Ok(match order {
            Order::Visit(visit) => {
                member.map(|member| member.receive(&visit)).transpose()?;
                encode(&self.follow(visit).await)
            }
            Order::Contest(contested) => encode(&member.map(|member| member.contested.lock().merge(contested))),
            Order::Fetch(ranges) => {
                let (mut pieces, mut end) = (Vec::new(), 0);
                for (parcel, range) in ranges {
                    let start = end;
                    end += range.end - range.start;
                    pieces.push((start..end, Piece::Parcel(parcel, range.start)));
                }
                self.gather(Plan { range: 0..end, pieces, base: None, nodes: Vec::new() }).await?.into()
            }
            Order::PutPart { plan, upload, number, path, object, is_end } => {
                let (offset, _memory) = (plan.range.start, drain.take_memory(plan.range.end - plan.range.start).await);
                let bytes = self.gather(plan).await?;
                let put = until_seen(Error::NotFound, || drain.origin.put_part(&upload, number, offset, bytes.clone()));
                encode(&tokio::join!(put, drain.offer(Path::new(&path), object, offset, bytes.clone(), is_end)).0?)
            }
            Order::Patch { mut plan, runs } => {
                let (offset, _memory) = (plan.range.start, drain.take_memory(plan.range.end - plan.range.start).await);
                let base = plan.base.take().ok_or(Error::Changed)?;
                let bytes = self.gather(plan).await?;
                let patch = || drain.write_runs(base.clone(), offset, bytes.clone(), runs.clone());
                encode(&until_seen(Error::Changed, patch).await?)
            }
            Order::Inventory => {
                let parcels = drain.core.lock().model.job.labels.clone().into_iter().collect();
                encode(&Inventory { has_rebooted: self.has_rebooted, parcels })
            }
            Order::End(failure) => encode(&self.end.set(failure).is_ok()),
        })
    }

    /// Does the depot's share of a visit.
    async fn follow(&self, Visit { unneeded, landed, bytes_per_second, stands, .. }: Visit) {
        let (mirror, has_synced) = (self.drain.mirror.clone(), {
            let mut core = self.drain.core.lock();
            bytes_per_second.inspect(|rate| core.pace.assume(*rate));
            if let Some(path) = stands.filter(|path| core.model.job.stands.as_ref() != Some(path)) {
                match core.journal.is_some() {
                    true => drop(core.note(JobRecord::Stands { path })),
                    false => core.model.job.stands = Some(path),
                }
            }
            // If this cannot be recorded, the room comes back at the end.
            unneeded.iter().for_each(|parcel| drop(core.record(Record::Hold { file: parcel.file, held: false })));
            core.synced_at.is_some()
        });
        if !landed.is_empty() {
            let adopt = move || {
                landed.iter().for_each(|(base, object)| {
                    mirror.landed(base.path.as_ref(), Some((&base.attr, Lineage::Written(*object))))
                })
            };
            blocking(adopt).await;
        }
        if !unneeded.is_empty() {
            self.drain.tidy(false).await;
            // Or a reboot would bring back parcels that no head knows of.
            if has_synced {
                let _ = self.drain.sync_journal().await;
            }
        }
    }

    /// Drops every parcel.
    pub fn empty(&self) {
        let mut core = self.drain.core.lock();
        for file in core.model.files.keys().copied().collect::<Vec<_>>() {
            // One that stays is only in the way.
            let _ = core.record(Record::Hold { file, held: false });
        }
    }
}

/// Tries again for a few seconds while the origin's answer is `unseen`.
async fn until_seen<T, F: Future<Output = Result<T>>>(unseen: Error, attempt: impl Fn() -> F) -> Result<T> {
    for pause in SIGHT_PAUSES {
        match attempt().await {
            Err(error) if error == unseen => sleep(pause).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

impl Core {
    /// Finds the chunks that hold `range` of a file, which is at `offset` in a parcel.
    fn unpack(
        &self,
        parcel: FileId,
        offset: u64,
        range: Range<u64>,
        found: &mut Vec<(Range<u64>, Piece)>,
    ) -> Result<()> {
        let inside = offset..offset + (range.end - range.start);
        let layer = self.model.files.get(&parcel).and_then(|file| file.layers.front());
        let gone = || Error::Unavailable("bytes that the job wrote are no longer in their node's journal".into());
        let extents = &layer.filter(|layer| layer.extents.covers(inside.clone())).ok_or_else(gone)?.extents;
        let place = |at: u64| at - offset + range.start;
        found.extend(extents.within(inside).map(|(part, piece)| (place(part.start)..place(part.end), piece)));
        Ok(())
    }

    /// A reading of the head's, for a member to carry out.
    pub(crate) fn plan(&self, reading: &Reading) -> Plan {
        let holders: BTreeSet<_> = reading.pieces().filter_map(|(_, piece)| Some(piece.parcel()?.member)).collect();
        Plan {
            range: reading.range.clone(),
            pieces: reading.pieces().collect(),
            base: reading.base.clone(),
            nodes: holders.into_iter().map(|member| (member, self.model.job.nodes[member as usize].clone())).collect(),
        }
    }
}
