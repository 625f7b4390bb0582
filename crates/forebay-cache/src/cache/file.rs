//! One version of a file, as the cache knows it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use forebay_origin::Attr;
use forebay_tier::{BlockId, ObjectId};
use parking_lot::Mutex;

use crate::Blocks;
use crate::glances::Glances;
use crate::readahead::Readahead;
use crate::strides::Strides;

/// One version of a file, with what is known of its readers.
pub struct CachedFile {
    /// Where the source has it.
    pub path: PathBuf,
    /// Its version and size.
    pub attr: Attr,
    /// Two files with one object have the same bytes.
    pub object: ObjectId,
    pub(super) blocks: Blocks,
    /// What its blocks are kept under: the object, if they are of the usual size.
    pub(super) stored_as: ObjectId,
    /// Whether a tier should have it.
    pub(super) is_worth_keeping: bool,
    /// Whether it is likely to be used in parts, and its neighbours not at all.
    pub(crate) is_sparse: bool,
    pub(super) filling: AtomicBool,
    pub(super) readers: Mutex<Readers>,
    in_pieces: OnceLock<Arc<Self>>,
}

/// What a file's reads have shown of those to come.
#[derive(Default)]
pub(super) struct Readers {
    pub readahead: Readahead,
    pub glances: Glances,
    pub strides: Strides,
    /// Whether its first blocks were fetched on a guess that no reader has borne out yet.
    pub awaits_proof: bool,
}

impl CachedFile {
    pub(super) fn new(
        (path, attr): (PathBuf, Attr),
        object: ObjectId,
        blocks: Blocks,
        is_worth_keeping: bool,
        is_sparse: bool,
    ) -> Arc<Self> {
        let stored_as = match blocks == Blocks::usual(&attr) {
            true => object,
            false => ObjectId::of(&[object.to_string().as_bytes(), &blocks.span(0).end.to_le_bytes()]),
        };
        let readers = Readers { readahead: Readahead::new(is_sparse), ..Readers::default() }.into();
        let (filling, in_pieces) = Default::default();
        Arc::new(Self {
            path,
            attr,
            object,
            blocks,
            stored_as,
            is_worth_keeping,
            is_sparse,
            filling,
            readers,
            in_pieces,
        })
    }

    /// The same file in very small blocks, unless those would be too many.
    pub(super) fn in_pieces(&self) -> Option<Arc<Self>> {
        let pieces = Blocks::pieces(&self.attr)?;
        let cut =
            || Self::new((self.path.clone(), self.attr.clone()), self.object, pieces, self.is_worth_keeping, true);
        Some(self.in_pieces.get_or_init(cut).clone())
    }

    pub(super) fn block(&self, index: u32) -> BlockId {
        BlockId { object: self.stored_as, index }
    }

    pub(super) fn span(&self, index: u32) -> Range<u64> {
        self.blocks.span(index)
    }
}
