//! ADIOS2's versions, and the engine that each name in a config stands for.

use std::fmt;
use std::str::FromStr;

/// A release series of ADIOS2, from 2.8 to 2.12.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub(crate) minor: u8,
}

impl Version {
    /// The oldest that the tables cover.
    pub const OLDEST: Self = Self { minor: 8 };
    /// The newest that the tables cover.
    pub const NEWEST: Self = Self { minor: 12 };
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "2.{}", self.minor)
    }
}

/// Takes `2.10`, `2.10.2` or `v2.10.2`.
impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let minor =
            text.trim_start_matches('v').strip_prefix("2.").and_then(|rest| rest.split('.').next()?.parse().ok());
        let known = minor.map(|minor| Self { minor }).filter(|version| (Self::OLDEST..=Self::NEWEST).contains(version));
        known.ok_or_else(|| format!("Forebay knows ADIOS2 {} to {}; give the nearest", Self::OLDEST, Self::NEWEST))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Engine {
    Bp3,
    Bp4,
    Bp5,
    Sst,
    Hdf5,
    Ssc,
    DataMan,
    Inline,
    Mhs,
    DataSpaces,
    /// It takes any key and writes nothing.
    Null,
    /// One whose keys we do not know.
    Other,
}

use Engine::*;

/// Each name, what a writer gets for it, and the first 2.x to know it.
const NAMES: &[(&str, Engine, u8)] = &[
    ("BP5", Bp5, 8),
    ("BP4", Bp4, 8),
    ("BP3", Bp3, 8),
    ("SST", Sst, 8),
    ("HDF5", Hdf5, 8),
    ("SSC", Ssc, 8),
    ("DataMan", DataMan, 8),
    ("Inline", Inline, 8),
    ("MHS", Mhs, 8),
    ("DataSpaces", DataSpaces, 8),
    ("File", Bp5, 8),
    ("BPFile", Bp5, 8),
    ("BP", Bp5, 8),
    ("", Bp5, 8),
    ("FileStream", Bp4, 8),
    ("InSituViz", Sst, 8),
    ("InSituVisualization", Sst, 8),
    ("InSituAnalysis", Sst, 8),
    ("CodeCoupling", Sst, 8),
    ("Effis", Sst, 8),
    ("Null", Null, 8),
    ("NullCore", Null, 8),
    ("Skeleton", Other, 8),
    ("Plugin", Other, 8),
    ("DAOS", Other, 10),
    ("Campaign", Other, 10),
    ("TimeSeries", Other, 11),
];

impl Engine {
    /// The engine that a writer gets for this name.
    pub fn named(name: &str, version: Version) -> Option<Self> {
        let found =
            NAMES.iter().find(|(known, _, since)| known.eq_ignore_ascii_case(name) && version.minor >= *since)?;
        Some(match *found {
            (name, Bp5, _) if name != "BP5" && version.minor == 8 => Bp4,
            (_, engine, _) => engine,
        })
    }

    pub fn names(version: Version) -> impl Iterator<Item = &'static str> {
        NAMES.iter().filter(move |(name, _, since)| !name.is_empty() && version.minor >= *since).map(|(name, ..)| *name)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(_, engine, _)| *engine == self).map_or("", |(name, ..)| name)
    }

    pub fn needs_exact_case(self) -> bool {
        matches!(self, Sst | Hdf5 | Ssc | DataMan)
    }
}
