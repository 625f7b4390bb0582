//! `-o LIST`: our options in the spellings of fstab and of Kubernetes volumes, mixed with the kernel's.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::error::{Error, Result, nearest, quoted, unknown};
use crate::kinds::{Context, Kind, Text};
use crate::spec::{Spec, Written};

/// What the kernel or `fusermount3` takes. Those that end in `=` need a value.
pub(crate) const FOR_THE_KERNEL: &[&str] = &[
    "allow_other",
    "allow_root",
    "auto_unmount",
    "default_permissions",
    "dev",
    "nodev",
    "suid",
    "nosuid",
    "exec",
    "noexec",
    "atime",
    "noatime",
    "diratime",
    "nodiratime",
    "relatime",
    "norelatime",
    "strictatime",
    "lazytime",
    "sync",
    "async",
    "dirsync",
    "fsname=",
    "subtype=",
    "max_read=",
    "context=",
    "fscontext=",
    "defcontext=",
    "rootcontext=",
];

/// What fstab holds for `mount` and systemd. `mount` adds `rw` by itself, so that word cannot undo `read-only`.
pub(crate) const DROPPED: &[&str] = &[
    "rw",
    "defaults",
    "auto",
    "noauto",
    "user",
    "users",
    "nouser",
    "nofail",
    "nonempty",
    "_netdev",
    "no_netdev",
    "comment",
];

enum Item<'list> {
    Ours(&'static Spec, &'list [u8]),
    Kernel(String),
    Dropped,
}

/// Replaces each list among one source's values with the options in it, and gathers the kernel's into one value.
pub(crate) fn expand(values: impl IntoIterator<Item = Written>, context: &Context) -> Result<Vec<Written>> {
    let mut expanded = Vec::new();
    let mut for_kernel: Option<Written> = None;
    for value in values {
        if !value.spec.is_mount_list() {
            expanded.push(value);
            continue;
        }
        let part = |spec, text, place| Written { spec, text, source: value.source, place };
        for item in value.text.as_bytes().split(|byte| *byte == b',') {
            match classify(item.trim_ascii(), context).map_err(|problem| Error::new(&value.place, problem))? {
                Item::Ours(spec, text) => {
                    expanded.push(part(spec, OsStr::from_bytes(text).into(), format!("{} {}", value.place, spec.flag)));
                }
                Item::Kernel(option) => {
                    let list = for_kernel.get_or_insert_with(|| part(value.spec, "".into(), value.place.clone()));
                    list.text.push(option + ",");
                }
                Item::Dropped => {}
            }
        }
    }
    expanded.extend(for_kernel);
    Ok(expanded)
}

fn plain(name: &[u8]) -> String {
    String::from_utf8_lossy(name).replace('_', "-").to_ascii_lowercase()
}

/// Splits an item into its name and its value. `a:b:c` is cut at the colon that ends a key, as values hold colons too.
fn split(item: &[u8]) -> (&[u8], Option<&[u8]>) {
    let cut = |at: usize| (&item[..at], Some(&item[at + 1..]));
    let name_end = item.iter().position(|byte| *byte == b'=');
    let colons = (0..name_end.unwrap_or(item.len())).filter(|at| item[*at] == b':');
    let key_end = colons.clone().take(crate::yaml::KEY_LEVELS_MAX).find(|at| find(&plain(&item[..*at])).is_some());
    key_end.or(name_end).or(colons.take(2).last()).map_or((item, None), cut)
}

fn find(name: &str) -> Option<&'static Spec> {
    let flag = Spec::by_flag(name).or_else(|| Spec::by_flag(&name.replace('-', "_")));
    flag.or_else(|| Spec::by_key(&name.replace(':', ".")))
}

fn classify<'list>(mut item: &'list [u8], context: &Context) -> std::result::Result<Item<'list>, String> {
    // The Kubernetes driver writes the kernel's options as `o=noexec`.
    while let Some(rest) = item.strip_prefix(b"o=").or_else(|| item.strip_prefix(b"file-system:fuse-options:")) {
        item = rest;
    }
    let (written_name, value) = split(item);
    let name = plain(written_name);
    let is = |word: &&&str| plain(word.trim_end_matches('=').as_bytes()) == name;
    if item.is_empty() || name.starts_with("x-") || DROPPED.iter().any(|word| is(&word)) {
        return Ok(Item::Dropped);
    }
    let needs_value = || format!("{} needs a value; write {name}=VALUE", quoted(&name));
    if let Some(spec) = find(if name == "ro" { "read-only" } else { &name }).filter(|spec| !spec.is_mount_list()) {
        return value
            .or(spec.is_switch().then_some(b"true"))
            .map(|text| Item::Ours(spec, text))
            .ok_or_else(needs_value);
    }
    if let Some(option) = FOR_THE_KERNEL.iter().find(is) {
        return match (option.ends_with('='), value) {
            (false, None) => Ok(Item::Kernel(option.to_string())),
            (false, Some(_)) => Err(format!("'{option}' takes no value; write it alone or leave it out")),
            (true, None | Some(b"")) => Err(needs_value()),
            (true, Some(text)) => {
                Ok(Item::Kernel(format!("{option}{}", Text::parse_os(OsStr::from_bytes(text), context)?)))
            }
        };
    }
    let ours = Spec::known()
        .map(|spec| if name.contains(':') { spec.key.replace('.', ":") } else { spec.flag.replace('-', "_") });
    let others = FOR_THE_KERNEL.iter().chain(DROPPED).map(|word| word.trim_end_matches('=').to_string());
    let suggestion = nearest(&name, ours.chain(others).map(|word| (word.clone(), word)));
    Err(unknown("option", &String::from_utf8_lossy(written_name), suggestion))
}
