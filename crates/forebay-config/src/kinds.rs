//! The kinds of value that options take: how each is read from text and shown again.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::num::IntErrorKind;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::error::quoted;
use crate::units::{BUFFER_BYTES_MIN, MIB, parse_duration, parse_instant, parse_size, show_duration, show_instant};

/// What relative values are relative to.
pub(crate) struct Context {
    pub home: Option<PathBuf>,
    pub now: SystemTime,
}

pub(crate) trait Kind {
    type Value;
    /// Stands for the value in the help.
    const PLACEHOLDER: &str;
    /// All the values, where there are few.
    const WORDS: &[&str] = &[];

    fn parse(text: &str, context: &Context) -> Result<Self::Value, String>;

    /// Only paths may hold any bytes.
    fn parse_os(text: &OsStr, context: &Context) -> Result<Self::Value, String> {
        Self::parse(utf8(text)?, context)
    }

    /// The value in a form that `parse` reads back.
    fn show(value: &Self::Value) -> Value;
}

pub(crate) fn utf8(text: &OsStr) -> Result<&str, String> {
    text.to_str().ok_or_else(|| format!("{} is not UTF-8", quoted(&text.to_string_lossy())))
}

/// Defines a kind by its placeholder, its reader and its writer.
macro_rules! kind {
    ($(#[$doc:meta])* $name:ident: $value:ty, $placeholder:literal, |$text:ident| $parse:expr, |$shown:ident| $show:expr) => {
        $(#[$doc])*
        pub(crate) struct $name;

        impl Kind for $name {
            type Value = $value;
            const PLACEHOLDER: &str = $placeholder;

            fn parse($text: &str, _: &Context) -> Result<$value, String> {
                $parse
            }

            fn show($shown: &$value) -> Value {
                $show.into()
            }
        }
    };
}

/// `K`, or nothing when the text is empty.
pub(crate) struct Maybe<K>(PhantomData<K>);

impl<K: Kind> Kind for Maybe<K> {
    type Value = Option<K::Value>;
    const PLACEHOLDER: &str = K::PLACEHOLDER;
    const WORDS: &[&str] = K::WORDS;

    fn parse(text: &str, context: &Context) -> Result<Self::Value, String> {
        Self::parse_os(text.as_ref(), context)
    }

    fn parse_os(text: &OsStr, context: &Context) -> Result<Self::Value, String> {
        (!text.is_empty()).then(|| K::parse_os(text, context)).transpose()
    }

    fn show(value: &Self::Value) -> Value {
        value.as_ref().map_or(Value::Null, K::show)
    }
}

/// A path on this machine, made absolute.
pub(crate) struct LocalPath;

impl Kind for LocalPath {
    type Value = PathBuf;
    const PLACEHOLDER: &str = "PATH";

    fn parse(text: &str, context: &Context) -> Result<PathBuf, String> {
        Self::parse_os(text.as_ref(), context)
    }

    fn parse_os(text: &OsStr, context: &Context) -> Result<PathBuf, String> {
        let path = match Path::new(text).strip_prefix("~") {
            Ok(rest) => context.home.as_ref().ok_or("'~' needs HOME to be set; write the path in full")?.join(rest),
            Err(_) => text.into(),
        };
        std::path::absolute(path).map_err(|error| format!("no working directory ({error}); write the path in full"))
    }

    fn show(path: &PathBuf) -> Value {
        path.to_string_lossy().into()
    }
}

/// Host names, or the absolute path of a file of them.
pub(crate) struct Hosts;

impl Kind for Hosts {
    type Value = String;
    const PLACEHOLDER: &str = "HOSTS";

    fn parse(text: &str, context: &Context) -> Result<String, String> {
        if text.contains('/') || (text != "none" && Path::new(text).is_file()) {
            return utf8(LocalPath::parse(text, context)?.as_os_str()).map(Into::into);
        }
        Text::parse(text, context)
    }

    fn show(hosts: &String) -> Value {
        hosts.as_str().into()
    }
}

/// A path within the origin, which `..` cannot leave. Its root is nothing.
pub(crate) struct Prefix;

impl Kind for Prefix {
    type Value = Option<PathBuf>;
    const PLACEHOLDER: &str = "DIR";

    fn parse(text: &str, context: &Context) -> Result<Self::Value, String> {
        Self::parse_os(text.as_ref(), context)
    }

    fn parse_os(text: &OsStr, _: &Context) -> Result<Self::Value, String> {
        let mut clean = PathBuf::new();
        for component in Path::new(text).components() {
            match component {
                Component::Normal(name) => clean.push(name),
                Component::ParentDir => _ = clean.pop(),
                _ => {}
            }
        }
        Ok((!clean.is_empty()).then_some(clean))
    }

    fn show(path: &Self::Value) -> Value {
        Maybe::<LocalPath>::show(path)
    }
}

/// Carries a path's bytes through serde, whose own form for paths refuses those that are not UTF-8.
pub(crate) mod path_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_deref().map(Path::as_os_str).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
        Ok(Option::<OsString>::deserialize(deserializer)?.map(PathBuf::from))
    }
}

pub(crate) struct Instant;

impl Kind for Instant {
    type Value = SystemTime;
    const PLACEHOLDER: &str = "TIME";

    fn parse(text: &str, context: &Context) -> Result<SystemTime, String> {
        parse_instant(text, context.now)
    }

    fn show(instant: &SystemTime) -> Value {
        show_instant(*instant).into()
    }
}

/// A whole number up to `max`, or nothing for -1.
fn whole_or_minus_one(text: &str, max: u64) -> Result<Option<u64>, String> {
    let too_large = || format!("{} is too large; the most is {max}", quoted(text));
    match text.parse::<u64>() {
        Ok(number) if number <= max => Ok(Some(number)),
        Ok(_) => Err(too_large()),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Err(too_large()),
        Err(_) if text == "-1" => Ok(None),
        Err(_) => Err(format!("{} is not a whole number of -1 or more", quoted(text))),
    }
}

fn or_minus_one(number: Option<impl Into<Value>>) -> Value {
    number.map_or((-1).into(), Into::into)
}

fn finite(text: &str) -> Result<f64, String> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
    number.ok_or_else(|| format!("{} is not a number; write it like 2 or 1.5", quoted(text)))
}

fn size_at_least(text: &str, mebibytes: u64) -> Result<u64, String> {
    match parse_size(text)? {
        bytes if bytes >= mebibytes * MIB => Ok(bytes),
        bytes => Err(format!("{} is only {bytes} bytes; write {mebibytes}MiB or more, with the unit", quoted(text))),
    }
}

/// The most seconds that fit 63 bits as nanoseconds, which is gcsfuse's limit too.
const TTL_SECONDS_MAX: u64 = 9_223_372_036;

kind!(Switch: bool, "BOOL", |text| match text.to_ascii_lowercase().as_str() {
    "true" | "t" | "1" => Ok(true),
    "false" | "f" | "0" => Ok(false),
    _ => Err(format!("{} is not a boolean; write true or false", quoted(text))),
}, |value| *value);

kind!(Text: String, "TEXT", |text| match text.contains(char::is_control) {
    true => Err(format!("{} holds a control character; remove it", quoted(text))),
    false => Ok(text.into()),
}, |value| value.as_str());

// The text is not echoed: a URL may hold a secret.
kind!(Url: String, "URL", |text| match text.contains(|c: char| c.is_whitespace() || c.is_control()) {
    true => Err("a URL cannot hold spaces or control characters; write a space as %20".into()),
    false => Ok(text.into()),
}, |value| value.as_str());

kind!(Pattern: String, "REGEX", |text| match regex::Regex::new(text) {
    Ok(_) => Ok(text.into()),
    Err(error) => {
        // The last line has the cause; those before it draw the pattern.
        let report = error.to_string();
        let cause = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Err(format!("{} is not a regular expression: {cause}", quoted(text)))
    }
}, |value| value.as_str());

kind!(CacheSize: Option<u64>, "SIZE", |text| match text.to_ascii_lowercase().as_str() {
    "" | "auto" | "-1" => Ok(None),
    _ if parse_size(text)? == 0 => Ok(Some(0)),
    _ => size_at_least(text, 1).map(Some),
}, |bytes| *bytes);

kind!(BufferSize: u64, "SIZE", |text| size_at_least(text, BUFFER_BYTES_MIN / MIB), |bytes| *bytes);

kind!(
    /// Written in MiB and kept in bytes.
    Mebibytes: Option<u64>, "MIB",
    |text| Ok(whole_or_minus_one(text, i64::MAX as u64 / MIB)?.map(|count| count * MIB)),
    |bytes| or_minus_one(bytes.map(|bytes| bytes / MIB))
);

kind!(Ttl: Duration, "SECONDS",
    |text| Ok(whole_or_minus_one(text, TTL_SECONDS_MAX)?.map_or(Duration::MAX, Duration::from_secs)),
    |ttl| or_minus_one((*ttl != Duration::MAX).then_some(ttl.as_secs())));

kind!(Limit: Option<u64>, "N", |text| whole_or_minus_one(text, i64::MAX as u64), |limit| or_minus_one(*limit));

kind!(LimitUnlessZero: Option<u32>, "N", |text| match text.parse::<u32>() {
    Ok(limit) => Ok((limit > 0).then_some(limit)),
    Err(_) => Err(format!("{} is not a whole number from 0 to {}", quoted(text), u32::MAX)),
}, |limit| limit.unwrap_or(0));

kind!(IfPositive: Option<u32>, "N", |text| {
    whole_within(text, -1, i64::from(u32::MAX)).map(|number| (number > 0).then_some(number as u32))
}, |number| number.unwrap_or(0));

fn whole_within<N: std::str::FromStr + PartialOrd + std::fmt::Display>(
    text: &str,
    least: N,
    most: N,
) -> Result<N, String> {
    let number = text.parse::<N>().ok().filter(|number| *number >= least);
    number.ok_or_else(|| format!("{} is not a whole number from {least} to {most}", quoted(text)))
}

kind!(Count: u64, "N", |text| whole_within(text, 0, u64::MAX), |count| *count);

kind!(Positive: u32, "N", |text| whole_within(text, 1, u32::MAX), |count| *count);

kind!(Port: u16, "PORT", |text| whole_within(text, 0, u16::MAX), |port| *port);

kind!(Address: IpAddr, "ADDRESS",
    |text| text.parse().map_err(|_| format!("{} is not an IP address; write it like 0.0.0.0 or ::1", quoted(text))),
    |address| address.to_string());

kind!(List: String, "LIST", |text| Ok(text.into()), |list| list.as_str());

kind!(Wait: Duration, "DURATION", |text| match parse_duration(text)? {
    Duration::ZERO => Err("no request can be answered in no time; write it like 1500ms or 20s".into()),
    wait => Ok(wait),
}, |wait| show_duration(*wait));

// The kernel keeps the last 32-bit ID for "none".
kind!(Id: Option<u32>, "ID",
    |text| Ok(whole_or_minus_one(text, u64::from(u32::MAX - 1))?.map(|id| id as u32)),
    |id| or_minus_one(*id));

kind!(Mode: u32, "OCTAL", |text| {
    let mode = u32::from_str_radix(text.trim_prefix("0o"), 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or_else(|| format!("{} is not a mode; write octal from 0000 to 0777", quoted(text)))
}, |mode| format!("{mode:04o}"));

kind!(Period: Duration, "DURATION", |text| parse_duration(text), |duration| show_duration(*duration));

kind!(Timeout: Option<Duration>, "DURATION",
    |text| Ok(Some(parse_duration(text)?).filter(|duration| !duration.is_zero())),
    |duration| show_duration(duration.unwrap_or_default()));

kind!(Multiplier: f64, "FACTOR", |text| match finite(text)? {
    factor if factor >= 1.0 => Ok(factor),
    _ => Err(format!("{} would shorten each wait; write 1 or more", quoted(text))),
}, |factor| *factor);

kind!(Rate: Option<f64>, "RATE", |text| Ok(Some(finite(text)?).filter(|rate| *rate > 0.0)), |rate| or_minus_one(*rate));

kind!(
    /// What `mount_list` leaves for the kernel, already checked.
    KernelOptions: Vec<String>, "LIST",
    |text| Ok(text.split_terminator(',').map(String::from).collect()),
    |options| options.clone()
);
