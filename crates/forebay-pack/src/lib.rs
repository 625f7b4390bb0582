//! Packs the Flux scheduler's resource graphs and process tables into a few hundred bytes, and anything else as zstd
//! would. Unpacking gives the very same bytes. No thread is started.
//!
//! ```
//! use forebay_pack::{DEFAULT_SIZE_MAX, Order, Packed, Query, Table, pack, unpack};
//!
//! let rows = br#"[{"mpi_rank":0,"pid":71,"hostname":"n1","executable_name":"app"}]"#;
//! let (mut packed, mut unpacked) = (Vec::new(), Vec::new());
//! pack(&rows[..], &mut packed, Order::Keep)?;
//! unpack(&packed[..], &mut unpacked, DEFAULT_SIZE_MAX)?;
//! assert_eq!(unpacked, rows);
//!
//! // Tables join, and answer questions, while packed.
//! let first = Packed::read(&packed[..], DEFAULT_SIZE_MAX)?.into_table()?;
//! let second = Table::from_flux(br#"{"hosts":["n2"],"executables":["app"],"ids":[1],"pids":[95]}"#)?;
//! let mut merged = Vec::new();
//! Table::merge([first, second])?.pack(&mut merged)?;
//! let row = Packed::read(&merged[..], DEFAULT_SIZE_MAX)?.query(Query::Rank(1))?;
//! assert_eq!(row, br#"{"mpi_rank":1,"pid":95,"hostname":"n2","executable_name":"app"}"#);
//! # Ok::<(), forebay_pack::Error>(())
//! ```

mod container;
mod entropy;
mod error;
mod graph;
mod json;
mod pack;
mod packed;
mod plain;
mod ranges;
mod resource_set;
mod slots;
mod stream;
mod table;
mod unpack;

pub use error::{Error, Result};
pub use pack::{Order, pack};
pub use packed::{Packed, Query};
pub use table::Table;
pub use unpack::{DEFAULT_SIZE_MAX, unpack};
