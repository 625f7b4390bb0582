//! Turns predictable decisions into few bytes. All arithmetic is on integers, so every platform agrees.
//!
//! Each model in this crate is written once for both directions. It passes the value to code and uses the value
//! that comes back: an [`Encoder`] returns what it was given, and a [`Decoder`] ignores that and returns what it read.

mod coder;
mod model;
pub mod text;

pub use coder::{Coder, Decoder, Encoder};
pub use model::{Model, Topic, hash, mix};
