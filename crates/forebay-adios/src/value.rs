//! A value as ADIOS2 reads it, beside the value that a person would read.
//!
//! ADIOS2 calls `std::stoul` and its kin, which stop at the first character that does not fit and drop the rest.

use crate::finding::nearest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Text,
    Bool(Bools),
    /// One of these, in any case.
    Word(&'static [&'static str]),
    /// A C `int`.
    Signed(Unit),
    /// With its greatest value.
    Unsigned(Unit, u64),
    Float(Unit),
    /// Bytes, and the only type for which ADIOS2 knows units.
    Size,
}

/// What a number measures, and so which units a person might put after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Count,
    Bytes,
    Seconds,
}

/// The words that an engine takes for true, with their opposites. The first two throw on any other; the rest are silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bools {
    OnTrueYes,
    OnTrue,
    TrueYes,
    LowerCaseTrueYes,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Cure {
    Write(String),
    /// The default is what was meant.
    Remove,
    /// What a right value looks like; only the user knows which.
    Choose(String),
}

/// A value that does not do what it says.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Misreading {
    /// What ADIOS2 takes it for; `None` if it throws.
    pub read_as: Option<String>,
    pub cure: Cure,
}

/// What a person means by a word for true or false.
pub(crate) fn truth(text: &str) -> Option<bool> {
    match text.trim().trim_matches('.').to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "y" | "t" | "1" => Some(true),
        "false" | "off" | "no" | "n" | "f" | "0" => Some(false),
        _ => None,
    }
}

fn skip_c_spaces(text: &str) -> &str {
    text.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r'])
}

/// `strtol`, before any check of the range.
fn leading_integer(text: &str) -> Option<i128> {
    let text = skip_c_spaces(text);
    let digits = text.trim_prefix(['+', '-']);
    text[..text.len() - digits.trim_start_matches(|c: char| c.is_ascii_digit()).len()].parse().ok()
}

/// `strtoul`, which wraps a negative number.
fn leading_unsigned(text: &str) -> Option<u64> {
    leading_integer(text).filter(|number| number.unsigned_abs() <= u64::MAX.into()).map(|number| number as u64)
}

/// `strtod` for decimal numbers, and the rest of the text.
fn leading_float(text: &str) -> Option<(f64, &str)> {
    // No number that anyone means is longer, and the search below is quadratic.
    const CHARS_MAX: usize = 64;
    let text = skip_c_spaces(text);
    (1..=text.len().min(CHARS_MAX)).rev().find_map(|end| Some((text.get(..end)?.parse().ok()?, &text[end..])))
}

/// The whole number that ADIOS2 reads; `None` if it throws or the type is no whole number.
pub(crate) fn whole(kind: Type, text: &str) -> Option<i128> {
    match kind {
        Type::Signed(_) => leading_integer(text).filter(|number| i32::try_from(*number).is_ok()),
        Type::Unsigned(_, max) => leading_unsigned(text).map(|number| number.min(max).into()),
        Type::Size => {
            let text = text.to_ascii_lowercase();
            let unit =
                [("gb", 1 << 30), ("mb", 1 << 20), ("kb", 1 << 10)].into_iter().find(|(unit, _)| text.ends_with(unit));
            Some(leading_unsigned(&text)?.wrapping_mul(unit.map_or(1, |(_, bytes)| bytes)).into())
        }
        _ => None,
    }
}

/// The number that a person would read, if there is just one. Units of bytes are powers of 1024, as in ADIOS2.
fn meant(text: &str, unit: Unit) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok().map(|number| number as f64);
    }
    let (number, suffix) = leading_float(&text)?;
    let scale = match (unit, suffix.trim_start()) {
        (_, "") | (Unit::Bytes, "b" | "byte" | "bytes") | (Unit::Seconds, "s" | "sec" | "secs" | "seconds") => 1.0,
        (Unit::Seconds, "ms") => 0.001,
        (Unit::Seconds, "m" | "min" | "minutes") => 60.0,
        (Unit::Seconds, "h" | "hour" | "hours") => 3600.0,
        (Unit::Bytes, suffix) => {
            let (prefix, rest) = suffix.split_at_checked(1)?;
            let power = "kmgt".find(prefix).filter(|_| ["", "b", "i", "ib"].contains(&rest))?;
            1024_f64.powi(power as i32 + 1)
        }
        _ => return None,
    };
    Some(number * scale)
}

/// A size in the largest of ADIOS2's units that holds it exactly.
fn size_text(bytes: u64) -> String {
    let unit =
        [("GB", 30), ("MB", 20), ("KB", 10)].into_iter().find(|(_, bits)| bytes > 0 && bytes.trailing_zeros() >= *bits);
    unit.map_or(bytes.to_string(), |(unit, bits)| format!("{}{unit}", bytes >> bits))
}

fn judge_whole(kind: Type, unit: Unit, text: &str) -> Option<Misreading> {
    let (read, meant) = (whole(kind, text), meant(text, unit));
    if read.is_some() && read.map(|read| read as f64) == meant {
        return None;
    }
    let range = match kind {
        Type::Signed(_) => i32::MIN as f64..=i32::MAX as f64,
        Type::Unsigned(_, max) => 0.0..=max as f64,
        _ => 0.0..=i64::MAX as f64,
    };
    let cure = match meant.map(|meant| if unit == Unit::Bytes { meant.round() } else { meant }) {
        Some(meant) if meant.fract() == 0.0 && range.contains(&meant) => {
            Cure::Write(if kind == Type::Size { size_text(meant as u64) } else { format!("{meant:.0}") })
        }
        Some(-1.0) => Cure::Remove,
        _ if kind == Type::Size => Cure::Choose("a whole number of KB, MB or GB".into()),
        _ => Cure::Choose("a whole number in digits alone".into()),
    };
    let label = |read| match (unit, read) {
        (Unit::Bytes, 1) => " byte",
        (Unit::Bytes, _) => " bytes",
        _ => "",
    };
    Some(Misreading { read_as: read.map(|read| format!("{read}{}", label(read))), cure })
}

fn judge_bool(bools: Bools, text: &str) -> Option<Misreading> {
    let (meant, lower) = (truth(text), text.to_ascii_lowercase());
    let (words, otherwise): (&[&str], _) = match bools {
        Bools::OnTrueYes => (&["on", "off", "true", "false", "yes", "no"], None),
        Bools::OnTrue => (&["on", "off", "true", "false"], None),
        Bools::TrueYes => (&["true", "false", "yes", "no"], Some("its default")),
        Bools::LowerCaseTrueYes if meant == Some(false) || ["true", "yes"].contains(&text) => return None,
        Bools::LowerCaseTrueYes => (&[], Some("false")),
    };
    let cure = meant.map_or(Cure::Choose("true or false".into()), |meant| Cure::Write(meant.to_string()));
    (!words.contains(&lower.as_str())).then(|| Misreading { read_as: otherwise.map(Into::into), cure })
}

/// `None` if ADIOS2 reads the value as a person would.
pub(crate) fn judge(kind: Type, text: &str) -> Option<Misreading> {
    match kind {
        Type::Text => None,
        Type::Bool(bools) => judge_bool(bools, text),
        Type::Signed(unit) | Type::Unsigned(unit, _) => judge_whole(kind, unit, text),
        Type::Size => judge_whole(kind, Unit::Bytes, text),
        Type::Word(words) if words.iter().any(|word| word.eq_ignore_ascii_case(text)) => None,
        Type::Word(words) => {
            let truth = truth(text).filter(|_| words.contains(&"true")).map(|truth| truth.to_string());
            let meant = truth.or_else(|| nearest(text, words.iter().copied()).map(Into::into));
            let cure = meant.map_or_else(|| Cure::Choose(format!("one of {}", words.join(", "))), Cure::Write);
            Some(Misreading { read_as: None, cure })
        }
        Type::Float(unit) => {
            let fits = |number: &f64| number.is_infinite() || (*number as f32).is_finite();
            let (read, meant) =
                (leading_float(text).map(|(read, _)| read).filter(fits), meant(text, unit).filter(fits));
            let cure =
                meant.map_or(Cure::Choose("a number such as 1.5".into()), |meant| Cure::Write(meant.to_string()));
            (read.is_none() || read != meant).then(|| Misreading { read_as: read.map(|read| read.to_string()), cure })
        }
    }
}
