//! A sorted map of short byte strings, packed into pages that spill from memory to the tier.
//!
//! A page is a run of entries, each giving its key as the length shared with the previous key and the rest.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, ControlFlow, Range};
use std::sync::Arc;

use forebay_tier::seal::Seal;
use forebay_tier::{Blob, Lifetime, Tier, Vault};

/// A page is split when it grows past this, and takes a slot of 4 KiB when it is spilled.
const PAGE_BYTES_MAX: usize = 4088;
const SLOT_BYTES: u64 = 4096;
const SLOTS_PER_RESERVATION: u64 = 256;

/// A spilled page could not be read back, so the map has been emptied.
#[derive(Debug, PartialEq, Eq)]
pub struct Forgotten;

enum Page {
    Resident(Box<[u8]>),
    Spilled { slot: u64, length: u16, salt: u64 },
}

/// The map.
pub struct Pages {
    /// By a key at or below all of the page's. The empty key always has a page.
    pages: BTreeMap<Box<[u8]>, Page>,
    /// The resident pages, in the order in which they will spill.
    resident: VecDeque<Box<[u8]>>,
    resident_bytes: usize,
    resident_bytes_max: usize,
    tier: Option<Arc<dyn Tier>>,
    spill: Option<Spill>,
}

struct Spill {
    vault: Arc<dyn Vault>,
    blob: Arc<dyn Blob>,
    slots: u64,
    free: Vec<u64>,
    writes: u64,
}

impl Pages {
    /// An empty map. With no tier, it all stays in memory.
    pub fn new(resident_bytes_max: usize, tier: Option<Arc<dyn Tier>>) -> Self {
        let pages = BTreeMap::from([(Box::default(), Page::Resident(Box::default()))]);
        Self { pages, resident: [Box::default()].into(), resident_bytes: 0, resident_bytes_max, tier, spill: None }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.resident_bytes_max, self.tier.take());
    }

    /// In memory and spilled.
    pub fn total_bytes(&self) -> u64 {
        let spilled = self.spill.as_ref().map_or(0, |spill| spill.slots - spill.free.len() as u64);
        self.resident_bytes as u64 + spilled * SLOT_BYTES
    }

    /// Whether memory is over its bound because there is nowhere to spill.
    pub(crate) fn is_overfull(&self) -> bool {
        self.resident_bytes > self.resident_bytes_max + 2 * PAGE_BYTES_MAX
    }

    /// What `decode` makes of a key's value.
    pub fn get<T>(&mut self, key: &[u8], decode: impl FnOnce(&[u8]) -> Option<T>) -> Result<Option<T>, Forgotten> {
        let (mut decode, mut found) = (Some(decode), None);
        self.scan(key, |other, value| {
            found = decode.take_if(|_| other == key).and_then(|decode| decode(value));
            ControlFlow::Break(())
        })?;
        Ok(found)
    }

    /// Shows `visit` each entry from `start` on, until it breaks.
    pub fn scan(
        &mut self,
        start: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>,
    ) -> Result<(), Forgotten> {
        let mut next = Some(self.page_of(start));
        while let Some(first) = next {
            if entries(self.load(&first)?, |key, value| if key < start { CONTINUE } else { visit(key, value) })
                .is_break()
            {
                break;
            }
            next = self.page_after(&first);
        }
        Ok(())
    }

    /// Sets `key` to what `change` makes of its present value, if anything.
    pub fn update(
        &mut self,
        key: &[u8],
        change: impl FnOnce(Option<&[u8]>) -> Option<Vec<u8>>,
    ) -> Result<(), Forgotten> {
        let first = self.page_of(key);
        let (mut change, mut writer) = (Some(change), Writer::default());
        let mut is_last = false;
        let _ = entries(self.load(&first)?, |other, value| {
            let new = change.take_if(|_| other >= key).and_then(|change| change((other == key).then_some(value)));
            new.as_ref().inspect(|new| writer.push(key, new));
            if other != key || new.is_none() {
                writer.push(other, value);
            }
            CONTINUE
        });
        if let Some(new) = change.and_then(|change| change(None)) {
            writer.push(key, &new);
            is_last = true;
        }
        self.store(first, writer.page, is_last);
        Ok(())
    }

    /// Removes the entries of these keys.
    pub fn remove(&mut self, keys: Range<&[u8]>) -> Result<(), Forgotten> {
        let mut next = Some(self.page_of(keys.start));
        while let Some(first) = next.filter(|first| **first < *keys.end) {
            let mut writer = Writer::default();
            let _ = entries(self.load(&first)?, |key, value| {
                if !keys.contains(&key) {
                    writer.push(key, value);
                }
                CONTINUE
            });
            next = self.page_after(&first);
            self.store(first, writer.page, false);
        }
        Ok(())
    }

    fn page_of(&self, key: &[u8]) -> Box<[u8]> {
        let below = self.pages.range::<[u8], _>((Bound::Unbounded, Bound::Included(key))).next_back();
        below.map_or_default(|(first, _)| first.clone())
    }

    fn page_after(&self, first: &[u8]) -> Option<Box<[u8]>> {
        self.pages.range::<[u8], _>((Bound::Excluded(first), Bound::Unbounded)).next().map(|(next, _)| next.clone())
    }

    fn load(&mut self, first: &[u8]) -> Result<&[u8], Forgotten> {
        self.spill_excess();
        if let (Some(&Page::Spilled { slot, length, salt }), Some(spill)) = (self.pages.get(first), &mut self.spill) {
            let (mut page, length) = (Vec::new(), length.into());
            let fill = |_, buffer: &mut [u8]| spill.blob.read_at(buffer, slot * SLOT_BYTES).is_ok();
            if !seal(salt, length).read(0..length, &mut page, fill) {
                self.clear();
                return Err(Forgotten);
            }
            spill.free.push(slot);
            self.put(first.into(), page);
        }
        match self.pages.get(first) {
            Some(Page::Resident(page)) => Ok(page),
            _ => Ok(&[]),
        }
    }

    /// A page that has just been `appended` to is left full when it splits, since listings mostly come sorted.
    fn store(&mut self, first: Box<[u8]>, page: Vec<u8>, appended: bool) {
        if page.len() <= PAGE_BYTES_MAX {
            return self.put(first, page);
        }
        let limit = if appended { PAGE_BYTES_MAX } else { PAGE_BYTES_MAX * 2 / 3 };
        let (mut first, mut writer) = (first, Writer::default());
        let _ = entries(&page, |key, value| {
            if !writer.page.is_empty() && writer.page.len() + key.len() + value.len() + HEADER_BYTES > limit {
                self.put(std::mem::replace(&mut first, key.into()), std::mem::take(&mut writer).page);
            }
            writer.push(key, value);
            CONTINUE
        });
        self.put(first, writer.page);
    }

    fn put(&mut self, first: Box<[u8]>, page: Vec<u8>) {
        self.resident_bytes += page.len();
        let old = match page.is_empty() && !first.is_empty() {
            true => self.pages.remove(&first),
            false => self.pages.insert(first.clone(), Page::Resident(page[..].into())),
        };
        match old {
            Some(Page::Resident(old)) => self.resident_bytes -= old.len(),
            _ => self.resident.push_back(first),
        }
        if self.resident.len() > 2 * self.pages.len() + 64 {
            let resident = self.pages.iter().filter(|(_, page)| matches!(page, Page::Resident(_)));
            self.resident = resident.map(|(first, _)| first.clone()).collect();
        }
    }

    fn spill_excess(&mut self) {
        while self.resident_bytes > self.resident_bytes_max {
            if self.spill.is_none() {
                self.spill = self.tier.as_deref().and_then(Spill::create);
            }
            let (Some(spill), Some(first)) = (&mut self.spill, self.resident.front()) else { return };
            // A page with one huge key does not fit a slot, and stays.
            if let Some(page) = self.pages.get_mut(first)
                && let Page::Resident(bytes) = page
                && (1..=PAGE_BYTES_MAX).contains(&bytes.len())
            {
                let Some(spilled) = spill.write(bytes) else { return };
                self.resident_bytes -= bytes.len();
                *page = spilled;
            }
            self.resident.pop_front();
        }
    }
}

impl Spill {
    fn create(tier: &dyn Tier) -> Option<Self> {
        let vault = tier.create_vault(Lifetime::Scratch).ok()?;
        Some(Self { blob: vault.open(0).ok()?, vault, slots: 0, free: Vec::new(), writes: 0 })
    }

    fn write(&mut self, page: &[u8]) -> Option<Page> {
        if self.free.is_empty() {
            let slots = self.slots + SLOTS_PER_RESERVATION;
            self.vault.reserve(slots * SLOT_BYTES).then_some(())?;
            self.free.extend((self.slots..slots).rev());
            self.slots = slots;
        }
        let slot = *self.free.last()?;
        self.writes += 1;
        seal(self.writes, page.len()).write(page, |sealed| self.blob.write_at(sealed, slot * SLOT_BYTES)).ok()?;
        self.free.pop();
        Some(Page::Spilled { slot, length: page.len() as u16, salt: self.writes })
    }
}

fn seal(salt: u64, plain_bytes: usize) -> Seal {
    Seal { page_bytes: PAGE_BYTES_MAX, salt, plain_bytes }
}

const CONTINUE: ControlFlow<()> = ControlFlow::Continue(());
/// Three 16-bit lengths: the shared key, the rest of the key, and the value.
const HEADER_BYTES: usize = 6;
/// The longest key or value.
pub(crate) const FIELD_BYTES_MAX: usize = u16::MAX as usize;

#[derive(Default)]
struct Writer {
    page: Vec<u8>,
    previous: Vec<u8>,
}

impl Writer {
    fn push(&mut self, key: &[u8], value: &[u8]) {
        let shared = key.iter().zip(&self.previous).take_while(|(ours, theirs)| ours == theirs).count();
        self.page.reserve(PAGE_BYTES_MAX.saturating_sub(self.page.len()));
        for length in [shared, key.len() - shared, value.len()] {
            self.page.extend((length as u16).to_le_bytes());
        }
        self.page.extend_from_slice(&key[shared..]);
        self.page.extend_from_slice(value);
        self.previous.truncate(shared);
        self.previous.extend_from_slice(&key[shared..]);
    }
}

fn entries(mut page: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> ControlFlow<()>) -> ControlFlow<()> {
    let mut key = Vec::with_capacity(256);
    while let Some((header, body)) = page.split_first_chunk::<HEADER_BYTES>() {
        let [shared, rest, value] = [0, 2, 4].map(|at| usize::from(u16::from_le_bytes([header[at], header[at + 1]])));
        key.truncate(shared);
        key.extend_from_slice(&body[..rest]);
        visit(&key, &body[rest..rest + value])?;
        page = &body[rest + value..];
    }
    CONTINUE
}

#[cfg(test)]
mod tests {
    use forebay_tier::DirectoryTier;

    use super::*;

    type Pair = (Vec<u8>, Vec<u8>);

    fn all(pages: &mut Pages, start: &[u8]) -> Result<Vec<Pair>, Forgotten> {
        let mut found = Vec::new();
        pages.scan(start, |key, value| {
            found.push((key.into(), value.into()));
            CONTINUE
        })?;
        Ok(found)
    }

    #[test]
    fn it_acts_as_a_sorted_map_while_it_spills_and_notices_damage() {
        let folder = tempfile::tempdir().unwrap();
        let tier = DirectoryTier::open(folder.path(), 16 << 20, |_| 0).unwrap();
        let (mut pages, mut model) = (Pages::new(10_000, Some(Arc::new(tier))), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..6000 {
            let key = format!("{}/{}", random.u8(..40), random.u16(..300)).into_bytes();
            if step % 500 == 499 {
                let end = [&key[..1], b"3"].concat();
                pages.remove(&key[..1]..&end).unwrap();
                model.retain(|other: &Vec<u8>, _| !(&key[..1]..&end[..]).contains(&&other[..]));
                assert_eq!(
                    all(&mut pages, &key).unwrap(),
                    model.clone().split_off(&key).into_iter().collect::<Vec<_>>()
                );
            } else {
                let value = random.bool().then(|| vec![step as u8; random.usize(..200)]);
                let check = |old: Option<&[u8]>| {
                    assert_eq!(old, model.get(&key).map(|old| &old[..]));
                    value.clone()
                };
                pages.update(&key, check).unwrap();
                value.map(|value| model.insert(key, value));
            }
            assert!(pages.resident_bytes < 10_000 + 3 * PAGE_BYTES_MAX);
        }
        assert!(pages.total_bytes() > 100_000);
        pages.spill.as_ref().unwrap().blob.write_at(&[std::io::IoSlice::new(&[0; 50_000])], 0).unwrap();
        assert_eq!(all(&mut pages, b""), Err(Forgotten));
        assert_eq!(all(&mut pages, b""), Ok(vec![]));
    }
}
