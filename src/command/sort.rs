//! `SORT`: the elements of a list, set or sorted set, ordered by themselves or by other keys.

use std::cmp::Ordering;

use crate::{
    base::{
        number::parse_float,
        slots::{hash_tag, slot_of},
    },
    engine::{EventClass, Intent, Ttl, Tx, TxError},
    resp::Reply,
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome, row::Positions,
    },
    value::{Blob, Element, End, Hash, List, Patch, Value},
};

const CATEGORIES: Acl = Acl::SET.union(Acl::SORTEDSET).union(Acl::LIST).union(Acl::DANGEROUS);

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("generic", CATEGORIES, &[
    Command::new("sort", AtLeast(2), |tx, args, reply| sort(tx, args, reply, true))
        .key(Access::Read).keys(Keys::Find(find_destination), Access::Overwrite).grows()
        .docs("1.0.0", "O(elements x log(elements))", "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC|DESC] [ALPHA] [STORE destination]", "Orders the elements of a list, set or sorted set."),
    Command::new("sort_ro", AtLeast(2), |tx, args, reply| sort(tx, args, reply, false)).key(Access::Read).reads()
        .docs("7.0.0", "O(elements x log(elements))", "key [BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC|DESC] [ALPHA]", "SORT without STORE."),
]);

fn find_destination(words: &[&[u8]], out: &mut Positions) {
    let (mut at, mut destination) = (2, None);
    while at + 1 < words.len() {
        let is = |name: &str| words[at].eq_ignore_ascii_case(name.as_bytes());
        destination = if is("store") { Some(at + 1) } else { destination };
        at += if is("limit") { 3 } else { 1 + usize::from(is("store") || is("by") || is("get")) };
    }
    out.extend(destination);
}

/// What `BY` and `GET` make of an element.
#[derive(Clone, Copy)]
enum Pattern<'a> {
    /// `#`.
    Itself,
    /// The string, or field of a hash, in the key that has the element in place of the first `*`.
    Key {
        before: &'a [u8],
        after: &'a [u8],
        field: Option<&'a [u8]>,
    },
    Nothing,
}

impl<'a> Pattern<'a> {
    fn parse(text: &'a [u8]) -> Self {
        let Some(star) = memchr::memchr(b'*', text) else {
            return if text == b"#" { Self::Itself } else { Self::Nothing };
        };
        let (before, after) = (&text[..star], &text[star + 1..]);
        match memchr::memmem::find(after, b"->").filter(|arrow| arrow + 2 < after.len()) {
            Some(arrow) => {
                Self::Key { before, after: &after[..arrow], field: Some(&after[arrow + 2..]) }
            }
            None => Self::Key { before, after, field: None },
        }
    }

    fn key(self, element: &[u8]) -> Option<Vec<u8>> {
        if let Self::Key { before, after, .. } = self {
            Some([before, element, after].concat())
        } else {
            None
        }
    }

    /// Has the keys that are on disk loaded together, instead of one for each run of the command.
    fn fetch(self, tx: &mut Tx, items: &[Item], budget: &mut Budget) -> Outcome {
        if let Self::Key { before, after, field } = self {
            let added = before.len() + after.len() + field.map_or(0, <[u8]>::len);
            items.iter().try_for_each(|item| budget.spend(added + item.element.len()))?;
        }
        let keys: Vec<_> = items.iter().map_while(|item| self.key(&item.element)).collect();
        if !keys.is_empty() && !tx.is_nested() {
            tx.fetch_ahead(Intent::Read, &keys.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn look_up<'t>(
        self,
        tx: &'t mut Tx,
        element: &'t [u8],
    ) -> Result<Option<Element<'t>>, CommandError> {
        let (Self::Key { field, .. }, Some(key)) = (self, self.key(element)) else {
            return Ok(matches!(self, Self::Itself).then_some(Element::Bytes(element)));
        };
        let Some(field) = field else {
            return Ok(tx.get(&key)?.and_then(|entry| entry.text().map(Element::Bytes)));
        };
        match tx.read::<Hash>(&key) {
            Err(TxError::WrongType) => Ok(None),
            hash => Ok(hash?.and_then(|hash| hash.get(field))),
        }
    }
}

/// Patterns multiply the elements. So the names that they make, the weights that they find and the
/// list that is stored each get as many bytes as a reply may have.
struct Budget(usize);

impl Budget {
    /// What the shortest element of a reply takes.
    const ELEMENT_BYTES: usize = 3;

    fn spend(&mut self, bytes: usize) -> Outcome {
        let left = self.0.checked_sub(bytes + Self::ELEMENT_BYTES);
        self.0 = left.ok_or(CommandError::err("SORT would need more than client-reply-limit"))?;
        Ok(())
    }
}

struct Options<'a> {
    /// `Nothing` leaves the elements in their order.
    by: Pattern<'a>,
    gets: Vec<Pattern<'a>>,
    offset: usize,
    count: usize,
    descending: bool,
    alphabetic: bool,
    destination: Option<&'a [u8]>,
}

impl<'a> Options<'a> {
    fn parse(args: &mut Args<'a>, may_store: bool) -> Result<Self, CommandError> {
        let mut options = Self {
            by: Pattern::Itself,
            gets: Vec::new(),
            offset: 0,
            count: usize::MAX,
            descending: false,
            alphabetic: false,
            destination: None,
        };
        while !args.is_empty() {
            if let Some(descending) = args.choice(&[("asc", false), ("desc", true)]) {
                options.descending = descending;
            } else if args.eat("alpha") {
                options.alphabetic = true;
            } else if args.len() > 2 && args.eat("limit") {
                options.offset = args.int()?.try_into().unwrap_or(0);
                options.count = args.int()?.try_into().unwrap_or(usize::MAX);
            } else if may_store && args.eat("store") {
                options.destination = Some(args.key()?);
            } else if args.eat("by") {
                let by = Pattern::parse(args.bytes()?);
                options.by = if matches!(by, Pattern::Key { .. }) { by } else { Pattern::Nothing };
            } else if args.eat("get") {
                options.gets.push(Pattern::parse(args.bytes()?));
            } else {
                return Err(CommandError::Syntax);
            }
        }
        if options.gets.is_empty() {
            options.gets.push(Pattern::Itself);
        }
        Ok(options)
    }

    fn compare(&self, a: &Item, b: &Item) -> Ordering {
        let order = match (&a.weight, &b.weight) {
            (Weight::Number(x), Weight::Number(y)) if x != y => x.total_cmp(y),
            (Weight::Text(x), Weight::Text(y)) => x.cmp(y),
            _ => a.element[..].cmp(&b.element),
        };
        if self.descending { order.reverse() } else { order }
    }

    fn weight(
        &self,
        tx: &mut Tx,
        element: &[u8],
        budget: &mut Budget,
    ) -> Result<Weight, CommandError> {
        let found = self.by.look_up(tx, element)?;
        if matches!(self.by, Pattern::Key { .. }) {
            budget.spend(found.as_ref().map_or(0, |text| text.len()))?;
        }
        Ok(match found {
            _ if self.alphabetic && matches!(self.by, Pattern::Itself) => Weight::Number(0.0),
            text if self.alphabetic => Weight::Text(text.map(|text| text[..].into())),
            text => {
                Weight::Number(text.map_or(Some(0.0), |text| parse_float(&text)).ok_or(
                    CommandError::err("One or more scores can't be converted into double"),
                )?)
            }
        })
    }
}

struct Item {
    element: Blob,
    weight: Weight,
}

/// Equal numbers are ordered by their elements.
enum Weight {
    Number(f64),
    Text(Option<Box<[u8]>>),
}

fn sort(tx: &mut Tx, mut args: Args, reply: &mut Reply, may_store: bool) -> Outcome {
    let (key, mut options) = (args.key()?, Options::parse(&mut args, may_store)?);
    let gets = options.gets.iter().map(|get| ("GET", get));
    for (option, pattern) in
        gets.chain([("BY", &options.by)]).filter(|_| tx.engine().is_clustered())
    {
        if let Pattern::Key { before, .. } = pattern
            && (hash_tag(before).is_none() || slot_of(before) != slot_of(key))
        {
            return Err(CommandError::err(format!(
                "{option} option of SORT denied in Cluster mode when keys formed by the pattern may be in different slots."
            )));
        }
    }
    if options
        .gets
        .iter()
        .chain([&options.by])
        .any(|pattern| matches!(pattern, Pattern::Key { .. }))
    {
        tx.exclusive()?;
    }
    let mut items = Vec::new();
    let mut add = |element: &[u8]| {
        items.push(Item { element: Blob::concat(&[element]), weight: Weight::Number(0.0) })
    };
    let must_be_repeatable = options.destination.is_some() || tx.is_nested();
    match tx.get(key)?.map(|entry| entry.value()).as_ref().map(Option::as_deref) {
        None => {}
        Some(Some(Value::List(list))) => list.for_each(0..list.len(), add),
        Some(Some(Value::SortedSet(set))) => {
            set.for_each(0..set.len(), false, |member, _| add(member))
        }
        Some(Some(Value::Set(set))) => {
            set.for_each(add);
            // A set has no order of its own to keep or to reverse.
            match options.by {
                Pattern::Nothing if must_be_repeatable => {
                    (options.by, options.alphabetic) = (Pattern::Itself, true)
                }
                Pattern::Nothing => options.descending = false,
                _ => {}
            }
        }
        Some(_) => return Err(CommandError::WrongType),
    }

    let [mut names, mut weights, mut stored] = [reply.limit_bytes(); 3].map(Budget);
    if !matches!(options.by, Pattern::Nothing) {
        options.by.fetch(tx, &items, &mut names)?;
        for item in &mut items {
            item.weight = options.weight(tx, &item.element, &mut weights)?;
        }
        items.sort_by(|a, b| options.compare(a, b));
    } else if options.descending {
        items.reverse();
    }
    let items = &items[options.offset.min(items.len())..];
    let items = &items[..options.count.min(items.len())];

    options.gets.iter().try_for_each(|get| get.fetch(tx, items, &mut names))?;
    let mut wanted =
        items.iter().flat_map(|item| options.gets.iter().map(|get| (get, &item.element)));
    let Some(destination) = options.destination else {
        reply.array(items.len() * options.gets.len());
        return wanted.try_for_each(|(get, element)| {
            reply.bulk_or_null(get.look_up(tx, element)?);
            Ok(reply.check_limit()?)
        });
    };
    let mut list = List::default();
    for (get, element) in wanted {
        let found = get.look_up(tx, element)?;
        let found = found.as_deref().unwrap_or_default();
        stored.spend(found.len())?;
        list.push(End::Right, found, &mut Patch::discarding());
    }
    reply.count(list.len());
    Ok(tx.put(destination, list, Ttl::Clear, EventClass::List.event("sortstore"))?)
}
