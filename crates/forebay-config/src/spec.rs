//! The shape of a row of the option table, and the macro that builds the table.

use std::ffi::{OsStr, OsString};

use serde_json::Value;

use crate::choices::Profile;
use crate::extras::{OLDER, REFUSED, UNNEEDED};
use crate::kinds::{Context, Kind, List, Mode, Switch};
use crate::resolve::Source;
use crate::table::{SECOND_NAMES, Settings, TABLE};

/// One name of one field of [`Settings`].
pub(crate) struct Spec {
    /// Two rows with the same field are two names for one option.
    pub field: &'static str,
    pub section: &'static str,
    pub flag: &'static str,
    /// The YAML key, with dots between its levels.
    pub key: &'static str,
    pub doc: &'static str,
    pub placeholder: &'static str,
    pub words: &'static [&'static str],
    pub default: &'static str,
    pub presets: &'static [(Preset, &'static str)],
    pub set: fn(&mut Settings, &OsStr, &Context) -> Result<(), String>,
    pub show: fn(&Settings) -> Value,
}

impl PartialEq for Spec {
    fn eq(&self, other: &Self) -> bool {
        self.flag == other.flag
    }
}

impl std::fmt::Debug for Spec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.flag)
    }
}

/// Something that gives values to the options that the user left alone.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Preset {
    Profile(Profile),
    HighPerformanceMachine,
    /// The defaults under gcsfuse's name.
    Gcsfuse,
}

impl Spec {
    pub fn all() -> impl Iterator<Item = &'static Spec> {
        let with_second_names =
            |spec: &'static Spec| [spec].into_iter().chain(SECOND_NAMES.iter().filter(|name| name.field == spec.field));
        TABLE.iter().flat_map(with_second_names)
    }

    /// Those, and the rest of gcsfuse's.
    pub fn known() -> impl Iterator<Item = &'static Spec> {
        Self::all().chain(OLDER).chain(REFUSED).chain(UNNEEDED)
    }

    pub fn by_flag(flag: &str) -> Option<&'static Spec> {
        Self::known().find(|spec| spec.flag == flag)
    }

    pub fn by_key(key: &str) -> Option<&'static Spec> {
        Self::known().find(|spec| spec.key == key && !key.is_empty())
    }

    /// For names in our own source.
    pub fn named(flag: &str) -> &'static Spec {
        Self::by_flag(flag).expect("the table has this flag")
    }

    pub fn variable(&self) -> String {
        format!("FOREBAY_{}", self.flag.replace('-', "_").to_ascii_uppercase())
    }

    pub fn dashed(&self) -> String {
        format!("{}{}", if self.flag.len() == 1 { "-" } else { "--" }, self.flag)
    }

    pub fn help(&self) -> String {
        match self.words {
            [] => self.doc.trim().into(),
            words => format!("{} One of: {}.", self.doc.trim(), words.join(", ")),
        }
    }

    pub fn preset(&self, wanted: Preset) -> Option<&'static str> {
        self.presets.iter().find(|(preset, _)| *preset == wanted).map(|(_, value)| *value)
    }

    pub fn is_switch(&self) -> bool {
        self.placeholder == Switch::PLACEHOLDER
    }

    pub fn is_mode(&self) -> bool {
        self.placeholder == Mode::PLACEHOLDER
    }

    /// Whether it has no field in [`Settings`].
    pub fn is_extra(&self) -> bool {
        self.section.is_empty()
    }

    pub fn is_list(&self) -> bool {
        self.placeholder == List::PLACEHOLDER
    }

    pub fn is_mount_list(&self) -> bool {
        self.flag == "o"
    }

    pub fn is_config_file(&self) -> bool {
        self.flag == "config-file"
    }
}

/// A value that the user wrote, not yet checked.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Written {
    pub spec: &'static Spec,
    pub text: OsString,
    pub source: Source,
    /// Where it stands, for an error.
    pub place: String,
}

/// Builds `Settings` and `TABLE`. A row is a doc comment, which is also the help, and then
/// `field: Type as Kind, "flag", "yaml.key", "default" [, PRESET = "value"]...;`
macro_rules! option_table {
    ($($section:literal {$(
        $(#[doc = $doc:literal])+ $(#[serde($($serde:tt)+)])?
        $field:ident: $type:ty as $kind:ty, $flag:literal, $key:literal, $default:literal $(, $preset:ident = $value:literal)*;
    )+})+) => {
        /// The effective value of every option. Sizes are in bytes and local paths are absolute. Where an option is
        /// written as -1 or 0 for "no limit" or "choose", its field is `None`; an endless TTL is `Duration::MAX`.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        pub struct Settings {
            $($($(#[doc = $doc])+ $(#[serde($($serde)+)])? pub $field: $type,)+)+
        }

        impl Default for Settings {
            fn default() -> Self {
                let context = Context { home: None, now: std::time::UNIX_EPOCH };
                Self { $($($field: <$kind>::parse($default, &context).expect("defaults are valid"),)+)+ }
            }
        }

        pub(crate) static TABLE: &[Spec] = &[$($(
            row!($section, concat!($($doc),+), $field as $kind, $flag, $key, $default $(, $preset = $value)*),
        )+)+];
    };
}

macro_rules! row {
    ($section:expr, $doc:expr, $field:ident as $kind:ty, $flag:expr, $key:expr, $default:expr $(, $preset:ident = $value:expr)*) => {
        Spec {
            field: stringify!($field),
            section: $section,
            flag: $flag,
            key: $key,
            doc: $doc,
            placeholder: <$kind>::PLACEHOLDER,
            words: <$kind>::WORDS,
            default: $default,
            presets: &[$(($preset, $value)),*],
            set: |settings, text, context| <$kind>::parse_os(text, context).map(|value| settings.$field = value),
            show: |settings| <$kind>::show(&settings.$field),
        }
    };
}

pub(crate) use {option_table, row};
