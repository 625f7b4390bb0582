//! The outer format: a header, then frames that each end in a checksum. `docs/pack-format.md` gives the bytes.

use std::io::{BufRead, Read, Write};

use crate::error::{Error, OrDamaged, Result, require};
use crate::stream::{Input, Output};

const MAGIC: [u8; 2] = [0xfb, b'P'];
const VERSION: u8 = 1;
/// Set in a frame's first byte when another frame follows.
const MORE: u8 = 0x80;
const ZSTD: u8 = 0;
/// The largest zstd window accepted, 8 MiB, which bounds the memory to unpack.
const WINDOW_LOG_MAX: u32 = 23;
const ZSTD_HEADER_MAX: usize = 18;

/// The structure that a frame was packed by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Graphs = 1,
    Table = 2,
}

/// A stretch of the original, packed by its structure.
pub struct Frame {
    pub kind: Kind,
    /// Its length when unpacked.
    pub size: u64,
    pub payload: Vec<u8>,
}

pub struct Writer<'a> {
    out: Output<'a>,
}

impl<'a> Writer<'a> {
    pub fn new(writer: &'a mut dyn Write) -> Self {
        let mut out = Output::new(writer, u64::MAX);
        out.buffer.extend(MAGIC);
        out.buffer.push(VERSION);
        Self { out }
    }

    pub fn frame(&mut self, frame: &Frame, last: bool) -> Result<()> {
        self.out.buffer.push(frame.kind as u8 | if last { 0 } else { MORE });
        put_varint(&mut self.out.buffer, frame.size);
        put_varint(&mut self.out.buffer, frame.payload.len() as u64);
        self.out.buffer.extend(&frame.payload);
        self.seal()
    }

    /// Ends the file with one zstd frame, which `produce` passes to the function that it is given.
    pub fn zstd(&mut self, produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>) -> Result<()> {
        self.out.buffer.push(ZSTD);
        produce(&mut |bytes| self.out.write(bytes))?;
        self.seal()
    }

    fn seal(&mut self) -> Result<()> {
        let checksum = self.out.flush()?.checksum();
        self.out.buffer.extend(checksum);
        self.out.flush().map(drop)
    }
}

pub struct Reader<'a> {
    input: Input<'a>,
    size_max: u64,
    /// A further limit on what is unpacked once a zstd frame is met.
    pub plain_size_max: u64,
    size: u64,
    /// Whether the last frame has been read.
    pub ended: bool,
}

impl<'a> Reader<'a> {
    pub fn new(reader: &'a mut dyn Read, size_max: u64) -> Result<Self> {
        let mut input = Input::new(reader);
        match input.peek(3)? {
            [magic @ .., VERSION] if magic == MAGIC => input.consume(3),
            [magic @ .., version] if magic == MAGIC => return Err(Error::Version(*version)),
            start if !start.is_empty() && MAGIC.starts_with(start) => return Err(Error::Damaged),
            _ => return Err(Error::NotPacked),
        }
        Ok(Self { input, size_max, plain_size_max: size_max, size: 0, ended: false })
    }

    /// Reads and checks the next frame. A zstd frame is not returned, but unpacked into `plain`.
    pub fn next(&mut self, plain: &mut dyn Write) -> Result<Option<Frame>> {
        let [tag] = self.bytes()?;
        self.ended = tag & MORE == 0;
        let kind = match tag & !MORE {
            1 => Kind::Graphs,
            2 => Kind::Table,
            _ => {
                require(tag == ZSTD)?;
                self.unzstd(plain)?;
                return self.check_seal().map(|()| None);
            }
        };
        let (size, length) = (self.varint()?, self.varint()?);
        let mut payload = Vec::new();
        (&mut self.input).take(length).read_to_end(&mut payload).map_err(Error::Read)?;
        self.check_seal()?;
        self.size = self.size_with(size)?;
        Ok(Some(Frame { kind, size, payload }))
    }

    /// Applies a further limit to all frames, read or to come.
    pub fn lower_limit(&mut self, size_max: u64) -> Result<()> {
        self.size_max = self.size_max.min(size_max);
        self.size_with(0).map(drop)
    }

    fn unzstd(&mut self, plain: &mut dyn Write) -> Result<()> {
        self.lower_limit(self.plain_size_max)?;
        let declared = zstd::zstd_safe::get_frame_content_size(self.input.peek(ZSTD_HEADER_MAX)?).ok().or_damaged()?;
        self.size_with(declared.unwrap_or(0))?;

        let room = self.size_max - self.size;
        let mut decoder = zstd::Decoder::with_buffer(&mut self.input).map_err(Error::Read)?.single_frame();
        decoder.window_log_max(WINDOW_LOG_MAX).map_err(Error::Read)?;
        let (mut chunk, mut size) = (vec![0; 1 << 17], 0);
        loop {
            let length = decoder.read(&mut chunk).map_err(|error| decoder.get_ref().blame(error))?;
            size += length as u64;
            match length {
                0 => return Ok(()),
                _ if size > room => return Err(Error::TooLarge { limit: self.size_max }),
                _ => plain.write_all(&chunk[..length]).map_err(Error::Write)?,
            }
        }
    }

    fn size_with(&self, more: u64) -> Result<u64> {
        let limit = self.size_max;
        self.size.checked_add(more).filter(|&size| size <= limit).ok_or(Error::TooLarge { limit })
    }

    fn check_seal(&mut self) -> Result<()> {
        let checksum = self.input.tally().checksum();
        require(self.bytes()? == checksum && self.input.at_end()? == self.ended)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.input.peek(N)?.try_into().ok().or_damaged()?;
        self.input.consume(N);
        Ok(bytes)
    }

    fn varint(&mut self) -> Result<u64> {
        let mut bytes = self.input.peek(10)?;
        let available = bytes.len();
        let value = take_varint(&mut bytes)?;
        let length = available - bytes.len();
        self.input.consume(length);
        Ok(value)
    }
}

/// Appends `value` as unsigned LEB128.
pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn take_varint(bytes: &mut &[u8]) -> Result<u64> {
    let length = 1 + bytes.iter().take(9).position(|&byte| byte < 0x80).or_damaged()?;
    let digits = bytes.split_off(..length).or_damaged()?;
    Ok(digits.iter().rev().fold(0, |sum, &byte| sum << 7 | u64::from(byte & 0x7f)))
}
