//! Buffered input and output that know how many bytes have passed, and their checksum.

use std::io::{self, BufRead, Read, Write};

use crate::error::{Error, Result, require};

/// Small enough to stay in the processor's cache.
const CHUNK: usize = 128 << 10;

/// The length and CRC-32 of some bytes.
#[derive(Clone, Default)]
pub struct Tally {
    pub size: u64,
    hasher: crc32fast::Hasher,
}

impl Tally {
    pub fn add(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        self.hasher.update(bytes);
    }

    pub fn checksum(&self) -> [u8; 4] {
        self.hasher.clone().finalize().to_le_bytes()
    }
}

/// A reader that can look far ahead.
pub struct Input<'a> {
    reader: &'a mut dyn Read,
    buffer: Vec<u8>,
    /// The buffer holds bytes that are tallied, then bytes that are only consumed, then the rest.
    tallied: usize,
    consumed: usize,
    tally: Tally,
    ended: bool,
    failed: bool,
}

impl<'a> Input<'a> {
    pub fn new(reader: &'a mut dyn Read) -> Self {
        Self { reader, buffer: vec![], tallied: 0, consumed: 0, tally: Tally::default(), ended: false, failed: false }
    }

    /// The next `length` bytes, or fewer only at the end of the input.
    #[inline]
    pub fn peek(&mut self, length: usize) -> Result<&[u8]> {
        self.buffer_at_least(length).map_err(Error::Read)?;
        let rest = &self.buffer[self.consumed..];
        Ok(&rest[..length.min(rest.len())])
    }

    pub fn at_end(&mut self) -> Result<bool> {
        Ok(self.peek(1)?.is_empty())
    }

    /// Covers what has been consumed since the start, or since it was last reset.
    pub fn tally(&mut self) -> &mut Tally {
        self.tally.add(&self.buffer[self.tallied..self.consumed]);
        self.tallied = self.consumed;
        &mut self.tally
    }

    /// Names the cause of an error met while parsing this input through its `Read` side.
    pub fn blame(&self, error: io::Error) -> Error {
        if self.failed { Error::Read(error) } else { Error::Damaged }
    }

    #[inline]
    fn buffer_at_least(&mut self, length: usize) -> io::Result<()> {
        if self.buffer.len() - self.consumed >= length || self.ended { Ok(()) } else { self.refill(length) }
    }

    fn refill(&mut self, length: usize) -> io::Result<()> {
        self.tally();
        self.buffer.drain(..self.consumed);
        (self.tallied, self.consumed) = (0, 0);
        let wanted = length + CHUNK - self.buffer.len();
        let read = self.reader.take(wanted as u64).read_to_end(&mut self.buffer).inspect_err(|_| self.failed = true)?;
        self.ended = read < wanted;
        Ok(())
    }
}

impl Read for Input<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(into).inspect(|&length| self.consume(length))
    }
}

impl BufRead for Input<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.buffer_at_least(1)?;
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, length: usize) {
        self.consumed += length;
    }
}

/// A writer that is filled by appending to a vector.
pub struct Output<'a> {
    pub buffer: Vec<u8>,
    writer: &'a mut dyn Write,
    tally: Tally,
    size_max: u64,
}

impl<'a> Output<'a> {
    /// Going past `size_max`, which a packed file declared, is reported as damage.
    pub fn new(writer: &'a mut dyn Write, size_max: u64) -> Self {
        Self { buffer: Vec::new(), writer, tally: Tally::default(), size_max }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(CHUNK).try_for_each(|chunk| {
            self.buffer.extend_from_slice(chunk);
            self.spill()
        })
    }

    /// Writes the buffer out if it is full.
    #[inline]
    pub fn spill(&mut self) -> Result<()> {
        if self.buffer.len() >= CHUNK { self.flush().map(drop) } else { Ok(()) }
    }

    /// Writes the buffer out, and tells what has been written in all.
    pub fn flush(&mut self) -> Result<&Tally> {
        self.tally.add(&self.buffer);
        require(self.tally.size <= self.size_max)?;
        self.writer.write_all(&self.buffer).map_err(Error::Write)?;
        self.buffer.clear();
        Ok(&self.tally)
    }
}
