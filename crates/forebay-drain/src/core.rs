//! What the drain's lock guards: the model, its journal, and what is known only while the daemon lives.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use forebay_origin::{Error, Meta, Origin, Result};
use forebay_tier::{Lifetime, ObjectId, Tier};
use rustix::io::Errno;
use tokio::time::Instant;

use crate::job::Roster;
use crate::journal::{Header, Journal, Place};
use crate::landing::Copies;
use crate::model::{Change, FileId, JobRecord, Model, Parts, Record, Role, Seq, Style};
use crate::report::{Bursts, Pace};
use crate::schedule::Running;
use crate::{Abandoned, Content, Draft, Durability, Options, Standing};

/// Why something could not be done now.
pub(crate) enum Stop {
    /// The tier, or the time before the deadline, is used up.
    Full,
    /// Something in the queue has to land first.
    Busy,
    Failed(Error),
}

pub(crate) type Attempt<T> = std::result::Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(refusal(errno, errno))
    }
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Failed(error) => error,
            Stop::Full | Stop::Busy => Self::Unavailable("the journal's disk is full: free some space there".into()),
        }
    }
}

pub(crate) fn refusal(errno: Errno, message: impl ToString) -> Error {
    Error::Refused { errno, message: message.to_string() }
}

/// Small writes that follow each other, which go to the journal as one.
pub(crate) struct Buffer {
    pub offset: u64,
    pub bytes: Vec<u8>,
    pub first: Seq,
    pub last: Seq,
    pub style: Style,
    pub modified: SystemTime,
}

/// How an op in the queue is getting on.
pub(crate) struct Run {
    pub queued: Instant,
    /// The model's instant when its record was appended.
    pub recorded: Seq,
    /// The earliest op that it has taken the place of.
    pub supersedes: Option<Seq>,
    /// Its caller waits for it, so it is in no cut.
    pub alone: bool,
    /// It only keeps a log fresh, so it neither waits for open files nor forces them.
    pub routine: bool,
    /// The origin may have acted on it, so it can no longer be dropped.
    pub committed: bool,
    pub failure: Option<Failure>,
}

#[derive(Clone)]
pub(crate) struct Failure {
    pub error: Error,
    pub at: Instant,
}

/// A change that landed, but not as it was meant to.
pub(crate) struct Conflict {
    pub op: Seq,
    pub path: OsString,
    pub message: String,
    pub reported: bool,
}

/// How a file's open layer is getting on.
pub(crate) struct Activity {
    pub since: Instant,
    pub latest: Instant,
    pub thread: u32,
}

pub(crate) struct Core {
    pub model: Model,
    /// There is none while there is nothing to keep.
    pub journal: Option<Journal>,
    tier: Arc<dyn Tier>,
    header: Header,
    durability: Durability,
    pub drafts: HashMap<FileId, Arc<Draft>>,
    /// The bases of open files that the origin no longer has.
    pub rescued: HashMap<FileId, Arc<dyn Content>>,
    pub buffers: HashMap<FileId, Buffer>,
    pub buffered_bytes: u64,
    pub activity: BTreeMap<FileId, Activity>,
    pub runs: HashMap<Seq, Run>,
    /// Those of them that have failed.
    pub failing: BTreeSet<Seq>,
    /// The files whose parts are being sent.
    pub senders: HashSet<FileId>,
    pub send_failures: HashMap<FileId, Failure>,
    pub conflicts: Vec<Conflict>,
    pub copies: Copies,
    /// The paths whose landing no finished sync covers, and when each landed.
    pub landed_unsynced: HashMap<OsString, Seq>,
    /// The model's instant when the last whole sync began.
    pub synced_at: Option<Seq>,
    /// Once a sync has failed, no later one proves anything.
    pub sync_failure: Option<Error>,
    /// Since when a writer has waited for room with nothing being done about it, and when one last asked.
    pub pressure: Option<(Instant, Instant)>,
    /// How many are waiting for the drain to finish.
    pub hurry: usize,
    /// How many are waiting for the journal to be synced.
    pub fsyncs: usize,
    /// When someone last asked for failures to be tried again now.
    pub kicked: Instant,
    pub last_change: Instant,
    pub is_untidy: bool,
    /// Cuts, lone ops and aborts in progress.
    pub jobs: usize,
    pub running: Running,
    pub bursts: Bursts,
    pub pace: Pace,
    /// Empty but for a job's head.
    pub roster: Roster,
    /// Whether the origin may hold a note of a swap of ours.
    pub may_have_note: bool,
    /// See [`Journal::spared_bytes`].
    pub spared_bytes: u64,
}

/// What tells an origin's vaults from others without opening them.
pub(crate) fn label(identity: &str) -> u64 {
    ObjectId::of(&[identity.as_bytes()]).0[0]
}

impl Core {
    pub fn new(
        origin: &dyn Origin,
        tier: Arc<dyn Tier>,
        options: &Options,
        abandoned: Option<Abandoned>,
    ) -> Result<Self> {
        let now = Instant::now();
        let mut core = Self {
            model: Model::new(ObjectId::unique().0[0], Parts::new(options.part_bytes, origin.part_limits())),
            journal: None,
            tier,
            header: Header { boot: 0, origin: origin.identity().into(), directions: options.directions.clone() },
            durability: options.durability,
            drafts: HashMap::new(),
            rescued: HashMap::new(),
            buffers: HashMap::new(),
            buffered_bytes: 0,
            activity: BTreeMap::new(),
            runs: HashMap::new(),
            failing: BTreeSet::new(),
            senders: HashSet::new(),
            send_failures: HashMap::new(),
            conflicts: Vec::new(),
            copies: Copies::default(),
            landed_unsynced: HashMap::new(),
            synced_at: None,
            sync_failure: None,
            pressure: None,
            hurry: 0,
            fsyncs: 0,
            kicked: now,
            last_change: now,
            is_untidy: false,
            jobs: 0,
            running: Running::default(),
            bursts: Bursts::default(),
            pace: Pace::default(),
            roster: Roster::new(0, 0),
            may_have_note: abandoned.is_some(),
            spared_bytes: 0,
        };
        if let Some(Abandoned { vault, model, .. }) = abandoned {
            core.roster = Roster::new(model.seq, if model.job.role == Role::Head { model.job.nodes.len() } else { 0 });
            core.model = model;
            let journal =
                Journal::begin(vault, core.header.clone(), &core.model, core.tier.usage().capacity_bytes, true);
            core.journal = Some(journal.map_err(|error| core.stop(error))?);
            let inherited = || Run {
                supersedes: None,
                queued: now,
                recorded: core.model.seq,
                alone: false,
                routine: false,
                committed: true,
                failure: None,
            };
            core.runs = core.model.queue.keys().map(|op| (*op, inherited())).collect();
            core.is_untidy = true;
        }
        Ok(core)
    }

    /// Makes sure that the journal can take `bytes` more from the job, and the records that go with them.
    pub fn admit(&mut self, bytes: u64) -> Attempt<()> {
        if self.journal.is_none() {
            let lifetime = Lifetime::Lasting { label: label(&self.header.origin) };
            let (capacity_bytes, durable) = (self.tier.usage().capacity_bytes, self.durability == Durability::Node);
            let begin = |vault| Journal::begin(vault, self.header.clone(), &self.model, capacity_bytes, durable);
            let journal = self.tier.create_vault(lifetime).and_then(begin).map_err(|error| self.stop(error))?;
            self.journal.insert(journal).spared_bytes = self.spared_bytes;
        }
        self.last_change = Instant::now();
        let bytes = self.buffered_bytes + bytes;
        if self.with_journal(|journal| journal.admit(bytes))? { Ok(()) } else { Err(Stop::Full) }
    }

    pub fn record(&mut self, record: Record) -> Attempt<()> {
        if self.journal.is_none() {
            self.admit(0)?;
        }
        self.with_journal(|journal| journal.append(&record))?;
        if let Record::Cancel { op } | Record::Landed { op, .. } | Record::Freeze { superseded: Some(op), .. } = record
        {
            self.model.apply(record);
            if !self.model.queue.contains_key(&op) {
                self.runs.remove(&op);
                self.failing.remove(&op);
            }
            self.is_untidy = true;
        } else {
            self.is_untidy |= matches!(
                record,
                Record::Evict { .. }
                    | Record::Hold { .. }
                    | Record::Aborted { .. }
                    | Record::Discard { .. }
                    | Record::Job(JobRecord::Deliver { .. })
            );
            self.model.apply(record);
        }
        self.let_go_of_retired();
        Ok(())
    }

    /// Hands the files that are done back to their drafts.
    pub fn let_go_of_retired(&mut self) {
        while let Some((id, file)) = self.model.retired.pop() {
            self.buffered_bytes -= self.buffers.remove(&id).map_or(0, |buffer| buffer.bytes.len() as u64);
            self.activity.remove(&id);
            self.rescued.remove(&id);
            self.roster.forget(id);
            self.send_failures.remove(&id);
            let base = file.base.filter(|_| file.path.is_some() && !file.holed);
            let standing = base.map_or(Standing::Lost(file.attr), |base| Standing::Clean {
                attr: base.attr,
                moved: file.diverted.map(Into::into),
                landed: Some(std::time::Instant::now()),
            });
            self.drafts.remove(&id).inspect(|draft| draft.set(standing));
        }
    }

    /// Puts a change in the queue. Its caller will wait for it unless the job sees it at once.
    pub fn enqueue(&mut self, change: Change) -> Attempt<Seq> {
        let op = self.model.tick();
        self.record(Record::Queue { op, change, shown: self.durability == Durability::Node })?;
        self.start_run(op, false);
        Ok(op)
    }

    pub fn start_run(&mut self, op: Seq, routine: bool) {
        let alone = self.durability == Durability::Store;
        self.runs.insert(
            op,
            Run {
                queued: Instant::now(),
                recorded: self.model.seq,
                supersedes: None,
                alone,
                routine,
                committed: false,
                failure: None,
            },
        );
    }

    pub fn place(&mut self, writer: Option<FileId>, bytes: usize) -> Attempt<Place> {
        // Files' numbers may share any stride, so they are mixed before they pick a lane.
        let writer = writer.map(|file| file.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 60);
        self.with_journal(|journal| journal.segments.place(&*journal.vault, writer, bytes))
    }

    /// Records a chunk that has been written to its place.
    pub fn record_write(&mut self, file: FileId, place: &Place, write: &Buffer) -> Attempt<()> {
        self.journal.iter_mut().for_each(|journal| journal.segments.filled(place.chunk));
        let &Buffer { offset, first, last, style, modified, .. } = write;
        let meta = Meta { modified: Some(modified), ..Meta::default() };
        self.record(Record::Write { file, first, last, offset, chunk: place.chunk, style, meta })
    }

    pub fn flush(&mut self, file: FileId) -> Attempt<()> {
        let Some(buffer) = self.buffers.remove(&file) else { return Ok(()) };
        let eagerly = self.durability == Durability::Node;
        let mut write = || {
            let place = self.place(None, buffer.bytes.len())?;
            self.with_journal(|_| place.write(&buffer.bytes, eagerly))?;
            self.record_write(file, &place, &buffer)
        };
        let written = write();
        match written {
            Ok(()) => self.buffered_bytes -= buffer.bytes.len() as u64,
            Err(_) => drop(self.buffers.insert(file, buffer)),
        }
        written
    }

    /// Whatever is acknowledged next must not be found in the journal without what was written before it.
    pub fn flush_all(&mut self) -> Attempt<()> {
        let files: Vec<_> = self.buffers.keys().copied().collect();
        files.into_iter().try_for_each(|file| self.flush(file))
    }

    /// Uses the journal, making way on a full medium for as long as there are cached blocks to evict.
    pub fn with_journal<T>(&mut self, mut work: impl FnMut(&mut Journal) -> io::Result<T>) -> Attempt<T> {
        let journal = self.journal.as_mut().ok_or(Stop::Full)?;
        loop {
            match work(journal) {
                Err(error) if is_full(&error) && journal.vault.make_room(16 << 20) => {}
                result => return result.map_err(|error| self.stop(error)),
            }
        }
    }

    pub fn stop(&self, error: io::Error) -> Stop {
        if is_full(&error) {
            return Stop::Full;
        }
        let place = self.journal.as_ref().map_or_default(|journal| format!(" in {}", journal.location().display()));
        Stop::Failed(refusal(
            Errno::IO,
            format!("cannot write the journal{place}: {error}; check that disk, or give another --cache-dir"),
        ))
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
