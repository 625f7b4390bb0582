//! The C interface to `forebay-pack`. `include/forebay_pack.h` documents each function.
//!
//! # Safety
//!
//! In every function, a pointer is null or valid for the size given with it, and a host name ends in a zero byte.

#![allow(unsafe_code, reason = "C passes raw pointers")]
#![allow(clippy::missing_safety_doc, reason = "the one contract is stated above")]

use std::ffi::{CStr, c_char, c_uint};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use forebay_pack::{Error, Order, Packed, Query, Result, Table};

const SORT: c_uint = 1;
const FROM_FLUX: c_uint = 2;

/// `forebay_status`.
#[repr(C)]
#[allow(missing_docs)]
pub enum Status {
    Ok,
    Invalid,
    Damaged,
    TooLarge,
    DuplicateRank,
    NotFound,
    NoMemory,
    Internal,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        match error {
            Error::Unsuitable(_) => Self::Invalid,
            Error::NotPacked | Error::Version(_) | Error::Damaged => Self::Damaged,
            Error::TooLarge { .. } => Self::TooLarge,
            Error::DuplicateRank(_) => Self::DuplicateRank,
            Error::NotFound(_) => Self::NotFound,
            Error::Read(_) | Error::Write(_) => Self::NoMemory,
        }
    }
}

/// `forebay_buffer`.
#[repr(C)]
pub struct Buffer {
    data: *mut u8,
    size: usize,
}

impl Buffer {
    const EMPTY: Self = Self { data: ptr::null_mut(), size: 0 };
}

type Out<'a> = Option<&'a mut MaybeUninit<Buffer>>;

/// A result in the making. Running out of memory for it is an error, where a plain vector would abort.
#[derive(Default)]
struct Growing(Vec<u8>);

impl Write for Growing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_reserve(bytes.len())?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Growing {
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.write_all(bytes.as_ref()).map_err(Error::Write)
    }

    fn finish(mut self) -> Result<Buffer> {
        let size = self.0.len();
        self.put([0])?;
        Ok(Buffer { data: Box::into_raw(self.0.into_boxed_slice()).cast(), size })
    }
}

/// Runs `work`, and hands C its result or its message. No panic gets past.
fn respond(out: Out, work: impl FnOnce(&mut Growing) -> Result<()>) -> Status {
    let Some(out) = out else { return Status::Invalid };
    let fill = || {
        let mut result = Growing::default();
        work(&mut result).and_then(|()| result.finish())
    };
    let message = |text: String| Growing(text.into()).finish().unwrap_or(Buffer::EMPTY);
    let (status, buffer) = match catch_unwind(AssertUnwindSafe(fill)) {
        Ok(Ok(result)) => (Status::Ok, result),
        Ok(Err(error)) => (Status::from(&error), message(error.to_string())),
        Err(_) => (Status::Internal, message("a fault in forebay-pack; please report it with this input".into())),
    };
    out.write(buffer);
    status
}

fn invalid<T>(why: &str) -> Result<T> {
    Err(Error::Unsuitable(why.into()))
}

unsafe fn slice<'a, T>(data: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if data.is_null() => invalid("a pointer is NULL, but its size is not 0"),
        // SAFETY: the caller vouches for `count` items at `data`.
        _ => Ok(unsafe { std::slice::from_raw_parts(data, count) }),
    }
}

/// Frees a buffer that this library filled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_buffer_free(buffer: Option<&mut Buffer>) {
    if let Some(buffer) = buffer.filter(|buffer| !buffer.data.is_null()) {
        // SAFETY: `Growing::finish` made this from a box of `size` bytes and a zero.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(buffer.data, buffer.size + 1)) });
        *buffer = Buffer::EMPTY;
    }
}

/// Packs any bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_pack(data: *const u8, size: usize, flags: c_uint, out: Out) -> Status {
    // SAFETY: by the crate's contract.
    let data = unsafe { slice(data, size) };
    respond(out, |result| match flags {
        0 => forebay_pack::pack(data?, result, Order::Keep),
        SORT => forebay_pack::pack(data?, result, Order::Sort),
        FROM_FLUX => Table::from_flux(data?)?.pack(result),
        _ => invalid("flags must be 0, FOREBAY_PACK_SORT or FOREBAY_PACK_FROM_FLUX"),
    })
}

/// Joins packed process tables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_merge(parts: *const Buffer, count: usize, out: Out) -> Status {
    // SAFETY: by the crate's contract.
    let parts = unsafe { slice(parts, count) };
    // SAFETY: the contract covers each part's data too.
    let read = |part: &Buffer| Packed::read(unsafe { slice(part.data, part.size) }?, u64::MAX)?.into_table();
    respond(out, |result| Table::merge(parts?.iter().map(read).collect::<Result<Vec<_>>>()?)?.pack(result))
}

/// Gives back the bytes that were packed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_unpack(packed: *const u8, size: usize, size_max: u64, out: Out) -> Status {
    // SAFETY: by the crate's contract.
    let packed = unsafe { slice(packed, size) };
    respond(out, |result| forebay_pack::unpack(packed?, result, size_max))
}

/// Gives a process table as Flux's job shell sends it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_to_flux(packed: *const u8, size: usize, size_max: u64, out: Out) -> Status {
    // SAFETY: by the crate's contract.
    let packed = unsafe { slice(packed, size) };
    respond(out, |result| result.put(Packed::read(packed?, size_max)?.into_table()?.to_flux()?))
}

/// Gives what belongs to a rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_query_rank(
    packed: *const u8,
    size: usize,
    size_max: u64,
    rank: u32,
    out: Out,
) -> Status {
    // SAFETY: by the crate's contract.
    let packed = unsafe { slice(packed, size) };
    respond(out, |result| result.put(Packed::read(packed?, size_max)?.query(Query::Rank(rank))?))
}

/// Gives what belongs to a host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_query_host(
    packed: *const u8,
    size: usize,
    size_max: u64,
    host: *const c_char,
    out: Out,
) -> Status {
    // SAFETY: by the crate's contract.
    let (packed, host) = unsafe { (slice(packed, size), (!host.is_null()).then(|| CStr::from_ptr(host))) };
    respond(out, |result| match host.map(CStr::to_str) {
        Some(Ok(host)) => result.put(Packed::read(packed?, size_max)?.query(Query::Host(host))?),
        _ => invalid("the host name is NULL or not UTF-8"),
    })
}
