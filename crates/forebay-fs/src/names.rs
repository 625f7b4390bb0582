//! From names to nodes, and what a node is.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forebay_origin::Attr;
use rustix::fs::Access;

use crate::nodes::Node;
use crate::{Errno, Fs, Kind, NodeId, Result, Stale, Stat};

/// Paths are resolved whole at the origin, so a directory's name decides nothing about what an open finds, and
/// checking it would add a request for each level. Using the directory itself does check it.
const DIRECTORY_NAME_TRUST: Duration = Duration::from_secs(3600);
/// How long a directory's attributes are believed where the kernel needs them for every path.
const PERMISSION_TRUST: Duration = Duration::from_secs(1);
const NAME_BYTES_MAX: usize = 255;

/// What a name leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// `None` if nothing. Otherwise the caller holds a reference to the node, until [`Fs::forget`].
    pub stat: Option<Stat>,
    /// How long the name may be believed to lead there.
    pub trust: Duration,
}

impl Fs {
    /// Looks a name up.
    pub async fn lookup(&self, parent: NodeId, name: &OsStr) -> Result<Lookup> {
        let began = Instant::now();
        let (path, expected) = {
            let mut nodes = self.nodes.lock();
            nodes.was_used = true;
            let path = child(nodes.get(parent)?.path(), name)?;
            let expected = nodes.at(&path).map(|(_, node)| node.attr.kind);
            (path, expected)
        };
        let known = self.catalog.stat(&path, expected).await.map_err(|error| self.complaints.errno(&path, &error))?;
        let Some(attr) = known.attr else {
            self.nodes.lock().unname(&path);
            return Ok(Lookup { stat: None, trust: known.trust });
        };
        Ok(self.enter(&path, attr, known.trust, |node| node.listed = node.listed.filter(|listed| *listed > began)))
    }

    /// Gives up references to a node.
    pub fn forget(&self, node: NodeId, references: u64) {
        self.nodes.lock().forget(node, references);
    }

    /// A node's attributes. `ESTALE` for a directory that is gone, upon which the kernel looks its name up again.
    pub async fn stat(&self, node: NodeId) -> Result<Stat> {
        let attr = self.nodes.lock().get(node)?.attr.clone();
        match attr.kind {
            Kind::Directory if !self.was_just_opened(node) => self.check_directory(node).await,
            Kind::Directory => Ok(self.show(node, &attr, Duration::ZERO)),
            _ => Ok(self.show(node, &attr, Duration::MAX)),
        }
    }

    /// Where a symlink points.
    pub async fn read_link(&self, node: NodeId) -> Result<PathBuf> {
        let path = self.path(node)?;
        self.origin.read_link(&path).await.map_err(|error| self.complaints.errno(&path, &error))
    }

    /// Whether the origin lets us use a node in the ways given.
    pub async fn access(&self, node: NodeId, access: Access) -> Result<()> {
        let stat = self.stat(node).await?;
        if access.contains(Access::EXEC_OK) && stat.kind == Kind::File && stat.mode & 0o111 == 0 {
            return Err(Errno::ACCESS);
        }
        // What owner, group and others may all do needs no asking.
        let for_all = stat.mode & stat.mode >> 3 & stat.mode >> 6;
        if access.bits() as u16 & !for_all == 0 && !access.contains(Access::WRITE_OK) {
            return Ok(());
        }
        let path = self.path(node)?;
        self.origin.access(&path, access).await.map_err(|error| self.complaints.errno(&path, &error))
    }

    /// The value of an extended attribute.
    pub async fn attribute(&self, node: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        match &self.options.address {
            Some((address, prefix)) if address == name => {
                Ok([prefix, self.path(node)?.as_os_str().as_bytes()].concat())
            }
            _ => Err(Errno::NOTSUP),
        }
    }

    pub(crate) fn path(&self, node: NodeId) -> Result<PathBuf> {
        Ok(self.nodes.lock().get(node)?.path().into())
    }

    pub(crate) async fn check_directory(&self, node: NodeId) -> Result<Stat> {
        let path = self.path(node)?;
        let known = self.catalog.stat(&path, Some(Kind::Directory)).await;
        let known = known.map_err(|error| self.complaints.errno(&path, &error))?;
        let attr = known.attr.filter(|attr| attr.kind == Kind::Directory).ok_or(Errno::STALE)?;
        let stat = self.show(node, &attr, known.trust);
        self.nodes.lock().get(node)?.attr = attr;
        Ok(stat)
    }

    /// Gives the kernel a reference to the node for what was found at `path`.
    pub(crate) fn enter(&self, path: &Path, attr: Attr, trust: Duration, then: impl FnOnce(&mut Node)) -> Lookup {
        let mut nodes = self.nodes.lock();
        let id = nodes.refer(path, &attr, |node| self.is_same(node, &attr));
        let stat = self.show(id, &attr, if attr.kind == Kind::Directory { trust } else { Duration::MAX });
        if let Ok(node) = nodes.get(id) {
            if node.attr.version != attr.version {
                (node.file, node.pages_doubtful) = (None, true);
            }
            node.attr = attr;
            then(node);
        }
        Lookup {
            stat: Some(stat),
            trust: if stat.kind == Kind::Directory { trust.max(DIRECTORY_NAME_TRUST) } else { trust },
        }
    }

    /// Whether a node can stand for what `attr` describes.
    pub(crate) fn is_same(&self, node: &Node, attr: &Attr) -> bool {
        // Where only an unsettled version differs the node stays, and the next open drops its pages.
        let same_version =
            node.attr.version == attr.version || (node.attr.state() == attr.state() && !self.skips_opens());
        node.attr.kind == attr.kind && same_version
    }

    /// Has the next use of `path` ask the origin.
    pub(crate) fn distrust(&self, path: &Path) {
        self.catalog.outdate(path);
        let parent = path.parent().and_then(|parent| self.nodes.lock().at(parent).map(|(id, _)| id));
        if let Some((parent, name)) = parent.zip(path.file_name()) {
            let _ = self.stale.send(Stale::Name(parent, name.into()));
        }
    }

    fn show(&self, node: NodeId, attr: &Attr, trust: Duration) -> Stat {
        let least = if self.options.kernel_checks_permissions { PERMISSION_TRUST } else { Duration::ZERO };
        self.options.owners.stat(node, attr, trust.max(least))
    }
}

fn child(parent: &Path, name: &OsStr) -> Result<PathBuf> {
    if name.len() > NAME_BYTES_MAX { Err(Errno::NAMETOOLONG) } else { Ok(parent.join(name)) }
}
