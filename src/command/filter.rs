//! RedisBloom's `BF` and `CF` commands, on Seawall's own filters.

use std::ops::RangeInclusive;

use crate::{
    base::{
        codec::Reader,
        number::{parse_float, parse_int},
    },
    engine::{Event, Ttl, Tx, TxError},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Outcome},
    value::{
        Object, Patch, Variant,
        filter::{BloomFilter, DeletableFilter, FilterSettings, MAX_BYTES, Refusal, ScalingFilter},
    },
};

#[rustfmt::skip]
pub(super) static BLOOM: Family = Family::new("bf", Acl::BLOOM, &[
    Command::new("bf.reserve", AtLeast(4), bf_reserve).key(Access::Insert).grows()
        .docs("1.0.0", "O(capacity)", "key error_rate capacity [EXPANSION expansion] [NONSCALING]", "Makes an empty Bloom filter."),
    Command::new("bf.add", Exactly(3), |tx, args, reply| Insertion::<1>::ONE.run(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers)", "key item", "Adds an item, and says whether it seemed new."),
    Command::new("bf.madd", AtLeast(3), |tx, args, reply| Insertion::<1>::MANY.run(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers) an item", "key item [item ...]", "Adds items, and says of each whether it seemed new."),
    Command::new("bf.insert", AtLeast(4), |tx, args, reply| Insertion::<1>::MANY.with_options(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers) an item", "key [CAPACITY capacity] [ERROR error] [EXPANSION expansion] [NOCREATE] [NONSCALING] ITEMS item [item ...]", "Adds items, first making the filter as described if need be."),
    Command::new("bf.exists", Exactly(3), exists::<1>).key(Access::Read).reads().fast()
        .docs("1.0.0", "O(layers)", "key item", "Says whether an item may have been added."),
    Command::new("bf.mexists", AtLeast(3), mexists::<1>).key(Access::Read).reads().fast()
        .docs("1.0.0", "O(layers) an item", "key item [item ...]", "Says of each item whether it may have been added."),
    Command::new("bf.card", Exactly(2), bf_card).key(Access::Inspect).reads().fast()
        .docs("2.4.4", "O(1)", "key", "Counts the items that seemed new when added."),
    Command::new("bf.info", AtLeast(2), bf_info).key(Access::Inspect).reads().fast()
        .docs("1.0.0", "O(layers)", "key [CAPACITY|SIZE|FILTERS|ITEMS|EXPANSION]", "Describes a Bloom filter."),
    Command::new("bf.scandump", Exactly(3), scandump::<1>).key(Access::Read).reads()
        .docs("1.0.0", "O(chunk)", "key iterator", "Returns a Bloom filter a chunk at a time."),
    Command::new("bf.loadchunk", Exactly(4), loadchunk::<1>).key(Access::Insert).grows()
        .docs("1.0.0", "O(chunk)", "key iterator data", "Restores a chunk from BF.SCANDUMP."),
]);

#[rustfmt::skip]
pub(super) static CUCKOO: Family = Family::new("cf", Acl::CUCKOO, &[
    Command::new("cf.reserve", AtLeast(3), cf_reserve).key(Access::Insert).grows()
        .docs("1.0.0", "O(capacity)", "key capacity [BUCKETSIZE bucketsize] [MAXITERATIONS maxiterations] [EXPANSION expansion]", "Makes an empty filter that items can be deleted from."),
    Command::new("cf.add", Exactly(3), |tx, args, reply| Insertion::<4>::ONE.again().run(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers)", "key item", "Adds one more copy of an item."),
    Command::new("cf.addnx", Exactly(3), |tx, args, reply| Insertion::<4>::ONE.run(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers)", "key item", "Adds an item unless it seems to be there."),
    Command::new("cf.insert", AtLeast(4), |tx, args, reply| Insertion::<4>::MANY.again().with_options(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers) an item", "key [CAPACITY capacity] [NOCREATE] ITEMS item [item ...]", "Adds one more copy of each item."),
    Command::new("cf.insertnx", AtLeast(4), |tx, args, reply| Insertion::<4>::MANY.with_options(tx, args, reply)).key(Access::Insert).grows()
        .docs("1.0.0", "O(layers) an item", "key [CAPACITY capacity] [NOCREATE] ITEMS item [item ...]", "Adds the items that do not seem to be there."),
    Command::new("cf.exists", Exactly(3), exists::<4>).key(Access::Read).reads().fast()
        .docs("1.0.0", "O(layers)", "key item", "Says whether an item may be there."),
    Command::new("cf.mexists", AtLeast(3), mexists::<4>).key(Access::Read).reads().fast()
        .docs("1.0.0", "O(layers) an item", "key item [item ...]", "Says of each item whether it may be there."),
    Command::new("cf.count", Exactly(3), cf_count).key(Access::Read).reads().fast()
        .docs("1.0.0", "O(layers)", "key item", "Estimates the copies of an item."),
    Command::new("cf.del", Exactly(3), cf_del).key(Access::Remove).writes().fast()
        .docs("1.0.0", "O(layers)", "key item", "Deletes one copy of an item that was added."),
    Command::new("cf.compact", Exactly(2), cf_compact).key(Access::Remove).writes().fast()
        .docs("1.0.0", "O(layers)", "key", "Frees the layers that deletions have emptied."),
    Command::new("cf.info", Exactly(2), cf_info).key(Access::Inspect).reads().fast()
        .docs("1.0.0", "O(1)", "key", "Describes a filter with deletes."),
    Command::new("cf.scandump", Exactly(3), scandump::<4>).key(Access::Read).reads()
        .docs("1.0.0", "O(chunk)", "key iterator", "Returns a filter with deletes a chunk at a time."),
    Command::new("cf.loadchunk", Exactly(4), loadchunk::<4>).key(Access::Insert).grows()
        .docs("1.0.0", "O(chunk)", "key iterator data", "Restores a chunk from CF.SCANDUMP."),
]);

const BLOOM_DEFAULTS: FilterSettings =
    FilterSettings { false_positive: 0.01, capacity: 100, expansion: 2, cuckoo_tuning: (2, 20) };
const CUCKOO_DEFAULTS: FilterSettings =
    FilterSettings { capacity: 1024, expansion: 1, ..BLOOM_DEFAULTS };
const MAX_CAPACITY: i64 = 1 << 30;
const EXPANSIONS: RangeInclusive<i64> = 0..=32_768;
const DUMP_CHUNK_BYTES: usize = 1 << 20;

// RedisBloom's messages do not all start with a code.
fn refusal(message: impl Into<std::borrow::Cow<'static, str>>) -> CommandError {
    CommandError::coded(message)
}

fn not_found() -> CommandError {
    CommandError::err("not found")
}

/// A filter is wholly in memory while in use, and is copied once when it is stored.
fn max_filter_bytes(tx: &Tx<'_>) -> usize {
    const ALWAYS_ALLOWED: u64 = 16 << 20;
    (tx.engine().memory.budget() / 4).clamp(ALWAYS_ALLOWED, MAX_BYTES as u64) as usize
}

/// An integer. `unreadable` is the message for other text, and `subject` starts that for one
/// outside `range`.
fn ranged(
    args: &mut Args<'_>,
    range: RangeInclusive<i64>,
    unreadable: &'static str,
    subject: &str,
) -> Result<i64, CommandError> {
    let int = parse_int(args.bytes()?).ok_or(refusal(unreadable))?;
    let (least, most) = (range.start(), range.end());
    let outside = || refusal(format!("{subject} must be in the range [{least}, {most}]"));
    range.contains(&int).then_some(int).ok_or_else(outside)
}

/// Rates above a quarter count as a quarter.
fn usable_rate(rate: f64) -> Option<f64> {
    (rate > 0.0 && rate < 1.0).then_some(rate.min(0.25))
}

fn create<const BITS: u32>(
    tx: &Tx<'_>,
    settings: FilterSettings,
) -> Result<ScalingFilter<BITS>, CommandError> {
    let filter = ScalingFilter::new(settings, max_filter_bytes(tx));
    filter.or(Err(CommandError::err("Insufficient memory to create filter")))
}

/// Stores what `make` gives under a key that must be free.
fn reserve<T: Variant>(
    tx: &mut Tx<'_>,
    key: &[u8],
    reply: &mut Reply,
    make: impl FnOnce(&Tx<'_>) -> Result<T, CommandError>,
) -> Outcome {
    if tx.read::<T>(key)?.is_some() {
        return Err(CommandError::err("item exists"));
    }
    tx.put(key, make(tx)?, Ttl::Keep, Event::SILENT)?;
    reply.ok();
    Ok(())
}

fn bf_reserve(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, rate) = (args.key()?, parse_float(args.bytes()?));
    let false_positive = usable_rate(rate.ok_or(CommandError::err("bad error rate"))?)
        .ok_or(CommandError::err("error rate must be in the range (0.000000, 1.000000)"))?;
    let capacity = ranged(&mut args, 1..=MAX_CAPACITY, "ERR bad capacity", "ERR capacity")? as u64;
    let (mut scales, mut expansion) = (true, None);
    while !args.is_empty() {
        if args.eat("nonscaling") {
            scales = false;
        } else if !args.eat("expansion") {
            return Err(CommandError::Syntax);
        } else if args.is_empty() {
            return Err(CommandError::err("no expansion"));
        } else {
            expansion =
                Some(ranged(&mut args, EXPANSIONS, "ERR bad expansion", "ERR expansion")? as u16);
        }
    }
    if !scales && expansion > Some(0) {
        return Err(refusal("Nonscaling filters cannot expand"));
    }
    let expansion = if scales { expansion.unwrap_or(BLOOM_DEFAULTS.expansion) } else { 0 };
    let settings = FilterSettings { false_positive, capacity, expansion, ..BLOOM_DEFAULTS };
    reserve::<BloomFilter>(tx, key, reply, |tx| create(tx, settings))
}

fn cf_reserve(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if !args.len().is_multiple_of(2) {
        return Err(args.wrong_arity());
    }
    let (key, mut settings) = (args.key()?, CUCKOO_DEFAULTS);
    let capacity = parse_int(args.bytes()?).ok_or(refusal("Bad capacity"))?;
    let (bucket_size, iterations) = &mut settings.cuckoo_tuning;
    while !args.is_empty() {
        let args = &mut args;
        if args.eat("bucketsize") {
            *bucket_size =
                ranged(args, 1..=255, "Couldn't parse BUCKETSIZE", "BUCKETSIZE: value")? as u8;
        } else if args.eat("maxiterations") {
            *iterations =
                ranged(args, 1..=65_535, "Couldn't parse MAXITERATIONS", "MAXITERATIONS: value")?
                    as u16;
        } else if args.eat("expansion") {
            settings.expansion =
                ranged(args, EXPANSIONS, "Couldn't parse EXPANSION", "EXPANSION: value")? as u16;
        } else {
            return Err(CommandError::Syntax);
        }
    }
    if !(2 * i64::from(*bucket_size)..=MAX_CAPACITY).contains(&capacity) {
        return Err(refusal(format!(
            "Capacity must be in the range [2 * BUCKETSIZE, {MAX_CAPACITY}]"
        )));
    }
    settings.capacity = capacity as u64;
    reserve::<DeletableFilter>(tx, key, reply, |tx| create(tx, settings))
}

/// One of the commands that add items.
#[derive(Clone, Copy)]
struct Insertion<const BITS: u32> {
    /// How to make the filter, if that is allowed.
    creates: Option<FilterSettings>,
    /// Whether an item that seems to be there is added once more.
    again: bool,
    answers_array: bool,
}

impl<const BITS: u32> Insertion<BITS>
where
    ScalingFilter<BITS>: Variant,
{
    const IS_CUCKOO: bool = ScalingFilter::<BITS>::DELETES;
    const DEFAULTS: FilterSettings = if Self::IS_CUCKOO { CUCKOO_DEFAULTS } else { BLOOM_DEFAULTS };
    const ONE: Self = Self { creates: Some(Self::DEFAULTS), again: false, answers_array: false };
    const MANY: Self = Self { answers_array: true, ..Self::ONE };

    fn again(self) -> Self {
        Self { again: true, ..self }
    }

    fn run(self, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
        self.insert(tx, args.key()?, args.rest(), reply)
    }

    fn with_options(self, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
        let (key, mut settings, mut creates, mut scales) =
            (args.key()?, Self::DEFAULTS, true, true);
        let int_in = |args: &mut Args, range: RangeInclusive<i64>, message| {
            args.optional()
                .and_then(parse_int)
                .filter(|int| range.contains(int))
                .ok_or(refusal(message))
        };
        while !args.is_empty() && !args.eat("items") {
            if args.eat("nocreate") {
                creates = false;
            } else if args.eat("capacity") {
                let least = if Self::IS_CUCKOO { 4 } else { 1 };
                settings.capacity = int_in(&mut args, least..=MAX_CAPACITY, "Bad capacity")? as u64;
            } else if !Self::IS_CUCKOO && args.eat("nonscaling") {
                scales = false;
            } else if !Self::IS_CUCKOO && args.eat("expansion") {
                settings.expansion = int_in(&mut args, EXPANSIONS, "Bad expansion")? as u16;
            } else if !Self::IS_CUCKOO && args.eat("error") {
                let rate = args.optional().and_then(parse_float).and_then(usable_rate);
                settings.false_positive = rate.ok_or(refusal("Bad error rate"))?;
            } else {
                return Err(refusal("Unknown argument received"));
            }
        }
        if args.is_empty() {
            return Err(args.wrong_arity());
        }
        settings.expansion *= u16::from(scales);
        Self { creates: creates.then_some(settings), ..self }.insert(tx, key, args.rest(), reply)
    }

    fn insert(self, tx: &mut Tx, key: &[u8], items: &[&[u8]], reply: &mut Reply) -> Outcome {
        let (start, max_bytes) = (reply.mark(), max_filter_bytes(tx));
        let mut add_all = |filter: &mut ScalingFilter<BITS>, patch: &mut Patch<'_>| {
            let mut add =
                |item: &&[u8]| self.answer(filter.add(item, self.again, max_bytes, patch), reply);
            items.iter().position(|item| !add(item)).map_or(items.len(), |last| last + 1)
        };
        let answers = match tx.update(key, Event::SILENT, &mut add_all)? {
            Some(answers) => answers,
            None => {
                let mut filter = create(tx, self.creates.ok_or_else(not_found)?)?;
                let answers = add_all(&mut filter, &mut Patch::discarding());
                tx.put(key, filter, Ttl::Keep, Event::SILENT)?;
                answers
            }
        };
        if self.answers_array {
            reply.insert_at(start, |reply| reply.array(answers));
        }
        Ok(())
    }

    /// Answers for one item, and says whether to go on to the next.
    fn answer(self, added: Result<bool, Refusal>, reply: &mut Reply) -> bool {
        let in_cuckoo_array = Self::IS_CUCKOO && self.answers_array;
        match added {
            Ok(added) if in_cuckoo_array && !self.again => reply.flag(added),
            Ok(added) => reply.boolean(added),
            Err(_) if in_cuckoo_array && self.again && reply.is_resp3() => reply.boolean(false),
            Err(_) if in_cuckoo_array => reply.int(-1),
            Err(Refusal::Full) if Self::IS_CUCKOO => reply.error("Filter is full"),
            Err(Refusal::Full) => reply.error("ERR non scaling filter is full"),
            Err(Refusal::TooLarge) => reply.error("ERR Insufficient memory to grow the filter"),
        }
        Self::IS_CUCKOO || added != Err(Refusal::Full)
    }
}

/// To the commands that ask about items, a key of another type holds none.
fn or_none<T>(found: Result<Option<T>, TxError>) -> Result<Option<T>, TxError> {
    if let Err(TxError::WrongType) = found { Ok(None) } else { found }
}

fn exists<const BITS: u32>(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome
where
    ScalingFilter<BITS>: Variant,
{
    let filter = or_none(tx.read::<ScalingFilter<BITS>>(args.key()?))?;
    args.rest()
        .iter()
        .for_each(|item| reply.boolean(filter.is_some_and(|it| it.may_contain(item))));
    Ok(())
}

fn mexists<const BITS: u32>(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome
where
    ScalingFilter<BITS>: Variant,
{
    reply.array(args.len() - 1);
    exists::<BITS>(tx, args, reply)
}

fn bf_card(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.int(tx.read(args.key()?)?.map_or(0, BloomFilter::items) as i64);
    Ok(())
}

fn cf_count(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, item) = (args.key()?, args.bytes()?);
    reply.count(or_none(tx.read::<DeletableFilter>(key))?.map_or(0, |filter| filter.count(item)));
    Ok(())
}

fn cf_del(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, item) = (args.key()?, args.bytes()?);
    let deleted =
        tx.update(key, Event::SILENT, |it: &mut DeletableFilter, patch| it.delete(item, patch));
    reply.boolean(or_none(deleted)?.ok_or(refusal("Not found"))?);
    Ok(())
}

fn cf_compact(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let compacted = or_none(tx.update(args.key()?, Event::SILENT, DeletableFilter::compact))?;
    compacted.ok_or(refusal("Cuckoo filter was not found"))?;
    reply.ok();
    Ok(())
}

/// In RESP2 a lone figure goes without its name.
fn reply_figures(reply: &mut Reply, figures: &[(&str, Option<u64>)]) {
    let is_named = reply.is_resp3() || figures.len() > 1;
    if is_named {
        reply.map(figures.len())
    } else {
        reply.array(1)
    }
    for (name, figure) in figures {
        if is_named {
            reply.status(name);
        }
        match figure {
            Some(figure) => reply.int(*figure as i64),
            None => reply.null(),
        }
    }
}

fn bf_info(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if args.len() > 2 {
        return Err(args.wrong_arity());
    }
    let filter = tx.read::<BloomFilter>(args.key()?)?.ok_or_else(not_found)?;
    let figures = [
        ("Capacity", Some(filter.layers().iter().map(|layer| layer.capacity()).sum())),
        ("Size", Some(filter.heap_bytes() as u64)),
        ("Number of filters", Some(filter.layers().len() as u64)),
        ("Number of items inserted", Some(filter.items())),
        ("Expansion rate", Some(filter.settings().expansion.into()).filter(|rate| *rate > 0)),
    ];
    match ["capacity", "size", "filters", "items", "expansion"].iter().position(|it| args.eat(it)) {
        Some(at) => reply_figures(reply, &figures[at..=at]),
        None if args.is_empty() => reply_figures(reply, &figures),
        None => return Err(refusal("Invalid information value")),
    }
    Ok(())
}

fn cf_info(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let filter = tx.read::<DeletableFilter>(args.key()?)?.ok_or_else(not_found)?;
    let FilterSettings { capacity, expansion, cuckoo_tuning: (bucket_size, iterations), .. } =
        filter.settings();
    let figures = [
        ("Size", filter.heap_bytes() as u64),
        ("Number of buckets", (capacity / u64::from(bucket_size)).next_power_of_two()),
        ("Number of filters", filter.layers().len() as u64),
        ("Number of items inserted", filter.items()),
        ("Number of items deleted", filter.deletions()),
        ("Bucket size", bucket_size.into()),
        ("Expansion rate", expansion.into()),
        ("Max iterations", iterations.into()),
    ];
    reply_figures(reply, &figures.map(|(name, figure)| (name, Some(figure))));
    Ok(())
}

/// A dump's position: 0 before its header, and then one more than the bytes of counters so far.
fn parse_position(args: &mut Args<'_>) -> Result<usize, CommandError> {
    Ok(args.int_in(0.., "Invalid position")? as usize)
}

fn scandump<const BITS: u32>(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome
where
    ScalingFilter<BITS>: Variant,
{
    let filter = tx.read::<ScalingFilter<BITS>>(args.key()?)?.ok_or_else(not_found)?;
    let mut chunk = Vec::new();
    let next = match parse_position(&mut args)? {
        0 => {
            filter.encode_header(&mut chunk);
            1
        }
        position => {
            filter.dump_chunk(position - 1, DUMP_CHUNK_BYTES, &mut chunk);
            if chunk.is_empty() { 0 } else { position + chunk.len() }
        }
    };
    reply.array(2);
    reply.count(next);
    reply.bulk_or_null((next > 0 || !ScalingFilter::<BITS>::DELETES).then_some(chunk));
    Ok(())
}

fn loadchunk<const BITS: u32>(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome
where
    ScalingFilter<BITS>: Variant,
{
    let (key, position, chunk) = (args.key()?, parse_position(&mut args)?, args.bytes()?);
    let bad_data = |_| CommandError::err("received bad data, or a filter too large for maxmemory");
    if position == 1 {
        return reserve(tx, key, reply, |tx| {
            ScalingFilter::<BITS>::from_header(&mut Reader::new(chunk), max_filter_bytes(tx))
                .map_err(bad_data)
        });
    }
    let loaded = tx.update(key, Event::SILENT, |filter: &mut ScalingFilter<BITS>, patch| {
        filter.load_chunk(position.wrapping_sub(1), chunk, patch)
    })?;
    loaded.ok_or_else(not_found)?.map_err(bad_data)?;
    reply.ok();
    Ok(())
}
