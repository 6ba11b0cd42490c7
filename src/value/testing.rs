//! What the tests of the collections share.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use fastrand::Rng;

use super::{Object, Patch, operations, paging::tests::MemoryDisk};
use crate::base::codec::Reader;

/// A generator whose seed a failing test shows.
pub(crate) fn seeded() -> Rng {
    let seed = std::env::var("SEAWALL_SEED").map_or(fastrand::u64(..), |it| it.parse().unwrap());
    println!("SEAWALL_SEED={seed}");
    Rng::with_seed(seed)
}

/// An element from every size class of the packed form, with repeats.
pub(crate) fn element(random: &mut Rng) -> Vec<u8> {
    match random.u8(..8) {
        0 | 1 => random.i64(-3..200).to_string().into(),
        2 => (random.choice([i64::MIN, i64::MAX]).unwrap() >> random.u8(..64)).to_string().into(),
        3 => random.choice(["", "-0", "01", "+1", "9223372036854775808"]).unwrap().into(),
        4 => vec![random.u8(254..); random.choice([118, 119, 126, 127, 128, 300]).unwrap()],
        _ => format!("member:{}", random.u8(..100)).into(),
    }
}

/// Makes `rounds` changes to a new value, and checks that two copies which only get their patches
/// end up the same. One is now and then stored and read back. The other is paged.
pub(crate) fn check_changes<T: Object + Default>(
    rounds: usize,
    mut change: impl FnMut(&mut T, &mut Rng, &mut Patch<'_>),
) -> T {
    let (mut value, mut copy, mut paged) = (T::default(), T::default(), T::default());
    let (disk, mut random) = (Arc::<MemoryDisk>::default(), seeded());
    for round in 0..rounds {
        let mut patch = Vec::new();
        // The values change places, so that reading is checked on the paged one too.
        let [leader, follower] =
            if round % 2 == 0 { [&mut value, &mut paged] } else { [&mut paged, &mut value] };
        change(leader, &mut random, &mut Patch::writing_to(&mut patch));
        for follower in [follower, &mut copy] {
            operations(&patch).for_each(|operation| follower.replay(operation.unwrap()).unwrap());
        }
        disk.disturb(&mut paged, &mut random);
        if round % 97 == 0 {
            copy = T::decode(&mut Reader::new(&encoded(&copy))).unwrap();
        }
    }
    assert!(encoded(&copy) == encoded(&value) && copy.encoding() == value.encoding());
    assert_eq!(paged.encoding(), value.encoding());
    drop(paged);
    assert_eq!(disk.charged.load(Relaxed), 0);
    value
}

fn encoded(value: &impl Object) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    bytes
}
