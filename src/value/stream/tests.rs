use std::collections::BTreeMap;

use super::*;
use crate::value::{operations, paging::tests::MemoryDisk, testing::seeded};

type Model = BTreeMap<StreamId, Vec<(Vec<u8>, Vec<u8>)>>;

fn encoded(stream: &Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.encode(&mut bytes);
    bytes
}

fn id(ms: u64) -> StreamId {
    StreamId { ms, seq: 0 }
}

fn change(stream: &mut Stream, model: &mut Model, rng: &mut fastrand::Rng, patch: &mut Patch<'_>) {
    let last = stream.history().last_id;
    let some_id = id(rng.u64(last.ms.saturating_sub(60)..=last.ms));
    let (group, consumer, now) = ([rng.u8(0..2)], [rng.u8(0..3)], rng.u64(1..50));
    match rng.u8(0..24) {
        0..12 => {
            let field = |_| (vec![rng.u8(0..8) / 7], vec![7; rng.usize(0..12).pow(3)]);
            let fields: Vec<_> = (0..1 + now / 40).map(field).collect();
            stream.append(id(last.ms + 1), fields.iter().map(|(n, v)| (&n[..], &v[..])), patch);
            stream.note_token(&consumer, &[now as u8], id(last.ms + 1), patch);
            model.insert(id(last.ms + 1), fields);
        }
        12 | 13 => assert_eq!(stream.delete(some_id, patch), model.remove(&some_id).is_some()),
        14 => {
            let threshold = [Threshold::MaxLen(rng.usize(0..80)), Threshold::MinId(some_id)];
            let references = [References::Keep, References::Delete, References::Respect];
            let exact = Trim::exact(threshold[rng.usize(0..2)], references[rng.usize(0..3)]);
            let before = model.len();
            let removed = stream.trim(Trim { approximate: rng.bool(), ..exact }, patch);
            model.retain(|id, _| stream.entries().get(*id).is_some());
            assert_eq!(model.len(), before - removed);
        }
        15 => _ = stream.create_group(&group, some_id, None, patch),
        16 if now < 5 => _ = stream.destroy_group(&group, patch),
        choice => {
            stream.edit_group(&group, patch, |edit| {
                edit.see(&consumer, now);
                match choice {
                    16 => _ = edit.remove_consumer(&consumer),
                    17 => edit.release(some_id, now),
                    18 => edit.assign(&consumer, some_id, Delivery::after(3, now)),
                    19 => edit.redeliver(&consumer, some_id, Delivery::after(0, now)),
                    20 => _ = edit.acknowledge(some_id),
                    _ => _ = edit.read_new(rng.bool().then_some(&consumer), now, 9, |_| {}),
                }
                assert_eq!(edit.longest_idle_first().count(), edit.group().pending().len());
            });
        }
    }
}

#[test]
fn random_changes_agree_with_a_map_and_replay_to_the_same_bytes() {
    let rng = &mut seeded();
    let mut stream = Stream::new(StreamSettings { block_entries: 10, ..StreamSettings::default() });
    let (mut replica, mut model) = (stream.clone(), Model::new());
    let (mut paged, disk) = (stream.clone(), std::sync::Arc::<MemoryDisk>::default());
    for _ in 0..300 {
        let mut patch = Vec::new();
        for _ in 0..10 {
            change(&mut stream, &mut model, rng, &mut Patch::writing_to(&mut patch));
        }
        replica = Stream::decode(&mut Reader::new(&encoded(&replica))).unwrap();
        operations(&patch).for_each(|operation| replica.replay(operation.unwrap()).unwrap());
        assert_eq!(encoded(&replica), encoded(&stream));
        for operation in operations(&patch) {
            paged.replay(operation.unwrap()).unwrap();
            disk.disturb(&mut paged, rng);
        }
        assert_eq!(paged.entries().block_count(), stream.entries().block_count());

        let middle = id(stream.history().last_id.ms.saturating_sub(rng.u64(0..50)));
        let owned = |entry: Entry<'_>| {
            (entry.id, entry.fields().map(|(n, v)| (n.to_vec(), v.to_vec())).collect::<Vec<_>>())
        };
        let cloned = |(id, fields): (&StreamId, &Vec<_>)| (*id, fields.clone());
        let entries = if rng.bool() { stream.entries() } else { paged.entries() };
        assert!(entries.since(middle).map(owned).eq(model.range(middle..).map(cloned)));
        assert!(entries.back_from(middle).map(owned).eq(model.range(..=middle).rev().map(cloned)));
        assert_eq!(entries.last_id(), model.keys().next_back().copied());
        assert_eq!(entries.len(), model.len());
    }
    let bytes = encoded(&stream);
    let mut cuts = (0..bytes.len()).step_by(97);
    assert!(cuts.all(|cut| Stream::decode(&mut Reader::new(&bytes[..cut])).is_err()));
}

#[test]
fn approximate_trimming_removes_whole_blocks_within_its_limit() {
    let (mut stream, patch) = (Stream::default(), &mut Patch::discarding());
    (1..=1000).for_each(|ms| stream.append(id(ms), [(&b"f"[..], &b"v"[..])].into_iter(), patch));
    let trim = Trim { approximate: true, ..Trim::exact(Threshold::MaxLen(450), References::Keep) };
    assert_eq!(stream.trim(Trim { limit: 250, ..trim }, patch), 200);
    assert_eq!(stream.trim(trim, patch), 300);
    assert_eq!(stream.trim(Trim { approximate: false, ..trim }, patch), 50);
    assert_eq!(stream.entries().first_id(), Some(id(551)));
}
