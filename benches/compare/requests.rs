//! Requests encoded ahead of time, so that the generator only copies bytes while it measures.

use std::{ops::Range, sync::LazyLock};

use fastrand::Rng;

use crate::{
    plan::{Order, Scene, Workload},
    support::{encode, split_words},
};

/// A workload's requests stop growing here, and are sent round and round.
const MAX_PREPARED_BYTES: usize = 512 << 20;
const FILL_CHUNK_BYTES: usize = 32 << 20;
const FILL_BATCH_BYTES: usize = 32 << 10;

/// Values are cut from this, so that a server that compresses gains nothing.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 16 << 20];
    Rng::with_seed(1).fill(&mut noise);
    noise
});

/// Pipelines, ready to be written.
#[derive(Default)]
pub struct Requests {
    bytes: Vec<u8>,
    pub batches: Vec<Batch>,
}

pub struct Batch {
    bytes: Range<usize>,
    pub commands: usize,
}

impl Requests {
    pub fn bytes(&self, batch: &Batch) -> &[u8] {
        &self.bytes[batch.bytes.clone()]
    }

    pub fn for_workload(scene: &Scene, workload: &Workload) -> Self {
        let mut writer = Writer::new(scene, &workload.send);
        let mut requests = Self::default();
        let mut keys = KeyPicker::new(workload.order, scene.keys);
        let mut remaining = match workload.order {
            Order::Sequential => scene.keys,
            _ => (2 * scene.keys * scene.elements).clamp(1000, (2 * scene.keys).max(2_000_000)),
        };
        while remaining > 0 && requests.bytes.len() < MAX_PREPARED_BYTES {
            let turns = remaining.min(workload.pipeline.div_ceil(workload.send.len()) as u64);
            for _ in 0..turns {
                let element = writer.rng.u64(..scene.elements);
                writer.write(&mut requests.bytes, keys.next(), element);
            }
            requests.end_batch(turns as usize * workload.send.len());
            remaining -= turns;
        }
        requests
    }

    /// The scene's data, a chunk at a time.
    pub fn to_fill(scene: &Scene) -> impl Iterator<Item = Self> {
        let mut writer = Writer::new(scene, &scene.fill);
        let mut turns = 0..if scene.fill.is_empty() { 0 } else { scene.keys * scene.elements };
        std::iter::from_fn(move || {
            let mut requests = Self::default();
            while !turns.is_empty() && requests.bytes.len() < FILL_CHUNK_BYTES {
                let (full, mut commands) = (requests.bytes.len() + FILL_BATCH_BYTES, 0);
                while requests.bytes.len() < full
                    && let Some(turn) = turns.next()
                {
                    let key = scatter(turn / scene.elements, scene.keys);
                    writer.write(&mut requests.bytes, key, turn % scene.elements);
                    commands += scene.fill.len();
                }
                requests.end_batch(commands);
            }
            (!requests.batches.is_empty()).then_some(requests)
        })
    }

    fn end_batch(&mut self, commands: usize) {
        let start = self.batches.last().map_or(0, |batch| batch.bytes.end);
        self.batches.push(Batch { bytes: start..self.bytes.len(), commands });
    }
}

/// A permutation of `0..count`, lest a sorted store see its keys in order or its hot ones together.
fn scatter(index: u64, count: u64) -> u64 {
    const LARGE_PRIME: u64 = 2_654_435_761;
    index * LARGE_PRIME % count
}

pub struct KeyPicker {
    order: Order,
    count: u64,
    picked: u64,
    rng: Rng,
}

impl KeyPicker {
    pub fn new(order: Order, count: u64) -> Self {
        Self { order, count, picked: 0, rng: Rng::with_seed(2) }
    }

    pub fn next(&mut self) -> u64 {
        self.picked += 1;
        match self.order {
            Order::Uniform => self.rng.u64(..self.count),
            Order::Sequential => self.picked % self.count,
            Order::Zipf => {
                // The inverse of the continuous distribution, with YCSB's exponent of 0.99.
                const POWER: f64 = 1.0 - 0.99;
                let span = (self.count as f64 + 1.0).powf(POWER) - 1.0;
                let rank = (self.rng.f64() * span + 1.0).powf(1.0 / POWER) as u64 - 1;
                scatter(scatter(rank, self.count), self.count)
            }
        }
    }
}

pub const KEY_BYTES: usize = 16;

pub fn write_key(out: &mut Vec<u8>, number: u64) {
    out.extend_from_slice(b"key:");
    out.extend_from_slice(&itoa::Buffer::new().format(1_000_000_000_000 + number).as_bytes()[1..]);
}

/// A customer and as many orders as fit, in exactly `bytes` of JSON. It takes at least 200.
fn write_document(out: &mut Vec<u8>, bytes: usize, rng: &mut Rng) {
    let word = |rng: &mut Rng, length| (0..length).map(|_| rng.lowercase()).collect::<String>();
    let (id, name, city) = (rng.u32(100_000..1_000_000), word(rng, 10), word(rng, 8));
    let mut text = format!(
        r#"{{"id":{id},"name":"{name}","visits":1,"address":{{"city":"{city}","zip":"10115"}},"orders":["#
    );
    while text.len() + 90 < bytes {
        let (sku, price, quantity) = (word(rng, 8), rng.u16(1000..10_000), rng.u8(1..10));
        let price = f64::from(price) / 100.0;
        text += &format!(
            r#"{{"sku":"{sku}","price":{price},"quantity":{quantity},"paid":true,"tags":["new"]}},"#
        );
    }
    text = format!(r#"{}],"note":""#, text.trim_end_matches(','));
    text += &word(rng, bytes - text.len() - 2);
    out.extend(text.bytes().chain(*b"\"}"));
}

enum Piece {
    Text(Vec<u8>),
    Key,
    OtherKey,
    AbsentKey,
    Element,
    Value,
    Document,
    Below(u64),
}

/// Fills in the placeholders of some command lines.
struct Writer<'a> {
    scene: &'a Scene,
    commands: Vec<Vec<Vec<Piece>>>,
    words: Vec<Vec<u8>>,
    rng: Rng,
}

impl<'a> Writer<'a> {
    fn new(scene: &'a Scene, lines: &[String]) -> Self {
        let piece = |(index, text): (usize, &[u8])| match (index % 2, text) {
            (0, _) => Piece::Text(text.to_vec()),
            (_, b"key") => Piece::Key,
            (_, b"other") => Piece::OtherKey,
            (_, b"absent") => Piece::AbsentKey,
            (_, b"element") => Piece::Element,
            (_, b"value") => Piece::Value,
            (_, b"document") => Piece::Document,
            (_, b"tag") => Piece::Text(b"{tag}".to_vec()),
            (_, b"sha") => {
                let script = scene.script.as_ref().expect("{sha} needs a script");
                Piece::Text(sha1_smol::Sha1::from(script).digest().to_string().into())
            }
            _ => Piece::Below(String::from_utf8_lossy(text).parse().expect("a known placeholder")),
        };
        let word = |word: &Vec<u8>| {
            word.split(|byte| b"{}".contains(byte)).enumerate().map(piece).collect()
        };
        let commands: Vec<Vec<_>> =
            lines.iter().map(|line| split_words(line).iter().map(word).collect()).collect();
        let words = vec![Vec::new(); commands.iter().map(Vec::len).max().unwrap_or(0)];
        Self { scene, commands, words, rng: Rng::with_seed(3) }
    }

    fn write(&mut self, out: &mut Vec<u8>, key: u64, element: u64) {
        let Self { scene, commands, words, rng } = self;
        let mut digits = itoa::Buffer::new();
        for command in commands {
            for (pieces, word) in command.iter().zip(words.iter_mut()) {
                word.clear();
                for piece in pieces {
                    match piece {
                        Piece::Text(text) => word.extend_from_slice(text),
                        Piece::Key => write_key(word, key),
                        Piece::OtherKey => write_key(word, rng.u64(..scene.keys)),
                        Piece::AbsentKey => {
                            // Between real keys, where a sorted store cannot rule it out by range.
                            write_key(word, key);
                            word.push(rng.alphanumeric() as u8);
                        }
                        Piece::Element => word.extend(digits.format(element).bytes()),
                        Piece::Below(end) => word.extend(digits.format(rng.u64(..*end)).bytes()),
                        Piece::Document => write_document(word, scene.value_bytes, rng),
                        Piece::Value => {
                            let start = rng.usize(..NOISE.len() - scene.value_bytes);
                            word.extend_from_slice(&NOISE[start..][..scene.value_bytes]);
                        }
                    }
                }
            }
            encode(out, &words[..command.len()]);
        }
    }
}
