//! Where missing blocks come from.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use forebay_origin::{Attr, Origin, Result};
use futures::stream::BoxStream;

/// Something that has files' bytes.
pub trait BlockSource: Send + Sync + 'static {
    /// Tells these files from all others, the same way in every process.
    fn identity(&self) -> &str;

    /// Exactly the bytes `range` of the version that `attr` describes. The range starts on a block.
    fn fetch(&self, path: &Path, attr: &Attr, range: Range<u64>) -> BoxStream<'static, Result<Bytes>>;
}

impl BlockSource for Arc<dyn Origin> {
    fn identity(&self) -> &str {
        Origin::identity(&**self)
    }

    fn fetch(&self, path: &Path, attr: &Attr, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        self.read(path, attr, range)
    }
}
