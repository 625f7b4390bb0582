//! Journals whose daemon has died.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forebay_tier::{Tier, Vault};

use crate::core::label;
use crate::journal::{Header, Journal};
use crate::model::{Model, Record, Role};

/// A dead daemon's journal, which this process now holds.
pub struct Abandoned {
    /// The identity of the origin that it is for.
    pub origin: String,
    /// What its daemon was given as [`Options::directions`](crate::Options::directions).
    pub directions: Vec<u8>,
    /// The files that were still open, and whose last changes are left out because they may be half done.
    pub unfinished: Vec<PathBuf>,
    pub(crate) vault: Arc<dyn Vault>,
    pub(crate) model: Model,
    /// Whether what was not synced may have been lost.
    pub(crate) has_rebooted: bool,
}

impl Abandoned {
    /// Takes over the journals in a tier that nobody holds: all, or those of the origin with this identity.
    ///
    /// One that cannot be read is left as it is, and gives an error that says where.
    pub fn claim(tier: &dyn Tier, origin: Option<&str>) -> io::Result<Vec<io::Result<Self>>> {
        let open = |vault: Arc<dyn Vault>| {
            let place = vault.location().display().to_string();
            let explain =
                |error: io::Error| io::Error::new(error.kind(), format!("cannot read the journal in {place}: {error}"));
            Self::open(vault).map_err(explain).transpose()
        };
        Ok(tier.abandoned_vaults(origin.map(label))?.into_iter().filter_map(open).collect())
    }

    /// Whether a living process has a journal in a tier: any, or one for the origin with this identity.
    pub fn any_in_use(tier: &dyn Tier, origin: Option<&str>) -> bool {
        tier.has_held_vault(origin.map(label))
    }

    /// A model that comes from elsewhere, with an empty vault for its journal.
    pub(crate) fn of(vault: Arc<dyn Vault>, model: Model) -> Self {
        let (origin, directions, unfinished, has_rebooted) = Default::default();
        Self { origin, directions, unfinished, vault, model, has_rebooted }
    }

    /// Which job it is a part of, if its node did not drain alone. Those go to [`recover_job`](crate::recover_job).
    pub fn job(&self) -> Option<u64> {
        match self.model.job.role {
            Role::Alone | Role::Swap => None,
            Role::Head => Some(self.model.salt),
            Role::Depot { job, .. } => Some(job),
        }
    }

    /// Where its bytes are.
    pub fn location(&self) -> &Path {
        self.vault.location()
    }

    fn open(vault: Arc<dyn Vault>) -> io::Result<Option<Self>> {
        if let Some((header, mut model)) = Journal::replay(&*vault)? {
            // Instants that a power cut took from the journal may live on in stamps at the origin.
            model.seq += 1 << 32;
            let unfinished = if model.job.role == Role::Alone { close_files(&mut model) } else { Vec::new() };
            if !model.is_empty() || !unfinished.is_empty() {
                let (Header { origin, directions, boot }, now) = (header, vault.boot());
                return Ok(Some(Self { origin, directions, unfinished, vault, model, has_rebooted: boot != now }));
            }
        }
        Journal::erase(&*vault, true).map(|()| None)
    }
}

/// Ends what the dead daemon had under way, and returns the files whose last changes had to be left out.
fn close_files(model: &mut Model) -> Vec<PathBuf> {
    let unshown: Vec<_> = model.queue.iter().filter(|(_, op)| !op.shown).map(|(seq, _)| *seq).collect();
    unshown.into_iter().for_each(|op| model.show_now(op));
    let (last_change, mut unfinished) = (model.queue.keys().next_back().copied(), Vec::new());
    for id in model.files.keys().copied().collect::<Vec<_>>() {
        let Some(file) = model.files.get_mut(&id) else { continue };
        file.distrust_open_parts();
        if let Some((path, layer)) = file.path.as_ref().zip(file.open_layer()) {
            let is_kept = file.is_kept_open(last_change);
            unfinished.extend((!is_kept && layer.first.is_some()).then(|| path.into()));
            model.apply(if is_kept {
                Record::Freeze { file: id, superseded: None }
            } else {
                Record::Discard { file: id }
            });
        }
        model.apply(Record::Hold { file: id, held: false });
    }
    model.retired.clear();
    unfinished
}
