//! Commands on HyperLogLog sketches, which are strings.

use crate::{
    engine::{Event, EventClass, Ttl, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome},
    value::{
        LongString, hyperloglog,
        hyperloglog::{Sketch, SketchError, Union},
    },
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("hyperloglog", Acl::HYPERLOGLOG, &[
    Command::new("pfadd", AtLeast(2), pfadd).key(Access::Insert).grows().fast()
        .docs("2.8.9", "O(1) an element", "key [element [element ...]]", "Adds elements to a sketch, and says whether that changed it."),
    Command::new("pfcount", AtLeast(2), pfcount).keys(Keys::all_from(1), Access::Read).reads()
        .docs("2.8.9", "O(keys)", "key [key ...]", "Estimates how many distinct elements the sketches have seen between them."),
    Command::new("pfmerge", AtLeast(2), pfmerge).key(Access::ReadUpdate).keys(Keys::all_from(2), Access::Read).grows()
        .docs("2.8.9", "O(keys)", "destkey [sourcekey [sourcekey ...]]", "Adds to a sketch all that others have seen."),
]);

const ADDED: Event = EventClass::String.event("pfadd");

impl From<SketchError> for CommandError {
    fn from(error: SketchError) -> Self {
        Self::coded(match error {
            SketchError::NotASketch => "WRONGTYPE Key is not a valid HyperLogLog string value.",
            SketchError::Damaged => "INVALIDOBJ Corrupted HLL object detected",
        })
    }
}

fn sketch<'t>(tx: &'t mut Tx<'_>, key: &[u8]) -> Result<Option<Sketch<'t>>, CommandError> {
    Ok(tx.string(key)?.map(Sketch::new).transpose()?)
}

fn union(tx: &mut Tx<'_>, keys: &[&[u8]]) -> Result<Union, CommandError> {
    let mut union = Union::default();
    for key in keys {
        sketch(tx, key)?.map_or(Ok(()), |sketch| union.include(sketch))?;
    }
    Ok(union)
}

fn pfadd(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, elements) = (args.key()?, args.rest());
    let Some(old) = sketch(tx, key)? else {
        let mut new = hyperloglog::EMPTY.into();
        elements.iter().try_for_each(|element| hyperloglog::add(&mut new, element).map(drop))?;
        tx.put_string(key, &new, Ttl::Keep, ADDED)?;
        reply.flag(true);
        return Ok(());
    };
    // Most elements change nothing, and then the string is not even made editable.
    let first_new = elements.iter().position(|element| old.lacks(element) != Ok(false));
    if let Some(at) = first_new {
        tx.update(key, ADDED, |text: &mut LongString, patch| {
            text.add_to_sketch(&elements[at..], patch)
        })?
        .transpose()?;
    }
    reply.flag(first_new.is_some());
    Ok(())
}

fn pfcount(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let count = match args.rest() {
        [key] => match sketch(tx, key)?.map_or(Some(0), Sketch::cached_count) {
            Some(count) => count,
            None => tx.update(key, Event::SILENT, LongString::count_sketch)?.unwrap_or(Ok(0))?,
        },
        keys => union(tx, keys)?.count(),
    };
    reply.int(count);
    Ok(())
}

fn pfmerge(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let keys = args.rest();
    let union = union(tx, keys)?;
    let base = sketch(tx, keys[0])?.map_or(Sketch::new(hyperloglog::EMPTY), Ok)?;
    let merged = union.merged_into(base)?;
    tx.put_string(keys[0], &merged, Ttl::Keep, ADDED)?;
    reply.ok();
    Ok(())
}
