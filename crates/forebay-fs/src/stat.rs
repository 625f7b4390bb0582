//! The attributes that programs are shown.

use std::time::{Duration, SystemTime};

use forebay_origin::Attr;
pub use forebay_origin::Kind;

use crate::NodeId;

/// Who files are shown to belong to.
#[derive(Clone, Copy, Debug)]
pub struct Owners {
    /// The owner of a bucket's files.
    pub uid: u32,
    /// Their group.
    pub gid: u32,
    /// Their permissions.
    pub file_mode: u16,
    /// The permissions of its directories.
    pub directory_mode: u16,
    /// Shows a directory origin's files as theirs too. In a user namespace, other owners do not exist.
    pub for_all: bool,
    /// Whether those permissions hold for all of a bucket, whatever its objects say and `chmod` asks.
    pub fixed_modes: bool,
}

impl Default for Owners {
    fn default() -> Self {
        Self { uid: 0, gid: 0, file_mode: 0o644, directory_mode: 0o755, for_all: false, fixed_modes: false }
    }
}

/// A node's attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    /// The node.
    pub node: NodeId,
    /// Its type.
    pub kind: Kind,
    /// Its length.
    pub size: u64,
    /// When its content last changed.
    pub modified: SystemTime,
    /// When anything about it last changed.
    pub changed: SystemTime,
    /// When it was last read at the origin.
    pub accessed: SystemTime,
    /// For a device, its number.
    pub device: u32,
    /// Its permission bits.
    pub mode: u16,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its number of names.
    pub links: u32,
    /// How long these attributes may be believed.
    pub trust: Duration,
}

impl Owners {
    pub(crate) fn stat(&self, node: NodeId, attr: &Attr, trust: Duration) -> Stat {
        let mode = match attr.kind {
            Kind::Directory => self.directory_mode,
            Kind::Symlink => 0o777,
            _ => self.file_mode,
        };
        let own_mode = attr.mode.filter(|_| attr.ownership.is_some() || !self.fixed_modes);
        let (mode, links) = (own_mode.unwrap_or(mode), attr.ownership.map_or(1, |ownership| ownership.links));
        let (accessed, device) = attr.ownership.map_or((attr.modified, 0), |it| (it.accessed, it.device));
        let real = attr.ownership.filter(|_| !self.for_all);
        let (uid, gid) = real.map_or((self.uid, self.gid), |ownership| (ownership.uid, ownership.gid));
        Stat {
            node,
            kind: attr.kind,
            size: attr.size,
            modified: attr.modified,
            changed: attr.changed().max(attr.modified.min(SystemTime::now())),
            accessed,
            device,
            mode,
            uid,
            gid,
            links,
            trust,
        }
    }
}

impl Stat {
    /// An empty file that nobody may use.
    pub fn blank(node: NodeId) -> Self {
        let (size, mode, uid, gid, links, trust) = Default::default();
        Self {
            node,
            kind: Kind::File,
            size,
            modified: SystemTime::UNIX_EPOCH,
            changed: SystemTime::UNIX_EPOCH,
            accessed: SystemTime::UNIX_EPOCH,
            device: 0,
            mode,
            uid,
            gid,
            links,
            trust,
        }
    }
}
