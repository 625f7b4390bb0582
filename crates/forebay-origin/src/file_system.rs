//! Tells what kind of file system a path is on.

use std::path::Path;

/// Where a file system keeps its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// This node's disks, as far as its type tells.
    Disk,
    /// This node's memory.
    Memory,
    /// Other machines. FUSE counts as this, since its type does not tell.
    Network,
}

/// A type of file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileSystem {
    /// Such as `nfs`, `lustre`, `tmpfs` or `xfs`; `unknown` for a type that is not listed here.
    pub name: &'static str,
    /// Where it keeps its bytes.
    pub medium: Medium,
}

impl FileSystem {
    /// The file system that `path` is on. Blocks.
    pub fn of(path: &Path) -> std::io::Result<Self> {
        Ok(Self::from_statfs(&rustix::fs::statfs(path)?))
    }

    pub(crate) fn from_statfs(statfs: &rustix::fs::StatFs) -> Self {
        use Medium::{Disk, Memory, Network};
        let (name, medium) = match statfs.f_type as u32 {
            0x6969 => ("nfs", Network),
            0x0BD0_0BD0 => ("lustre", Network),
            0x4750_4653 => ("gpfs", Network),
            0x1983_0326 => ("beegfs", Network),
            0x00C3_6400 => ("ceph", Network),
            0x1803_1977 => ("wekafs", Network),
            0xAAD7_AAEA => ("panfs", Network),
            0x2003_0528 => ("orangefs", Network),
            0x517B | 0xFF53_4D42 | 0xFE53_4D42 => ("smb", Network),
            0x5346_414F | 0x6B41_4653 => ("afs", Network),
            0x0102_1997 => ("9p", Network),
            0x0116_1970 => ("gfs2", Network),
            0x7461_636F => ("ocfs2", Network),
            0x6573_5546 => ("fuse", Network),
            0x0102_1994 => ("tmpfs", Memory),
            0x8584_58F6 => ("ramfs", Memory),
            0xEF53 => ("ext4", Disk),
            0x5846_5342 => ("xfs", Disk),
            0x9123_683E => ("btrfs", Disk),
            0x2FC1_2FC1 => ("zfs", Disk),
            0xF2F5_2010 => ("f2fs", Disk),
            0x794C_7630 => ("overlay", Disk),
            0x7371_7368 => ("squashfs", Disk),
            _ => ("unknown", Disk),
        };
        Self { name, medium }
    }
}
