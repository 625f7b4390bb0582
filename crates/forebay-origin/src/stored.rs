//! The form in which attributes are kept: compact, and able to hold times before 1970.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// For `#[serde(with)]` on a [`SystemTime`].
pub mod time {
    use super::*;

    /// Writes whether the time is before 1970, and by how much it differs.
    pub fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        let stored =
            time.duration_since(UNIX_EPOCH).map_or_else(|early| (true, early.duration()), |late| (false, late));
        stored.serialize(serializer)
    }

    /// Reads what [`serialize`] wrote.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        let (early, span) = <(bool, Duration)>::deserialize(deserializer)?;
        let time = if early { UNIX_EPOCH.checked_sub(span) } else { UNIX_EPOCH.checked_add(span) };
        time.ok_or_else(|| serde::de::Error::custom("the time is out of range"))
    }
}

/// The same for an optional time.
pub(crate) mod optional_time {
    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Time(#[serde(with = "time")] SystemTime);

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, serializer: S) -> Result<S::Ok, S::Error> {
        time.map(Time).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SystemTime>, D::Error> {
        Ok(Option::<Time>::deserialize(deserializer)?.map(|time| time.0))
    }
}
