//! Checks one io: its engine's name, then each key and value by itself.

use std::collections::{BTreeMap, HashSet};

use crate::config::{Io, Setting};
use crate::engine::{Engine, Version};
use crate::finding::{Finding, Kind, nearest};
use crate::interactions;
use crate::parameters::{self, BP_BUFFER, Parameter};
use crate::value::{self, Cure, Misreading};

/// The settings that an io's engine looks up.
pub(crate) struct Effective<'a> {
    pub io: &'a Io,
    pub engine: Engine,
    pub version: Version,
    /// By the parameter's own name.
    settings: BTreeMap<&'static str, (&'static Parameter, &'a Setting)>,
}

/// ADIOS2 keeps keys in a sorted map and walks it, so the last in byte order wins. Among equal keys a later io block
/// wins, and within a block the first.
pub(crate) fn strength(setting: &Setting) -> (&str, usize) {
    (&setting.key, setting.block)
}

impl<'a> Effective<'a> {
    /// `None` if this version has no engine of the io's name.
    pub fn of(io: &'a Io, version: Version) -> Option<Self> {
        let engine = Engine::named(io.engine.as_ref().map_or("", |name| &name.value), version)?;
        let mut effective = Self { io, engine, version, settings: BTreeMap::new() };
        // Twice, since SST's MarshalMethod decides which other keys it reads.
        for setting in io.parameters.iter().chain(&io.parameters) {
            if let Some(parameter) = effective.parameter(&setting.key) {
                let (_, winner) = effective.settings.entry(parameter.name).or_insert((parameter, setting));
                if strength(setting) > strength(winner) {
                    *winner = setting;
                }
            }
        }
        Some(effective)
    }

    fn parameters(&self) -> impl Iterator<Item = &'static Parameter> {
        parameters::of(self.engine).filter(|parameter| parameter.is_in(self.version))
    }

    fn parameter(&self, key: &str) -> Option<&'static Parameter> {
        let any_case = |parameter: &&Parameter| parameter.name.eq_ignore_ascii_case(key);
        let own = self
            .parameters()
            .find(|each| if self.engine.needs_exact_case() { each.name == key } else { any_case(each) });
        let marshals_bp =
            self.text("MarshalMethod").map_or(self.version.minor == 8, |text| text.eq_ignore_ascii_case("BP"));
        own.or_else(|| BP_BUFFER.iter().find(any_case).filter(|_| self.engine == Engine::Sst && marshals_bp))
    }

    pub fn settings(&self) -> impl Iterator<Item = (&'static Parameter, &'a Setting)> {
        self.settings.values().copied()
    }

    pub fn setting(&self, name: &str) -> Option<&'a Setting> {
        self.settings.get(name).map(|(_, setting)| *setting)
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.setting(name).map(|setting| setting.value.as_str())
    }

    /// As ADIOS2 reads it; 0 if it is unset or negative.
    pub fn count(&self, name: &str) -> u64 {
        let read =
            self.settings.get(name).and_then(|(parameter, setting)| value::whole(parameter.kind, &setting.value));
        read.and_then(|number| number.try_into().ok()).unwrap_or(0)
    }

    pub fn is_off(&self, name: &str) -> bool {
        self.text(name).and_then(value::truth) == Some(false)
    }

    pub fn removed(&self, setting: &Setting, kind: Kind, reason: impl std::fmt::Display) -> Finding {
        let finding = self.io.finding(setting, kind, format!("{reason}; remove it"));
        Finding { removes: true, ..finding.mended_by(setting.removal.clone()) }
    }

    pub fn cured(&self, setting: &Setting, reason: &str, cure: Cure) -> Finding {
        let finding = |advice: &str| self.io.finding(setting, Kind::Misread, format!("{reason}; write {advice}"));
        match cure {
            Cure::Write(text) => finding(&text).mended_by(setting.rewrite(&text)),
            Cure::Choose(advice) => finding(&advice),
            Cure::Remove => self.removed(setting, Kind::Misread, reason),
        }
    }

    fn misread(&self, setting: &Setting, Misreading { read_as, cure }: Misreading) -> Finding {
        let fate = read_as.map_or("makes Open throw".into(), |read| format!("is read as {read}"));
        self.cured(setting, &format!("'{}' {fate}", setting.value), cure)
    }

    /// A key that the engine never looks up. `claimed` holds the names that other such keys are to be given.
    fn unknown(&self, setting: &Setting, claimed: &mut HashSet<&'static str>) -> Finding {
        let (engine, key) = (self.engine.name(), setting.key.as_str());
        let lookup = |engine| parameters::of(engine).find(|parameter| parameter.name.eq_ignore_ascii_case(key));
        let owners = [Engine::Bp5, Engine::Bp4, Engine::Sst, Engine::Hdf5, Engine::Ssc, Engine::DataMan];
        let owner = owners.into_iter().find(|owner| lookup(*owner).is_some());
        let (reason, meant) = match (lookup(self.engine), owner) {
            (Some(own), _) if own.is_in(self.version) => {
                (format!("{engine} needs its keys in exact case"), Some(own.name))
            }
            (Some(own), _) if own.first > self.version.minor => {
                (format!("{engine} has it only from 2.{}", own.first), None)
            }
            (Some(own), _) => (format!("{engine} never used it, and dropped it after 2.{}", own.last), None),
            (None, Some(owner)) => {
                let reason = format!("a key of {}, unknown to {engine}, which this io uses", owner.name());
                (reason, parameters::counterpart(self.engine, key))
            }
            (None, None) => {
                (format!("{engine} has no such key"), nearest(key, self.parameters().map(|each| each.name)))
            }
        };
        match meant {
            Some(name) if self.setting(name).is_none() && claimed.insert(name) => self
                .io
                .finding(setting, Kind::Ignored, format!("{reason}; write {name}"))
                .mended_by(setting.rename(name)),
            Some(name) => self.removed(setting, Kind::Ignored, format!("{reason}, and {name} is already given")),
            None => self.removed(setting, Kind::Ignored, reason),
        }
    }

    /// What is wrong with a setting, or else what is worth knowing about it.
    fn judge(&self, setting: &Setting, claimed: &mut HashSet<&'static str>) -> Option<Finding> {
        let Some(parameter) = self.parameter(&setting.key) else { return Some(self.unknown(setting, claimed)) };
        let winner = self.setting(parameter.name)?;
        if !std::ptr::eq(winner, setting) {
            return Some(self.removed(setting, Kind::Ignored, format!("{} on line {} wins", winner.key, winner.line)));
        }
        match value::judge(parameter.kind, &setting.value) {
            Some(misreading) => Some(self.misread(setting, misreading)),
            None => interactions::judge(self, parameter, setting),
        }
    }

    /// The first setting that makes Open throw, whatever the job's size.
    pub fn fatal(&self) -> Option<Finding> {
        self.settings().find_map(|(parameter, setting)| match value::judge(parameter.kind, &setting.value) {
            Some(misreading) if misreading.read_as.is_none() => Some(self.misread(setting, misreading)),
            _ => interactions::out_of_range(self, parameter, setting),
        })
    }

    fn judge_transport(&self, setting: &Setting) -> Option<Finding> {
        const LIBRARIES: [&str; 9] = ["posix", "stdio", "fstream", "daos", "remote", "ime", "awssdk", "http", "https"];
        const SHARED_KEYS: [&str; 4] = ["ProfileUnits", "AsyncOpen", "DirectIO", "verbose"];
        if !matches!(self.engine, Engine::Bp3 | Engine::Bp4 | Engine::Bp5) {
            return None;
        }
        if setting.key.eq_ignore_ascii_case("Library") {
            if setting.value.eq_ignore_ascii_case("null") {
                return Some(self.io.finding(setting, Kind::Note, "the null library throws all output away"));
            }
            return value::judge(value::Type::Word(&LIBRARIES), &setting.value)
                .map(|wrong| self.misread(setting, wrong));
        }
        let name =
            self.parameter(&setting.key).map(|own| own.name).or(parameters::counterpart(self.engine, &setting.key))?;
        let message = format!("a transport does not read the engine's keys; give {name} to the engine");
        (!SHARED_KEYS.contains(&name)).then(|| self.io.finding(setting, Kind::Ignored, message))
    }
}

pub(crate) fn engine_finding(io: &Io, version: Version) -> Option<Finding> {
    let name = io.engine.as_ref()?;
    let finding = |kind, message: &str| Finding::new(&io.name, "(engine type)", name.line, kind, message);
    match Engine::named(&name.value, version) {
        None => {
            let meant = nearest(&name.value, Engine::names(version));
            let advice = meant.unwrap_or("BP5, SST or another engine of this version");
            let message = format!("ADIOS2 {version} has no engine '{}', so Open throws; write {advice}", name.value);
            Some(finding(Kind::Misread, &message).mended_by(meant.and_then(|meant| name.rewrite(meant))))
        }
        Some(_) if name.value.eq_ignore_ascii_case("FileStream") => {
            Some(finding(Kind::Note, "FileStream writes BP4, unless the path already holds BP5 output (mmd.0)"))
        }
        Some(Engine::Null) => Some(finding(Kind::Note, "this engine throws all output away")),
        Some(Engine::Other) => Some(finding(Kind::Note, "Forebay does not know this engine's keys, and checked none")),
        Some(_) => None,
    }
}

pub(crate) fn check(io: &Io, version: Version) -> Vec<Finding> {
    let mut findings = Vec::from_iter(engine_finding(io, version));
    if let Some(effective) = Effective::of(io, version).filter(|it| !matches!(it.engine, Engine::Null | Engine::Other))
    {
        let mut claimed = HashSet::new();
        findings.extend(io.parameters.iter().filter_map(|setting| effective.judge(setting, &mut claimed)));
        findings.extend(io.transport_parameters.iter().filter_map(|setting| effective.judge_transport(setting)));
    }
    findings
}
