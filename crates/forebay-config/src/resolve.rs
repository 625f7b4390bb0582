//! Gives each option the value of its strongest source.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;

use crate::choices::HIGH_PERFORMANCE_MACHINES;
use crate::error::{Error, Result};
use crate::flags::Options;
use crate::kinds::Context;
use crate::spec::{Preset, Spec, Written};
use crate::table::{Settings, TABLE};
use crate::{mount_list, yaml};

/// Where a value came from, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Nobody chose it.
    Default,
    /// The machine type.
    Machine,
    /// The profile.
    Profile,
    /// The config file.
    File,
    /// An environment variable.
    Env,
    /// The command line.
    Flag,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One option as `forebay config` shows it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Entry {
    /// The YAML key, with dots between its levels.
    #[serde(skip)]
    pub key: &'static str,
    /// In the option's own units, as it could be written; null when there is none.
    pub value: Value,
    /// Who chose it.
    pub source: Source,
}

/// The effective options, and who chose each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolved {
    /// The values.
    pub settings: Settings,
    /// By field; one that is absent has its default.
    sources: HashMap<&'static str, Source>,
}

impl Resolved {
    /// Every option, in the manual's order.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        Spec::all().map(|spec| Entry {
            key: spec.key,
            value: (spec.show)(&self.settings),
            source: self.source_of(spec),
        })
    }

    /// Who chose the option with this flag (without its dashes) or YAML key; `None` if there is no such option.
    pub fn source(&self, name: &str) -> Option<Source> {
        Spec::by_flag(name).or_else(|| Spec::by_key(name)).map(|spec| self.source_of(spec))
    }

    fn source_of(&self, spec: &Spec) -> Source {
        self.sources.get(spec.field).copied().unwrap_or(Source::Default)
    }

    fn set(&mut self, spec: &Spec, text: &OsStr, source: Source, context: &Context) -> std::result::Result<(), String> {
        (spec.set)(&mut self.settings, text, context)?;
        self.sources.insert(spec.field, source);
        Ok(())
    }

    /// Later values replace earlier ones. All are checked, so a mistake cannot hide behind a stronger source.
    fn apply<'a>(&mut self, values: impl IntoIterator<Item = &'a Written>, context: &Context) -> Result<()> {
        values.into_iter().try_for_each(|value| {
            self.set(value.spec, &value.text, value.source, context)
                .map_err(|problem| Error::new(&value.place, problem))
        })
    }

    fn apply_preset(&mut self, preset: Preset, source: Source, context: &Context) {
        for spec in TABLE {
            if let Some(text) = spec.preset(preset).filter(|_| self.source_of(spec) < source) {
                self.set(spec, text.as_ref(), source, context).expect("presets are valid");
            }
        }
    }
}

impl Options {
    /// Combines the flags with these environment variables (`std::env::vars_os()`), the config file, the profile and
    /// the machine type. Relative paths start at the working directory, and a relative deadline starts now.
    pub fn resolve<K, V>(&self, variables: impl IntoIterator<Item = (K, V)>) -> Result<Resolved>
    where
        K: Into<OsString>,
        V: Into<OsString>,
    {
        // Scripts and manifests blank a variable to unset it.
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        self.resolve_with(&variables.filter(|(_, value)| !value.is_empty()).collect())
    }

    fn resolve_with(&self, variables: &HashMap<OsString, OsString>) -> Result<Resolved> {
        let variable = |name: &str| variables.get(OsStr::new(name));
        let context = Context { home: variable("HOME").map(Into::into), now: SystemTime::now() };
        let from_env = Spec::all().filter_map(|spec| {
            let place = spec.variable();
            variable(&place).map(|text| Written { spec, text: text.clone(), source: Source::Env, place })
        });
        let mut given = unordered(from_env.collect(), &context)?;
        given.extend(mount_list::expand(self.written(), &context)?);

        let mut resolved = Resolved::default();
        resolved.apply(given.iter().filter(|value| value.spec.is_config_file()), &context)?;
        if let Some(path) = &resolved.settings.config_file {
            let from_file = unordered(yaml::read(path)?, &context)?;
            if let Some(nested) = from_file.iter().find(|value| value.spec.is_config_file()) {
                return Err(Error::new(&nested.place, "a config file cannot name another; merge the two"));
            }
            resolved.apply(&from_file, &context)?;
        }
        resolved.apply(&given, &context)?;

        if let Some(profile) = resolved.settings.profile {
            resolved.apply_preset(Preset::Profile(profile), Source::Profile, &context);
        }
        if resolved.settings.machine_type.as_deref().is_some_and(|name| HIGH_PERFORMANCE_MACHINES.contains(&name)) {
            resolved.apply_preset(Preset::HighPerformanceMachine, Source::Machine, &context);
        }
        let deadline = Spec::named("deadline");
        if let Some(end) = variable("SLURM_JOB_END_TIME").filter(|_| resolved.source_of(deadline) == Source::Default) {
            // The user did not write this, so a value that is no time only means that there is no deadline.
            _ = resolved.set(deadline, end, Source::Env, &context);
        }
        Ok(resolved)
    }
}

/// Expands a source whose order means nothing, and where two values for one option are therefore a mistake.
fn unordered(values: Vec<Written>, context: &Context) -> Result<Vec<Written>> {
    let values = mount_list::expand(values, context)?;
    let mut first_values = HashMap::new();
    for value in &values {
        let first = *first_values.entry(value.spec.field).or_insert(value);
        if (first.spec.flag, &first.text) != (value.spec.flag, &value.text) {
            return Err(Error::new(&value.place, format!("already set by {}; keep one of the two", first.place)));
        }
    }
    Ok(values)
}
