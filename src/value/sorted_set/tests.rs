use super::*;
use crate::value::{
    operations,
    paging::tests::MemoryDisk,
    testing::{element, seeded},
};

type Model = Vec<(f64, Vec<u8>)>;

fn listed(set: &SortedSet, ranks: Range<usize>, descending: bool) -> Model {
    let mut items = Model::new();
    set.for_each(ranks, descending, |member, score| items.push((score, member.to_vec())));
    items
}

fn follows_a_sorted_vector(encoding: &str, mut member: impl FnMut(&mut fastrand::Rng) -> Vec<u8>) {
    let mut random = seeded();
    let (mut set, mut replica, mut model) =
        (SortedSet::default(), SortedSet::default(), Model::new());
    let disk = std::sync::Arc::<MemoryDisk>::default();
    for step in 0..6000 {
        disk.disturb(&mut set, &mut random);
        let mut recorded = Vec::new();
        let patch = &mut Patch::writing_to(&mut recorded);
        let member = member(&mut random);
        let score = [random.i8(-3..3).into(), random.f64(), f64::INFINITY, 12.0][random.usize(..4)];
        let rank = model.iter().position(|item| item.1 == member);
        let old = rank.map(|rank| model[rank].0);
        assert_eq!(set.rank(&member), rank.zip(old));
        let start = random.usize(..=model.len());
        let ranks = start..model.len().min(start + random.usize(..20));
        // It grows and shrinks in turn, so that nodes split and join at every level.
        match random.usize(..if step % 2000 < 1500 { 100 } else { 8 }) {
            0 => {
                set.remove_ranks(ranks.clone(), patch);
                model.drain(ranks);
            }
            1..6 => assert_eq!(set.remove(&member, patch), rank.map(|r| model.remove(r)).is_some()),
            _ => {
                assert_eq!(listed(&set, ranks.clone(), false), model[ranks.clone()]);
                assert!(listed(&set, ranks.clone(), true).iter().eq(model[ranks].iter().rev()));
                assert_eq!(set.insert(&member, score, patch), old);
                rank.map(|rank| model.remove(rank));
                let item = (score, member);
                model.insert(model.partition_point(|other| *other < item), item);
            }
        }
        assert_eq!(set.count_scores(|s| s <= score), model.partition_point(|item| item.0 <= score));
        operations(&recorded).for_each(|operation| replica.replay(operation.unwrap()).unwrap());
        if step % 200 == 0 {
            let mut encoded = Vec::new();
            replica.encode(&mut encoded);
            replica = SortedSet::decode(&mut Reader::new(&encoded)).unwrap();
            assert_eq!(listed(&replica, 0..replica.len(), false), model);
            assert_eq!(replica.encoding(), set.encoding());
        }
    }
    assert_eq!(set.encoding(), encoding);
}

#[test]
fn the_small_form_follows_a_sorted_vector() {
    follows_a_sorted_vector("listpack", |random| random.i8(-50..50).to_string().into());
}

#[test]
fn the_large_form_follows_a_sorted_vector() {
    follows_a_sorted_vector("skiplist", |random| [element(random), vec![random.u8(..4)]].concat());
}
