//! A binary arithmetic coder with 32-bit probabilities, fine enough that a million sure things cost under a byte.

/// One direction of the coder.
pub trait Coder {
    /// Whether the values passed in are real.
    const ENCODING: bool;

    /// Codes a bit that is set with probability `chance` / 2^32.
    fn code(&mut self, chance: u32, bit: bool) -> bool;
}

/// The code values still possible, both ends included.
struct Interval {
    low: u64,
    high: u64,
}

impl Interval {
    const WHOLE: Self = Self { low: 0, high: u64::MAX };

    /// The last value that stands for a set bit.
    fn split(&self, chance: u32) -> u64 {
        self.low + ((u128::from(self.high - self.low) * u128::from(chance)) >> 32) as u64
    }

    fn narrow(&mut self, split: u64, bit: bool) {
        if bit { self.high = split } else { self.low = split + 1 }
    }

    /// Removes the top byte if both ends agree on it.
    fn shift(&mut self) -> Option<u8> {
        let byte = (self.low >> 56) as u8;
        (byte == (self.high >> 56) as u8).then(|| {
            *self = Self { low: self.low << 8, high: self.high << 8 | 0xff };
            byte
        })
    }
}

pub struct Encoder {
    interval: Interval,
    bytes: Vec<u8>,
}

impl Encoder {
    pub fn new() -> Self {
        Self { interval: Interval::WHOLE, bytes: Vec::new() }
    }

    /// One more byte, followed by the zeros that the decoder supplies, lies inside the interval.
    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.push((self.interval.low >> 56) as u8 + 1);
        self.bytes
    }
}

impl Coder for Encoder {
    const ENCODING: bool = true;

    fn code(&mut self, chance: u32, bit: bool) -> bool {
        self.interval.narrow(self.interval.split(chance), bit);
        while let Some(byte) = self.interval.shift() {
            self.bytes.push(byte);
        }
        bit
    }
}

pub struct Decoder<'a> {
    interval: Interval,
    value: u64,
    bytes: std::slice::Iter<'a, u8>,
    zeros_supplied: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let mut decoder = Self { interval: Interval::WHOLE, value: 0, bytes: bytes.iter(), zeros_supplied: 0 };
        (0..8).for_each(|_| decoder.pull());
        decoder
    }

    /// Whether more has been read than any encoder wrote, so that what comes out is noise.
    pub fn overran(&self) -> bool {
        self.zeros_supplied > 7
    }

    fn pull(&mut self) {
        let byte = self.bytes.next();
        self.zeros_supplied += usize::from(byte.is_none());
        self.value = self.value << 8 | u64::from(*byte.unwrap_or(&0));
    }
}

impl Coder for Decoder<'_> {
    const ENCODING: bool = false;

    fn code(&mut self, chance: u32, _: bool) -> bool {
        let split = self.interval.split(chance);
        let bit = self.value <= split;
        self.interval.narrow(split, bit);
        while self.interval.shift().is_some() {
            self.pull();
        }
        bit
    }
}
