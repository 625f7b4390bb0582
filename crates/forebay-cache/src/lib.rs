//! Keeps what has been read from an origin, and fetches what will be.
//!
//! A [`Cache`] serves the bytes of one origin's files and a [`Catalog`] its names and attributes. A [`Sweeper`]
//! joins the two to fetch small files before they are asked for. The caches of one process share a [`Pool`].
//!
//! Blocks are keyed by origin, path and version, so nothing is ever invalidated: a new version is another object.

mod blocks;
mod buffers;
mod cache;
mod catalog;
mod descents;
mod glances;
mod pages;
mod policy;
mod pool;
mod readahead;
mod source;
mod strides;
mod sweep;

pub use blocks::{BLOCK_BYTES, Blocks};
pub use cache::{Cache, CacheOptions, CachedFile, Served};
pub use catalog::{Catalog, CatalogOptions, Known, Listing};
pub use pages::{Forgotten, Pages};
pub use policy::Policy;
pub use pool::Pool;
pub use source::{BlockSource, Hearsay};
pub use sweep::Sweeper;
