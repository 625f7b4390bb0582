//! Changing sizes, modes, owners and times.

use std::ops::Range;
use std::time::SystemTime;

use forebay_drain::{Outlet, Writer};
use forebay_origin::{Attr, Meta};
use rustix::fs::Access;

use crate::{Caller, Errno, Fs, Handle, Kind, NodeId, Result, Stat, Writing};

/// A time to set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Time {
    /// The present, which takes only the right to write.
    Now,
    /// This one.
    At(SystemTime),
}

/// What to change of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Alteration {
    /// Its length.
    pub size: Option<u64>,
    /// Its permission bits.
    pub mode: Option<u16>,
    /// Its owner.
    pub uid: Option<u32>,
    /// Its group.
    pub gid: Option<u32>,
    /// When it was last read.
    pub accessed: Option<Time>,
    /// When it was last written.
    pub modified: Option<Time>,
}

impl Fs {
    /// Changes a node, through one of its handles if that is how it was asked.
    pub async fn alter(&self, id: NodeId, handle: Option<Handle>, change: Alteration, caller: Caller) -> Result<Stat> {
        let _tree = self.tree.read().await;
        let attr = self.nodes.lock().get(id).map(|node| self.current_attr(node))?;
        let shown = self.show(id, &attr, Default::default());
        // The owners shown may stand in for others, so asking for them again asks for nothing.
        let is_real = attr.ownership.is_some() && !self.options.owners.for_all && self.drain().is_none();
        let (uid, gid) = (
            change.uid.filter(|uid| is_real || *uid != shown.uid),
            change.gid.filter(|gid| is_real || *gid != shown.gid),
        );
        let change = Alteration { uid, gid, ..change };
        let is_special = !matches!(attr.kind, Kind::File | Kind::Directory | Kind::Symlink);
        match &self.options.writing {
            Writing::Refused => return Err(Errno::ROFS),
            Writing::Drained(drain) if uid.or(gid).is_none() && !is_special => {
                let is_kept = attr.ownership.is_some() || !self.options.owners.fixed_modes;
                let change = Alteration { mode: change.mode.filter(|mode| is_kept && *mode != shown.mode), ..change };
                self.check_alteration(id, &attr, change, handle).await?;
                self.alter_drained(drain, id, attr, change, caller).await?;
            }
            _ => {
                self.catch_up_with(&self.path(id)?, false, Errno::PERM).await?;
                self.alter_direct(id, handle.and_then(|handle| self.writer(handle).ok()), change).await?;
            }
        }
        self.stat(id).await
    }

    /// Makes a file long enough to hold `range`. Only a directory origin that is written directly sets room aside.
    pub async fn allocate(&self, id: NodeId, handle: Handle, range: Range<u64>, caller: Caller) -> Result<()> {
        if let Some(file) = self.writer(handle)?.direct.as_ref().map(|direct| direct.allocating()) {
            let flags = rustix::fs::FallocateFlags::empty();
            return crate::direct::blocking(move || {
                rustix::fs::fallocate(&*file, flags, range.start, range.end - range.start)
            })
            .await;
        }
        if self.stat(id).await?.size < range.end {
            self.alter(id, Some(handle), Alteration { size: Some(range.end), ..Alteration::default() }, caller).await?;
        }
        Ok(())
    }

    /// Refuses now what the origin would refuse when it is too late to tell the program.
    async fn check_alteration(
        &self,
        id: NodeId,
        attr: &Attr,
        change: Alteration,
        handle: Option<Handle>,
    ) -> Result<()> {
        let user = rustix::process::geteuid();
        let is_owner = user.is_root() || attr.ownership.is_none_or(|ownership| ownership.uid == user.as_raw());
        if !is_owner && (change.mode.is_some() || matches!(change.modified, Some(Time::At(_)))) {
            return Err(Errno::PERM);
        }
        let needs_writing = handle.is_none() && (change.size.is_some() || !is_owner);
        if needs_writing { self.access(id, Access::WRITE_OK).await } else { Ok(()) }
    }

    async fn alter_drained(
        &self,
        drain: &Outlet,
        id: NodeId,
        attr: Attr,
        change: Alteration,
        caller: Caller,
    ) -> Result<()> {
        let modified =
            change.modified.filter(|time| change.size.is_none() || *time != Time::Now).map(|time| match time {
                Time::Now => SystemTime::now(),
                Time::At(time) => time,
            });
        let (meta, path) = (Meta { modified, mode: change.mode, stamp: None }, self.path(id)?);
        if meta == Meta::default() && change.size.is_none() {
            return Ok(());
        }
        if attr.kind == Kind::Directory {
            let mode = meta.mode.or(attr.mode).or(Some(self.options.owners.directory_mode));
            let attr = Attr { modified: modified.unwrap_or(attr.modified), mode, ..attr };
            if attr.ownership.is_some() {
                self.told(&path, drain.touch_directory(&path, attr.clone(), meta).await)?;
            }
            let mut nodes = self.nodes.lock();
            let node = nodes.get(id)?;
            node.edit().names_changed.take_if(|_| modified.is_some());
            (node.edit().rules, node.attr) = (None, attr);
            return Ok(());
        }
        let (_, draft) = self.draft(id)?;
        let writer = Writer { thread: caller.thread, appends: false };
        self.told(&path, drain.alter(&draft, &path, change.size, meta, writer).await)?;
        let is_open = self.nodes.lock().get(id).map(|node| {
            node.readable = false;
            node.edit().writers > 0
        })?;
        if is_open { Ok(()) } else { self.told(&path, drain.close(&draft, None).await) }
    }
}
