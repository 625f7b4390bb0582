//! Making new names.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use forebay_drain::{Hold, Outlet, Writer};
use forebay_origin::{Attr, Ownership, Version};
use rustix::fs::{Access, OFlags};

use crate::names::{Found, child};
use crate::{Caller, Errno, Fs, Kind, Lookup, NodeId, Opened, Result, Writing};

const RULES_TRUST: Duration = Duration::from_secs(1);
const SET_GROUP_ID: u16 = 0o2000;
const SET_IDS: u16 = 0o6000;

/// Something to make.
#[derive(Clone, Debug)]
pub struct New {
    /// Its type.
    pub kind: Kind,
    /// The permission bits that the program asked for.
    pub mode: u16,
    /// Its umask, which a default ACL overrides.
    pub umask: u16,
    /// For a symlink, where it points.
    pub target: Option<PathBuf>,
    /// For a device, its number.
    pub device: u32,
    /// Who asks.
    pub caller: Caller,
}

/// What a directory of a directory origin lays down for new names.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    checked: Instant,
    /// The permission bits that its default ACL allows, if it has one.
    acl_mode: Option<u16>,
    may_write: Result<()>,
}

/// The mode that a POSIX ACL stands for. It is a version word, then entries of a tag, permissions and an id.
fn acl_mode(acl: &[u8]) -> Option<u16> {
    let permissions = |tag: u8| {
        acl.get(4..)?.as_chunks::<8>().0.iter().find(|entry| entry[0] == tag).map(|entry| u16::from(entry[2] & 7))
    };
    let [owner, group, mask, others] = [0x01, 0x04, 0x10, 0x20].map(permissions);
    Some(owner? << 6 | mask.or(group)? << 3 | others?)
}

impl Fs {
    /// Makes a name, and gives the caller a reference to its node.
    pub async fn make(&self, parent: NodeId, name: &OsStr, new: New) -> Result<Lookup> {
        let _tree = self.tree.read().await;
        let (path, new) = self.prepare(parent, name, new).await?;
        let drain = self.drain().filter(|_| matches!(new.kind, Kind::File | Kind::Directory | Kind::Symlink));
        let Some(drain) = drain else {
            self.catch_up_with(path.parent().unwrap_or(&path), false, Errno::PERM).await?;
            return self.make_direct(path, new, None).await.map(|(lookup, _)| lookup);
        };
        let attr = self.new_attr(parent, &new)?;
        if new.kind == Kind::Directory {
            self.told(&path, drain.make_directory(&path, attr.clone()).await)?;
            let rules = self.nodes.lock().get(parent)?.edit().rules;
            return Ok(self.enter(&path, Found::new(attr), Duration::ZERO, |node| node.edit().rules = rules));
        }
        let (found, hold) = self.make_draft(drain, &path, attr, &new).await?;
        if let Some(draft) = &found.draft {
            self.told(&path, drain.close(draft, hold.as_ref()).await)?;
        }
        Ok(self.enter(&path, found, self.catalog.options().ttl, |_| ()))
    }

    /// Makes a file and opens it.
    pub async fn create(&self, parent: NodeId, name: &OsStr, new: New, flags: OFlags) -> Result<(Lookup, Opened)> {
        let _tree = self.tree.read().await;
        let (path, new) = self.prepare(parent, name, new).await?;
        let caller = new.caller;
        let ((lookup, direct), hold) = match self.drain() {
            None => (self.make_direct(path, new, Some(flags)).await?, None),
            Some(drain) => match self.make_draft(drain, &path, self.new_attr(parent, &new)?, &new).await {
                // Another node got there first. The kernel looks the name up again, and opens that.
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
                made => made.map(|(found, hold)| {
                    ((self.enter(&path, found, self.catalog.options().ttl, |_| ()), None), hold)
                })?,
            },
        };
        let opened = self.register(lookup.stat.ok_or(Errno::IO)?.node, flags, caller, direct)?;
        self.holds.add(opened.handle, hold);
        Ok((lookup, opened))
    }

    async fn make_draft(&self, drain: &Outlet, path: &Path, attr: Attr, new: &New) -> Result<(Found, Option<Hold>)> {
        let writer = Writer { thread: new.caller.thread, appends: false };
        let (draft, hold) = self.told(path, drain.create(path, attr.clone(), new.target.as_deref(), writer).await)?;
        Ok((Found { draft: Some(draft), ..Found::new(attr) }, hold))
    }

    /// Checks that a name can be made, and settles its mode.
    async fn prepare(&self, parent: NodeId, name: &OsStr, new: New) -> Result<(PathBuf, New)> {
        let (path, rules) = self.prepare_name(parent, name).await?;
        self.told(&path, self.origin.check_name(&path))?;
        let allowed = rules.and_then(|rules| rules.acl_mode).unwrap_or(!new.umask) | !0o777;
        // What another user makes here belongs, at first, to the daemon's.
        let withheld = if self.is_guest(new.caller) && !self.gives_away() { SET_IDS } else { 0 };
        Ok((path, New { mode: new.mode & allowed & !withheld, ..new }))
    }

    /// A descriptor that was handed over need not be mounted read-only, so the kernel may not have refused.
    pub(crate) fn check_writable(&self) -> Result<()> {
        (!matches!(self.options.writing, Writing::Refused)).ok_or(Errno::ROFS)
    }

    /// The path of a name that is about to be made, moved or removed.
    pub(crate) async fn prepare_name(&self, parent: NodeId, name: &OsStr) -> Result<(PathBuf, Option<Rules>)> {
        self.check_writable()?;
        let (path, rules) = {
            let mut nodes = self.nodes.lock();
            nodes.is_named(parent).ok_or(Errno::NOENT)?;
            let node = nodes.get(parent)?;
            node.touch();
            // An origin that is written directly shows the time itself, if perhaps a second late.
            let now = SystemTime::now();
            node.edit().names_changed =
                Some(if self.drain().is_some() { now } else { now - forebay_origin::past_second(now) });
            (child(node.path(), name)?, node.edit().rules.filter(|rules| rules.checked.elapsed() < RULES_TRUST))
        };
        if self.origin.in_place().is_none() {
            return Ok((path, None));
        }
        let rules = match rules {
            Some(rules) => rules,
            None => self.learn_rules(parent, &path).await?,
        };
        rules.may_write.map(|()| (path, Some(rules)))
    }

    async fn learn_rules(&self, parent: NodeId, path: &Path) -> Result<Rules> {
        // A directory that has not landed will take after the nearest that has.
        let mut nearest = None;
        for ancestor in path.ancestors().skip(1) {
            nearest = self.source(ancestor).await?;
            if nearest.is_some() {
                break;
            }
        }
        let nearest = nearest.unwrap_or_default();
        let acl = self.in_place(move |origin| origin.get_xattr(&nearest, "system.posix_acl_default".as_ref())).await;
        // A drained change is refused too late to tell the program.
        let may_write =
            if self.drain().is_some() { self.access(parent, Access::WRITE_OK | Access::EXEC_OK).await } else { Ok(()) };
        let rules = Rules { checked: Instant::now(), acl_mode: acl.ok().and_then(|acl| acl_mode(&acl)), may_write };
        self.nodes.lock().get(parent)?.edit().rules = Some(rules);
        Ok(rules)
    }

    /// What the origin will make of something new.
    fn new_attr(&self, parent: NodeId, new: &New) -> Result<Attr> {
        let parent = self.nodes.lock().get(parent)?.attr.clone();
        let now = SystemTime::now();
        let passes_group = parent.mode.is_some_and(|mode| mode & SET_GROUP_ID != 0);
        let ownership = parent.ownership.map(|parent| Ownership {
            uid: rustix::process::geteuid().as_raw(),
            gid: if passes_group { parent.gid } else { rustix::process::getegid().as_raw() },
            links: if new.kind == Kind::Directory { 2 } else { 1 },
            inode: 0,
            device: 0,
            accessed: now,
            changed: now,
        });
        let mode = match new.kind {
            Kind::Symlink => None,
            _ if ownership.is_none() && self.options.owners.fixed_modes => None,
            // A bucket's files look alike, unless a program says otherwise or makes one to be run.
            _ if ownership.is_none() => {
                Some(new.mode & 0o777).filter(|mode| new.kind == Kind::File && mode & 0o111 != 0)
            }
            Kind::Directory if passes_group => Some(new.mode | SET_GROUP_ID),
            _ => Some(new.mode),
        };
        let size = new.target.as_ref().map_or(0, |target| target.as_os_str().len() as u64);
        Ok(Attr { kind: new.kind, size, modified: now, version: Version::default(), mode, ownership })
    }

    /// Whether a caller is another user than the daemon's.
    pub(crate) fn is_guest(&self, caller: Caller) -> bool {
        self.options.kernel_checks_permissions && caller.uid != rustix::process::geteuid().as_raw()
    }

    /// Whether what a guest makes can be given to them.
    pub(crate) fn gives_away(&self) -> bool {
        matches!(self.options.writing, Writing::Direct) && rustix::process::geteuid().is_root()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_acl_stands_for_its_owner_mask_and_others() {
        let acl = |entries: &[(u8, u8)]| {
            let entries = entries.iter().flat_map(|(tag, permissions)| [*tag, 0, *permissions, 0, 0, 0, 0, 0]);
            super::acl_mode(&[2, 0, 0, 0].into_iter().chain(entries).collect::<Vec<_>>())
        };
        assert_eq!(acl(&[(1, 7), (4, 5), (32, 0)]), Some(0o750));
        assert_eq!(acl(&[(1, 6), (4, 5), (8, 7), (16, 7), (32, 4)]), Some(0o674));
        assert_eq!(acl(&[]), None);
    }
}
