//! What the file system holds of a file that the job may change.

use std::path::PathBuf;
use std::sync::Arc;

use forebay_origin::Attr;
use parking_lot::Mutex;

use crate::model::FileId;

/// A file that the job may change. It outlasts the changes, and then knows what the origin made of them.
pub struct Draft(Mutex<Standing>);

/// How a draft stands with the origin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has changes that the origin lacks.
    Changed(u64),
    /// It is a version at the origin.
    Clean {
        /// That version.
        attr: Attr,
        /// Where it is, if a conflict put it under another name.
        moved: Option<PathBuf>,
        /// When it landed, if this job made it.
        landed: Option<std::time::Instant>,
    },
    /// It is nowhere any more. This is what it was.
    Lost(Attr),
}

impl Draft {
    /// A draft of a version at the origin.
    pub fn of(attr: Attr) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Standing::Clean { attr, moved: None, landed: None })))
    }

    /// How it stands now.
    pub fn standing(&self) -> Standing {
        self.0.lock().clone()
    }

    /// Says that a draft which is clean has become another version with the same bytes.
    pub fn follow(&self, version: &Attr) {
        if let Standing::Clean { attr, moved: None, .. } = &mut *self.0.lock() {
            attr.clone_from(version);
        }
    }

    pub(crate) fn set(&self, standing: Standing) {
        *self.0.lock() = standing;
    }

    pub(crate) fn id(&self) -> Option<FileId> {
        if let Standing::Changed(id) = *self.0.lock() { Some(FileId(id)) } else { None }
    }
}
