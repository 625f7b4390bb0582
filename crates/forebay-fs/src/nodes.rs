//! The nodes that the kernel knows, and the paths that lead to them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use forebay_cache::CachedFile;
use forebay_origin::{Attr, Kind};

use crate::{Errno, Result};

/// A file or directory, and its inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    /// The origin's root.
    pub const ROOT: Self = Self(1);

    /// The number that a file gets unless it is taken. It is the same at each mount, as tools like git expect.
    pub(crate) fn natural(path: &Path, attr: &Attr) -> Self {
        let seed = twox_hash::XxHash3_64::oneshot(attr.state());
        Self(twox_hash::XxHash3_64::oneshot_with_seed(seed, path.as_os_str().as_bytes()) >> 2 | 1 << 62)
    }
}

/// A path that orders as bytes, so that a tree's paths lie together.
type Key = Arc<OsStr>;

pub(crate) struct Node {
    /// The latest name that led here. Empty for the root.
    key: Key,
    /// Other hard links that the kernel knows.
    other_keys: Vec<Key>,
    references: u64,
    pub attr: Attr,
    /// Made at the first read.
    pub file: Option<Arc<CachedFile>>,
    /// Since when the kernel may reach this node by a name from a listing, which no lookup has checked.
    pub listed: Option<Instant>,
    /// Whether the kernel's pages may be of a state that the timestamps could not tell from this one.
    pub pages_doubtful: bool,
    /// Whether the origin is known to let us read it.
    pub readable: bool,
}

impl Node {
    pub fn path(&self) -> &Path {
        Path::new(&self.key)
    }
}

pub(crate) struct Nodes {
    by_id: HashMap<NodeId, Node>,
    by_path: BTreeMap<Key, NodeId>,
    /// The files that have several names, by their inode at the origin.
    by_inode: HashMap<u64, NodeId>,
    pub was_used: bool,
}

fn shared_inode(attr: &Attr) -> Option<u64> {
    attr.ownership.filter(|ownership| ownership.links > 1 && attr.kind != Kind::Directory).map(|it| it.inode)
}

impl Nodes {
    pub fn new(root: Attr) -> Self {
        let mut nodes =
            Self { by_id: HashMap::new(), by_path: BTreeMap::new(), by_inode: HashMap::new(), was_used: false };
        nodes.insert(NodeId::ROOT, Path::new(""), root);
        nodes
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&mut self, id: NodeId) -> Result<&mut Node> {
        self.by_id.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn at(&self, path: &Path) -> Option<(NodeId, &Node)> {
        let id = *self.by_path.get(path.as_os_str())?;
        Some((id, self.by_id.get(&id)?))
    }

    /// The node for what is at `path`, with one more reference: the one there was, if it `is_same`, or a new one.
    pub fn refer(&mut self, path: &Path, attr: &Attr, is_same: impl Fn(&Node) -> bool) -> NodeId {
        let by_inode = shared_inode(attr).and_then(|inode| self.by_inode.get(&inode));
        let mut candidates = self.by_path.get(path.as_os_str()).into_iter().chain(by_inode).copied();
        let Some(id) = candidates.find(|id| self.by_id.get(id).is_some_and(&is_same)) else {
            self.unname(path);
            let mut id = NodeId::natural(path, attr);
            while self.by_id.contains_key(&id) {
                id.0 += 1;
            }
            self.insert(id, path, attr.clone());
            return id;
        };
        self.name(id, path);
        self.by_id.entry(id).and_modify(|node| node.references += 1);
        id
    }

    pub fn forget(&mut self, id: NodeId, references: u64) {
        let Some(node) = self.by_id.get_mut(&id).filter(|_| id != NodeId::ROOT) else { return };
        node.references = node.references.saturating_sub(references);
        if node.references == 0
            && let Some(node) = self.by_id.remove(&id)
        {
            for key in node.other_keys.iter().chain([&node.key]) {
                if self.by_path.get(key) == Some(&id) {
                    self.by_path.remove(key);
                }
            }
            if let Some(inode) = node.attr.ownership.map(|it| it.inode).filter(|it| self.by_inode.get(it) == Some(&id))
            {
                self.by_inode.remove(&inode);
            }
        }
    }

    /// Makes `path` lead to a node.
    pub fn name(&mut self, id: NodeId, path: &Path) {
        if self.by_path.get(path.as_os_str()) == Some(&id) {
            return;
        }
        self.unname(path);
        let Some(node) = self.by_id.get_mut(&id) else { return };
        let earlier = std::mem::replace(&mut node.key, path.as_os_str().into());
        if self.by_path.get(&earlier) == Some(&id) {
            node.other_keys.push(earlier);
        }
        self.by_path.insert(node.key.clone(), id);
    }

    /// Makes `path` lead nowhere. A node with no other name still remembers this one, where its version was.
    pub fn unname(&mut self, path: &Path) -> Option<NodeId> {
        let id = self.by_path.remove(path.as_os_str())?;
        let node = self.by_id.get_mut(&id)?;
        node.other_keys.retain(|key| **key != *path);
        if *node.key == *path
            && let Some(other) = node.other_keys.pop()
        {
            node.key = other;
        }
        Some(id)
    }

    fn insert(&mut self, id: NodeId, path: &Path, attr: Attr) {
        let key = Key::from(path.as_os_str());
        self.by_path.insert(key.clone(), id);
        self.by_inode.extend(shared_inode(&attr).map(|inode| (inode, id)));
        let (other_keys, file, listed, pages_doubtful, readable) = Default::default();
        self.by_id.insert(id, Node { key, other_keys, references: 1, attr, file, listed, pages_doubtful, readable });
    }
}
