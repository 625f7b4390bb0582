//! Blocks in a GPU's memory, for as long as this process lives. The driver is loaded only when such a tier is opened.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use parking_lot::Mutex;

use crate::index::{Change, Index, SEGMENT_BLOCKS, SegmentId, block_bit};
use crate::{BlockId, Displace, Lifetime, Ranking, Tier, Usage, Vault};

/// Memory that is reached by copying.
pub trait Device: Send + Sync + 'static {
    /// Bytes there, which are freed with it.
    type Buffer: Send + Sync;

    /// `None` if there is no room, or the device has failed.
    fn store(&self, bytes: &[u8]) -> Option<Self::Buffer>;

    /// Fills `out` from `offset` of a buffer, if that has so many bytes.
    fn load(&self, buffer: &Self::Buffer, offset: usize, out: &mut [u8]) -> bool;
}

/// The first NVIDIA GPU that this process may use.
pub struct Cuda(Arc<CudaStream>);

impl Cuda {
    /// Also gives how many of its bytes are free.
    pub fn open() -> io::Result<(Self, u64)> {
        #[allow(unsafe_code)]
        // SAFETY: it loads NVIDIA's driver, whose initializers we trust as any program that uses a GPU does.
        let has_driver = unsafe { cudarc::driver::sys::is_culib_present() };
        if !has_driver {
            return Err(io::Error::new(io::ErrorKind::NotFound, "this node has no NVIDIA driver (libcuda.so)"));
        }
        let failed = |error| io::Error::new(io::ErrorKind::NotFound, format!("this node has no GPU to use: {error}"));
        let context = CudaContext::new(0).map_err(failed)?;
        Ok((Self(context.default_stream()), context.mem_get_info().map_err(failed)?.0 as u64))
    }
}

impl Device for Cuda {
    type Buffer = CudaSlice<u8>;

    fn store(&self, bytes: &[u8]) -> Option<Self::Buffer> {
        self.0.clone_htod(bytes).ok().filter(|_| self.0.synchronize().is_ok())
    }

    fn load(&self, buffer: &Self::Buffer, offset: usize, out: &mut [u8]) -> bool {
        let part = buffer.try_slice(offset..offset + out.len());
        part.is_some_and(|part| self.0.memcpy_dtoh(&part, out).and_then(|()| self.0.synchronize()).is_ok())
    }
}

/// A [`Tier`] on a [`Device`]. Vaults stay in the node's own tier, since they must outlive the process.
pub struct GpuTier<D: Device = Cuda> {
    device: D,
    capacity_bytes: u64,
    local: Arc<dyn Tier>,
    held: Mutex<Held<D::Buffer>>,
}

struct Held<B> {
    index: Index,
    /// With their lengths.
    blocks: HashMap<BlockId, (Arc<B>, u32)>,
}

impl<B> Held<B> {
    /// Records what a segment now holds.
    fn recount(&mut self, id: SegmentId) {
        let mut contents = crate::index::Contents::default();
        for (block, (_, bytes)) in blocks_of(id).filter_map(|block| Some((block, self.blocks.get(&block)?))) {
            (contents.present, contents.bytes) = (contents.present | block_bit(block), contents.bytes + bytes);
        }
        self.index.apply(if contents.present == 0 { Change::Drop(id) } else { Change::Hold(id, contents) });
    }
}

fn blocks_of(id: SegmentId) -> impl Iterator<Item = BlockId> {
    (0..SEGMENT_BLOCKS).map(move |place| BlockId { object: id.object, index: id.number * SEGMENT_BLOCKS + place })
}

impl<D: Device> GpuTier<D> {
    /// An empty tier.
    pub fn new(device: D, capacity_bytes: u64, ranking: Ranking, local: Arc<dyn Tier>) -> Self {
        let held = Mutex::new(Held { index: Index::new(ranking), blocks: HashMap::new() });
        Self { device, capacity_bytes, local, held }
    }
}

impl<D: Device> Tier for GpuTier<D> {
    fn put(&self, block: BlockId, bytes: &[IoSlice<'_>], displace: Displace) -> bool {
        let (id, bytes) = (SegmentId::of(block), bytes.iter().map(|slice| &**slice).collect::<Vec<_>>().concat());
        let mut held = self.held.lock();
        while held.index.cached_bytes + bytes.len() as u64 > self.capacity_bytes {
            // Nothing here is left over from an earlier process.
            let victim = held.index.victims().map(|(victim, _)| victim).find(|victim| *victim != id);
            let Some(victim) = victim.filter(|_| displace == Displace::Anything) else { return false };
            blocks_of(victim).for_each(|block| drop(held.blocks.remove(&block)));
            held.recount(victim);
        }
        let Some(buffer) = self.device.store(&bytes) else { return false };
        held.blocks.insert(block, (Arc::new(buffer), bytes.len() as u32));
        held.recount(id);
        true
    }

    fn has_room(&self, bytes: u64, displace: Displace) -> bool {
        displace == Displace::Anything || self.usage().cached_bytes + bytes <= self.capacity_bytes
    }

    fn contains(&self, block: BlockId) -> bool {
        self.held.lock().blocks.contains_key(&block)
    }

    fn read(&self, block: BlockId, offset: usize, buffer: &mut [u8]) -> bool {
        let mut held = self.held.lock();
        let Some((stored, _)) = held.blocks.get(&block).cloned() else { return false };
        let starts_pass = offset == 0 && block.index.is_multiple_of(SEGMENT_BLOCKS);
        held.index.apply(Change::Use(SegmentId::of(block), starts_pass.into()));
        drop(held);
        self.device.load(&stored, offset, buffer)
    }

    fn discard(&self, block: BlockId) {
        let mut held = self.held.lock();
        held.blocks.remove(&block);
        held.recount(SegmentId::of(block));
    }

    fn leftovers_reused(&self) -> u64 {
        0
    }

    fn usage(&self) -> Usage {
        Usage {
            capacity_bytes: self.capacity_bytes,
            cached_bytes: self.held.lock().index.cached_bytes,
            pinned_bytes: 0,
        }
    }

    fn share_uses(&self) {}

    fn has_held_vault(&self, label: Option<u64>) -> bool {
        self.local.has_held_vault(label)
    }

    fn create_vault(&self, lifetime: Lifetime) -> io::Result<Arc<dyn Vault>> {
        self.local.create_vault(lifetime)
    }

    fn abandoned_vaults(&self, label: Option<u64>) -> io::Result<Vec<Arc<dyn Vault>>> {
        self.local.abandoned_vaults(label)
    }
}
