//! Lifts the numbers out of text, leaving a skeleton with a slot where each one was.
//!
//! `rack3/n007` and `rack4/n008` have one skeleton. A slot records its number's spelling, so filling it is exact.

use std::io::Write;

const DECIMAL: u8 = 1;
const PADDED: u8 = 2;
const HEX: u8 = 3;
/// Bytes below this are marks in a skeleton, so text that holds one cannot be lifted. Valid JSON holds none.
pub const MARKS_END: u8 = 8;

const DECIMAL_DIGITS_MAX: usize = 18;
const HEX_DIGITS_MAX: usize = 16;
/// Shorter words of hex digits are more likely names such as `cab1234` than container ids or UUIDs.
const HEX_WORD_MIN: usize = 12;

/// How a slot spells its number.
#[derive(Clone, Copy)]
pub enum Slot {
    Decimal,
    Padded { width: usize },
    Hex { width: usize },
}

impl Slot {
    /// Splits the slot off the start of `skeleton`, if one is there.
    pub fn split(skeleton: &[u8]) -> Option<(Self, &[u8])> {
        match *skeleton {
            [DECIMAL, ref rest @ ..] => Some((Self::Decimal, rest)),
            [PADDED, width @ b'B'..=b'R', ref rest @ ..] => Some((Self::Padded { width: (width - b'@').into() }, rest)),
            [HEX, width @ b'A'..=b'P', ref rest @ ..] => Some((Self::Hex { width: (width - b'@').into() }, rest)),
            _ => None,
        }
    }

    fn mark(self, skeleton: &mut Vec<u8>) {
        match self {
            Self::Decimal => skeleton.push(DECIMAL),
            Self::Padded { width } => skeleton.extend([PADDED, b'@' + width as u8]),
            Self::Hex { width } => skeleton.extend([HEX, b'@' + width as u8]),
        }
    }

    /// The number at the start of `text` and its length, if [`Slot::write`] would spell it so.
    #[inline]
    pub fn read(self, text: &[u8]) -> Option<(u64, usize)> {
        if let Self::Hex { width } = self {
            let digit = |byte: u8| char::from(byte).to_digit(16).filter(|_| !byte.is_ascii_uppercase());
            let value = text.get(..width)?.iter().try_fold(0, |sum, &byte| Some(sum << 4 | u64::from(digit(byte)?)))?;
            return Some((value, width));
        }
        let digits = text.iter().take(DECIMAL_DIGITS_MAX).take_while(|byte| byte.is_ascii_digit());
        let (value, length) =
            digits.fold((0, 0), |(sum, length), byte| (sum * 10 + u64::from(byte - b'0'), length + 1));
        let padded = length > 1 && text[0] == b'0';
        let fits = if let Self::Padded { width } = self { padded && length == width } else { !padded && length > 0 };
        fits.then_some((value, length))
    }

    #[inline(always)]
    pub fn write(self, value: u64, out: &mut Vec<u8>) {
        match self {
            Self::Decimal if value < 100_000_000 => write_eight_digits(value, out),
            _ => self.write_any(value, out),
        }
    }

    fn write_any(self, value: u64, out: &mut Vec<u8>) {
        let written = match self {
            Self::Decimal => write!(out, "{value}"),
            Self::Padded { width } => write!(out, "{value:0width$}"),
            Self::Hex { width } => write!(out, "{value:0width$x}"),
        };
        written.expect("a vector takes any write");
    }
}

/// Writes a number below 10^8 with no loop and no call: a graph has millions, and this is a third of unpacking.
#[inline]
fn write_eight_digits(value: u64, out: &mut Vec<u8>) {
    /// The four digits of each number below 10,000, the first in the lowest byte.
    static DIGITS: [u32; 10_000] = {
        let (mut table, mut n) = ([0; 10_000], 0);
        while n < 10_000 {
            table[n as usize] = (n / 1000) | (n / 100 % 10) << 8 | (n / 10 % 10) << 16 | (n % 10) << 24;
            n += 1;
        }
        table
    };
    let digits = u64::from(DIGITS[value as usize / 10_000]) | u64::from(DIGITS[value as usize % 10_000]) << 32;
    let zeros = (digits.trailing_zeros() as usize / 8).min(7);
    out.extend_from_slice(&((digits | u64::from_le_bytes([b'0'; 8])) >> (8 * zeros)).to_le_bytes());
    out.truncate(out.len() - zeros);
}

/// Appends the skeleton of `text` and the numbers taken from it.
pub fn lift(mut text: &[u8], skeleton: &mut Vec<u8>, values: &mut Vec<u64>) {
    let (mut hex_left, mut in_word) = (0, false);
    while let Some(&byte) = text.first() {
        if !in_word && hex_left == 0 && byte.is_ascii_hexdigit() {
            hex_left = hex_word(text);
        }
        let slot = if hex_left > 0 && byte != b'-' {
            let digits = text.iter().take(hex_left.min(HEX_DIGITS_MAX)).take_while(|&&byte| byte != b'-');
            Slot::Hex { width: digits.count() }
        } else if byte == b'0' && text.get(1).is_some_and(u8::is_ascii_digit) {
            Slot::Padded { width: text.iter().take(DECIMAL_DIGITS_MAX).take_while(|b| b.is_ascii_digit()).count() }
        } else {
            Slot::Decimal
        };
        let length = if let Some((value, length)) = slot.read(text) {
            slot.mark(skeleton);
            values.push(value);
            length
        } else {
            skeleton.push(byte);
            1
        };
        in_word = byte.is_ascii_alphanumeric() || (in_word && byte == b'-');
        hex_left = hex_left.saturating_sub(length);
        text = &text[length..];
    }
}

/// The length of the word that starts `text`, if it is a long one in hex; else 0.
fn hex_word(text: &[u8]) -> usize {
    let length = text.iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-')).count();
    let whole = !text.get(length).is_some_and(u8::is_ascii_alphanumeric);
    if whole && length >= HEX_WORD_MIN && text[..length].iter().any(u8::is_ascii_lowercase) { length } else { 0 }
}

/// A stretch of a skeleton.
pub enum Token<'a> {
    Text(&'a [u8]),
    Slot(Slot),
    /// A mark that is no slot, for the owner of the skeleton to interpret.
    Mark(u8),
}

pub fn tokens(mut skeleton: &[u8]) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        let (token, rest) = match Slot::split(skeleton) {
            Some((slot, rest)) => (Token::Slot(slot), rest),
            None if *skeleton.first()? < MARKS_END => (Token::Mark(skeleton[0]), &skeleton[1..]),
            None => {
                let (text, rest) = skeleton.split_at(skeleton.iter().take_while(|&&byte| byte >= MARKS_END).count());
                (Token::Text(text), rest)
            }
        };
        skeleton = rest;
        Some(token)
    })
}

pub fn count(skeleton: &[u8]) -> usize {
    tokens(skeleton).filter(|token| matches!(token, Token::Slot(_))).count()
}

/// Undoes [`lift`]. There must be a value for each slot.
#[inline]
pub fn fill(skeleton: &[u8], values: &[u64], out: &mut Vec<u8>) {
    if let ([DECIMAL], &[value]) = (skeleton, values) {
        return Slot::Decimal.write(value, out);
    }
    let mut values = values.iter();
    for token in tokens(skeleton) {
        match token {
            Token::Text(text) => out.extend_from_slice(text),
            Token::Slot(slot) => slot.write(*values.next().expect("a value for each slot"), out),
            Token::Mark(_) => {}
        }
    }
}
