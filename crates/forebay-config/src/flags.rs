//! The table as command-line flags.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::resolve::Source;
use crate::spec::{Spec, Written};

/// The options on a command line, in the order written. [`Options::resolve`] checks them and adds the other sources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub(crate) flags: Vec<(&'static str, OsString)>,
    pub(crate) is_gcsfuse: bool,
}

impl Options {
    /// The same options, with gcsfuse's defaults in place of Forebay's.
    pub fn as_gcsfuse(self) -> Self {
        Self { is_gcsfuse: true, ..self }
    }

    pub(crate) fn written(&self) -> impl Iterator<Item = Written> {
        self.flags.iter().map(|(flag, text)| {
            let spec = Spec::named(flag);
            Written { spec, text: text.clone(), source: Source::Flag, place: spec.dashed() }
        })
    }
}

fn argument(spec: &Spec) -> Arg {
    let help = match spec.default {
        "" | "false" => spec.help(),
        default => format!("{} [default: {default}]", spec.help()),
    };
    let argument = Arg::new(spec.flag)
        .help(help)
        .help_heading(spec.section)
        .hide(spec.is_extra())
        .value_name(spec.placeholder)
        .value_parser(clap::value_parser!(OsString))
        .action(ArgAction::Append);
    if spec.is_mount_list() {
        argument.short('o').alias(spec.flag)
    } else if spec.is_switch() {
        argument.long(spec.flag).num_args(0..=1).require_equals(true).default_missing_value("true")
    } else {
        argument.long(spec.flag).allow_negative_numbers(true)
    }
}

impl Args for Options {
    fn augment_args(command: Command) -> Command {
        command.args(Spec::known().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut options = Self::default();
        options.update_from_arg_matches(matches)?;
        Ok(options)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let mut found = Vec::new();
        for spec in Spec::known() {
            let positions = matches.indices_of(spec.flag).into_iter().flatten();
            let texts = matches.get_many::<OsString>(spec.flag).into_iter().flatten();
            found.extend(positions.zip(texts).map(|(position, text)| (position, spec.flag, text)));
        }
        found.sort();
        self.flags.extend(found.into_iter().map(|(_, flag, text)| (flag, text.clone())));
        Ok(())
    }
}
