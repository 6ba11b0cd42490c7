//! A disk in memory for the tests of the collections, and tests of paging itself.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{
    Address, Disk, Extent, Pin, Sweep,
    fault::{self, Fault},
};
use crate::{
    base::{Error, ErrorKind, codec::Reader},
    value::{End, Hash, List, Object, Patch},
};

#[derive(Default)]
pub(crate) struct MemoryDisk {
    log: Mutex<Vec<u8>>,
    pub(crate) synced: AtomicU64,
    pub(crate) charged: AtomicIsize,
    reads: AtomicUsize,
    /// Nothing can be read without blocking.
    is_slow: AtomicBool,
    saves: Arc<()>,
}

impl Disk for MemoryDisk {
    fn saves(&self) -> &Arc<()> {
        &self.saves
    }

    fn read(&self, extent: Extent, may_block: bool) -> Result<Option<Vec<u8>>, Error> {
        self.reads.fetch_add(1, Relaxed);
        let bytes = self.log.lock()[extent.address as usize..][..extent.length as usize].to_vec();
        Ok((may_block || !self.is_slow.load(Relaxed)).then_some(bytes))
    }

    fn append(&self, nodes: &[u8]) -> Result<Address, Error> {
        let mut log = self.log.lock();
        log.extend_from_slice(nodes);
        Ok((log.len() - nodes.len()) as Address)
    }

    fn end(&self) -> Address {
        self.log.lock().len() as Address
    }

    fn synced(&self) -> Address {
        self.synced.load(Relaxed)
    }

    fn pin(&self, from: Address) -> Pin {
        Arc::new(from.into())
    }

    fn charge(&self, bytes: isize) {
        self.charged.fetch_add(bytes, Relaxed);
    }

    fn is_memory_short(&self) -> bool {
        false
    }
}

impl MemoryDisk {
    pub(crate) fn bind(self: &Arc<Self>, value: &mut impl Object) {
        let disk: Arc<dyn Disk> = self.clone();
        value.trees_mut().into_iter().flatten().for_each(|tree| tree.bind(&disk));
    }

    /// Does one of the things that the engine may do to a value between two commands.
    pub(crate) fn disturb<T: Object>(self: &Arc<Self>, value: &mut T, random: &mut fastrand::Rng) {
        self.bind(value);
        let (choice, sweep) = (random.u8(..60), &mut Sweep::over(random.usize(..40_000)));
        match choice {
            0 => save(&mut value.clone()),
            1 => self.synced.store(self.end(), Relaxed),
            2 => {
                let mut head = Vec::new();
                value.encode(&mut head);
                *value = T::decode(&mut Reader::new(&head)).unwrap();
                self.bind(value);
            }
            _ => {}
        }
        for tree in value.trees_mut().into_iter().flatten() {
            match choice {
                3 => _ = tree.move_old(random.u64(..=self.end()), sweep),
                4..30 => _ = tree.sweep(sweep).unwrap(),
                _ => {}
            }
        }
    }
}

fn save(value: &mut impl Object) {
    value.trees_mut().into_iter().flatten().for_each(|tree| tree.save().unwrap());
}

fn cold_list(elements: usize) -> (List, Arc<MemoryDisk>) {
    let (mut list, disk) = (List::default(), Arc::<MemoryDisk>::default());
    for number in 0..elements {
        list.push(End::Right, format!("{number:0100}").as_bytes(), &mut Patch::discarding());
    }
    disk.bind(&mut list);
    save(&mut list);
    (list, disk)
}

#[test]
fn a_command_costs_what_it_touches() {
    let (mut list, disk) = cold_list(20_000);
    let full = disk.end();
    assert_eq!(disk.charged.load(Relaxed), 0);
    list.set(12_345, b"new", &mut Patch::discarding());
    list.discard(End::Left, 10_000, &mut Patch::discarding());
    assert_eq!(*list.at(2345), *b"new");
    assert!(disk.reads.load(Relaxed) < 30 && disk.charged.load(Relaxed) < 40_000);
    save(&mut list);
    assert!(disk.end() - full < 20_000);

    let mut visited = 0;
    list.for_each(0..list.len(), |_| visited += 1);
    assert!(visited == 10_000 && disk.charged.load(Relaxed) < 100_000);
}

#[test]
fn saving_a_clone_spares_the_original_all_but_its_later_changes() {
    let (mut hash, disk, patch) = (Hash::default(), Arc::default(), &mut Patch::discarding());
    (0..5000u32).for_each(|number| _ = hash.set(&number.to_le_bytes(), &[7; 100], patch));
    MemoryDisk::bind(&disk, &mut hash);
    let mut clone = hash.clone();
    hash.set(b"later", b"", patch);
    save(&mut clone);
    let full = disk.end();
    save(&mut hash);
    assert!(disk.end() - full < 10_000);
    assert!(clone.get(b"later").is_none() && hash.get(b"later").is_some());
}

#[test]
fn moved_nodes_leave_the_old_log_unneeded() {
    let (mut list, disk) = cold_list(3000);
    let horizon = disk.end();
    let [Some(tree), _] = list.trees_mut() else { unreachable!() };
    while !tree.move_old(horizon, &mut Sweep::over(10_000)) {}
    tree.save().unwrap();
    assert_eq!(tree.oldest(), horizon);
    disk.log.lock()[..horizon as usize].fill(0);
    tree.verify();
}

#[test]
fn a_command_is_sent_away_only_until_its_first_change() {
    let (mut list, disk) = cold_list(3000);
    disk.is_slow.store(true, Relaxed);
    assert!(matches!(fault::catch(true, || list.at(0).len()), Err(Fault::Miss(_))));
    list.at(0);
    let both_ends =
        || [End::Left, End::Right].map(|it| list.discard(it, 1, &mut Patch::discarding()));
    assert!(fault::catch(true, both_ends).is_ok());
    assert_eq!(list.len(), 2998);
}

#[test]
fn damage_fails_only_what_reaches_it() {
    let (mut list, disk) = cold_list(3000);
    disk.log.lock()[50] ^= 1;
    let popped = fault::blocking(|| list.discard(End::Left, 1, &mut Patch::discarding()));
    assert_eq!(popped.unwrap_err().kind(), ErrorKind::Corrupt);
    assert!(list.len() == 3000 && list.at(2999).ends_with(b"2999"));
}
