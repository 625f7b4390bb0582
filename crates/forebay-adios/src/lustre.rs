//! How many OSTs a checkpoint can use, from `lfs df`.
//!
//! The forms here were read from Lustre's source and manual. None of this has run on a real Lustre.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::Serialize;

use crate::file::read_bytes;
use crate::{Error, Result};

/// `lfs df` waits for an OST that is down.
const LFS_TIMEOUT: Duration = Duration::from_secs(60);

/// The part of a Lustre that a checkpoint goes to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Target {
    /// The OSTs that take new files.
    pub osts: u64,
    /// Those that are inactive, failing, read-only, full or closed to new files.
    pub unusable_osts: u64,
    /// Whether all usable OSTs are flash.
    pub is_flash: bool,
    /// What one OST can write, if the user knows.
    pub ost_bytes_per_second: Option<u64>,
    /// On the usable OSTs.
    pub available_bytes: Option<u64>,
    /// The pool that the directory's layout names.
    pub pool: Option<String>,
}

struct Ost {
    is_usable: bool,
    is_flash: bool,
    available_bytes: Option<u64>,
}

/// Each file system's OSTs by index, under its mount point.
type Mounts = BTreeMap<String, BTreeMap<u32, Ost>>;

impl Target {
    /// Disk OSTs of which nothing else is known.
    pub fn with_osts(osts: u64) -> Self {
        Self { osts, ..Self::default() }
    }

    /// Asks `lfs` about a directory, and counts only its pool if its layout names one.
    pub fn of_directory(directory: &Path) -> Result<Self> {
        // An absolute path cannot be taken for an option.
        let directory =
            directory.canonicalize().map_err(|error| Error::new(format!("{}: {error}", directory.display())))?;
        let pool = pool_of(&lfs(&["getstripe", "-d"], &directory)?);
        let pool_option = pool.as_ref().map(|pool| format!("--pool={pool}"));
        let arguments: Vec<_> = ["df", "-v"].into_iter().chain(pool_option.as_deref()).collect();
        let name = format!("lfs df {}", directory.display());
        Ok(Self { pool, ..Self::parse(&name, lfs(&arguments, &directory)?.as_bytes(), None)? })
    }

    /// Reads saved output of `lfs df`, of at most 4 MiB. If it has several file systems, `directory` picks one.
    pub fn read(saved: &Path, directory: Option<&Path>) -> Result<Self> {
        Self::parse(&saved.to_string_lossy(), &read_bytes(saved)?, directory)
    }

    /// The same for output in hand; errors call it `name`.
    pub fn parse(name: &str, output: &[u8], directory: Option<&Path>) -> Result<Self> {
        let error = |problem: &str| Error::new(format!("{name}: {problem}"));
        let mounts =
            mounts(&encoding_rs::UTF_8.decode(output).0).map_err(|problem| Error::new(format!("{name}:{problem}")))?;
        let holding =
            |directory: &Path| mounts.iter().rfind(|(mount, _)| directory.starts_with(mount)).map(|(_, osts)| osts);
        let osts = match mounts.len() {
            0 => {
                return Err(error("no working OST is listed; give the whole output of `lfs df -v DIR`, or use --osts"));
            }
            1 => mounts.values().next(),
            _ => directory.and_then(holding),
        };
        let names = || mounts.keys().cloned().collect::<Vec<_>>().join(", ");
        let osts = osts.ok_or_else(|| error(&format!("several file systems ({}); choose one with --path", names())))?;
        let usable = || osts.values().filter(|ost| ost.is_usable);
        match usable().count() {
            0 => Err(error("no OST takes new files; ask the site, or plan ahead with --osts")),
            count => Ok(Self {
                unusable_osts: (osts.len() - count) as u64,
                is_flash: usable().all(|ost| ost.is_flash),
                available_bytes: usable().try_fold(0_u64, |sum, ost| sum.checked_add(ost.available_bytes?)),
                ..Self::with_osts(count as u64)
            }),
        }
    }
}

/// A count of KiB, or with `-h` a size such as `3.6T`.
fn size(field: &str) -> Option<u64> {
    let (number, power) = match "KMGTPE".find(field.chars().last()?) {
        Some(index) => (&field[..field.len() - 1], index as i32 + 1),
        None => (field, 1),
    };
    Some((number.parse::<f64>().ok()? * 1024_f64.powi(power)) as u64)
}

/// The index in a name such as `fs-OST000a_UUID` or `OST000b`.
fn index_in_name(name: &str) -> Option<u32> {
    let digits = name.trim_end_matches(':').trim_end_matches("_UUID").rsplit_once("OST")?.1;
    u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() >= 4)
}

/// The error starts with a line number.
fn mounts(output: &str) -> std::result::Result<Mounts, String> {
    let mut mounts = Mounts::new();
    // A row for an OST that is down names no mount point, so it joins the other rows under the same header.
    let (mut down, mut mount, mut counts_inodes) = (Vec::new(), None, false);
    for (number, line) in output.split_inclusive('\n').flat_map(|line| line.trim_end().split('\r')).enumerate() {
        let fields: Vec<_> = line.split_whitespace().collect();
        match (&fields[..], line.rsplit_once("[OST:")) {
            (["UUID", column, ..], _) => (down, mount, counts_inodes) = (Vec::new(), None, *column == "Inodes"),
            (_, Some((row, tail))) => {
                let broken =
                    || format!("{}: this row is cut or garbled; save the output of `lfs df -v` again", number + 1);
                let (index, flags) = tail.split_once(']').ok_or_else(broken)?;
                let (counts, point) = row.split_at(row.find('/').ok_or_else(broken)?);
                let available = counts.split_whitespace().nth_back(1).and_then(size);
                let ost = Ost {
                    is_usable: !flags.contains(['R', 'N', 'S', 'I']),
                    is_flash: flags.contains('f'),
                    available_bytes: available.filter(|_| !counts_inodes),
                };
                mounts.entry(point.into()).or_default().entry(index.parse().map_err(|_| broken())?).or_insert(ost);
                mount = Some(point);
            }
            ([name, ..], None) => match index_in_name(name) {
                Some(index) if line.contains(": ") => down.push(index),
                Some(_) if fields.len() > 3 => {
                    return Err(format!(
                        "{}: this row lacks its [OST:N]; save `lfs df -v` with whole lines",
                        number + 1
                    ));
                }
                _ => {}
            },
            _ => {}
        }
        if let Some(osts) = mount.and_then(|mount| mounts.get_mut(mount)) {
            osts.extend(
                down.drain(..).map(|index| (index, Ost { is_usable: false, is_flash: false, available_bytes: None })),
            );
        }
    }
    Ok(mounts)
}

/// The pool in `lfs getstripe -d`. In a composite layout it is the last component's, which takes a large file's bulk.
fn pool_of(layout: &str) -> Option<String> {
    let last_component = layout.rsplit("stripe_count:").next()?;
    last_component.split_whitespace().skip_while(|word| !word.ends_with("pool:")).nth(1).map(Into::into)
}

fn lfs(arguments: &[&str], directory: &Path) -> Result<String> {
    let failed = |problem: &str| {
        let command = format!("lfs {} {}", arguments.join(" "), directory.display());
        Error::new(format!("`{command}` {problem}; off Lustre, use --osts N or --lfs-df FILE"))
    };
    // One pipe takes both streams, so that neither can fill while we wait on the other.
    let (mut reader, mut child) = std::io::pipe()
        .and_then(|(reader, writer)| {
            let mut command = Command::new("lfs");
            command.args(arguments).arg(directory).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
            Ok((reader, command.spawn()?))
        })
        .map_err(|error| failed(&format!("did not start: {error}")))?;
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut output = Vec::new();
        _ = sender.send(reader.read_to_end(&mut output).map(|_| output));
    });
    let Ok(Ok(output)) = receiver.recv_timeout(LFS_TIMEOUT) else {
        _ = child.kill();
        return Err(failed(&format!("gave no answer in {} s", LFS_TIMEOUT.as_secs())));
    };
    let output = String::from_utf8_lossy_owned(output);
    // One failing OST makes `lfs df` fail, though it has listed the others.
    match child.wait().is_ok_and(|status| status.success()) || output.contains("[OST:") {
        true => Ok(output),
        false => Err(failed(&format!("failed: {}", output.lines().next().unwrap_or("no message")))),
    }
}
