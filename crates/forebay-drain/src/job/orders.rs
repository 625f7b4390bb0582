//! The head's calls on its members: visits, and orders to send.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use forebay_origin::Result;
use rustix::io::Errno;
use tokio::time::Instant;

use super::Courier;
use super::protocol::{Order, Plan, Visit};
use crate::Drain;
use crate::core::Core;
use crate::model::{FileId, JobRecord, MemberId};
use crate::reading::Reading;

const VISIT_PERIOD: Duration = Duration::from_millis(500);
/// However often the head has something to say, a member is left alone for this long.
const VISIT_GAP: Duration = Duration::from_millis(2);

impl Core {
    fn visit(&mut self, member: MemberId) -> Visit {
        if self.roster.news.0.is_none_or(|at| at.elapsed() >= VISIT_PERIOD) {
            let mut holders: Vec<_> = self.model.job.parcels.iter().map(|parcel| parcel.member).collect();
            holders.dedup();
            let rate = self.pace.measured().map(|rate| rate / holders.len().max(1) as f64);
            self.roster.news = (Some(Instant::now()), rate, self.pending_changes(), self.errors());
        }
        let is_writing = |file: &FileId| self.model.job.writing.get(file).is_some_and(|it| it.contains(&member));
        let (seat, (_, bytes_per_second, pending_changes, errors)) =
            (&mut self.roster.seats[member as usize], self.roster.news.clone());
        Visit {
            wanted: self.roster.wanted.keys().copied().filter(is_writing).collect(),
            unneeded: seat.unneeded.iter().copied().collect(),
            landed: std::mem::take(&mut seat.landed),
            bytes_per_second,
            pending_changes,
            errors,
            stands: self.model.job.stands.clone(),
        }
    }
}

impl Drain {
    pub(crate) fn courier(&self) -> Result<&Courier> {
        Ok(self.courier.as_deref().ok_or(Errno::NOTCONN)?)
    }

    /// Has a member do something, unless it is known to be lost.
    pub(crate) async fn order(&self, member: MemberId, order: Order) -> Result<Bytes> {
        let loss = Some(self.core.lock()).filter(|core| core.roster.is_lost(member)).map(|core| core.loss(member));
        loss.map_or(Ok(()), Err)?;
        self.courier()?.order(member, order).await
    }

    /// Has the member with most of a reading's bytes send them to the origin, when the job has a writer free.
    pub(crate) async fn send_by_member(&self, reading: &Reading, order: impl FnOnce(Plan) -> Order) -> Result<Bytes> {
        let mut shares = BTreeMap::<_, u64>::new();
        for (range, parcel) in reading.pieces().filter_map(|(range, piece)| Some((range, piece.parcel()?))) {
            *shares.entry(parcel.member).or_default() += range.end - range.start;
        }
        let bytes = shares.values().sum();
        let (member, _) = shares.into_iter().max_by_key(|(_, bytes)| *bytes).ok_or(Errno::INVAL)?;
        let mut turn = self.writers.as_ref().ok_or(Errno::NOTCONN)?.turn().await;
        let (began, plan) = (Instant::now(), self.core.lock().plan(reading));
        let answer = self.order(member, order(plan)).await?;
        turn.bytes = bytes;
        self.core.lock().pace.note_sent(began, bytes);
        Ok(answer)
    }

    /// Visits a member until it has left or is lost.
    pub(super) async fn keep_visiting(self: Arc<Self>, member: MemberId) {
        let call = self.core.lock().roster.seats[member as usize].call.clone();
        loop {
            let _ = tokio::time::timeout(VISIT_PERIOD, call.notified()).await;
            let (began, visit) = {
                let mut core = self.core.lock();
                if !core.roster.seats[member as usize].is_present() {
                    return;
                }
                (core.now(), core.visit(member))
            };
            let parcels = visit.unneeded.clone();
            let answer = self.order(member, Order::Visit(visit)).await;
            {
                let mut core = self.core.lock();
                let seat = &mut core.roster.seats[member as usize];
                parcels.iter().for_each(|parcel| _ = seat.unneeded.remove(parcel));
                let is_news = answer.is_err() || !parcels.is_empty();
                match answer {
                    Ok(_) => {
                        seat.heard = seat.heard.max(began);
                        // Or else they are given back again.
                        let _ = is_news.then(|| core.note(JobRecord::Dropped { parcels }));
                    }
                    Err(error) => core.lose(member, &error),
                }
                if is_news {
                    self.progress.notify_waiters();
                    self.wake.notify_one();
                }
            }
            tokio::time::sleep(VISIT_GAP).await;
        }
    }
}
