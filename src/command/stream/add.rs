//! Adding entries, trimming, and the settings that govern both.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::{REFERENCES, event, invalid_id, parse_id, reply_id};
use crate::{
    base::Millis,
    engine::{Event, Ttl, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::{
        Patch, Stream,
        stream::{History, References, StreamId, Threshold, TokenLimits, Trim},
    },
};

const ADDED: Event = event("xadd");
const TRIMMED: Event = event("xtrim");

fn refuse<T>(message: &'static str) -> Result<T, CommandError> {
    Err(CommandError::err(message))
}

/// The options that `XADD` and `XTRIM` share.
#[derive(Default)]
struct TrimOptions {
    threshold: Option<Threshold>,
    approximate: bool,
    limit: Option<usize>,
    references: Option<References>,
}

impl TrimOptions {
    /// Takes one option, and says whether there was one.
    fn take(&mut self, args: &mut Args<'_>) -> Result<bool, CommandError> {
        if self.references.is_none()
            && let Some(references) = args.choice(REFERENCES)
        {
            self.references = Some(references);
        } else if args.len() < 2 {
            return Ok(false);
        } else if let Some(by_length) = args.choice(&[("maxlen", true), ("minid", false)]) {
            if self.threshold.is_some() {
                return refuse(
                    "syntax error, MAXLEN and MINID options at the same time are not compatible",
                );
            }
            self.approximate =
                args.len() > 1 && args.choice(&[("~", true), ("=", false)]).unwrap_or(false);
            self.threshold = Some(if by_length {
                let length = args.int()?.try_into();
                Threshold::MaxLen(length.or(refuse("The MAXLEN argument must be >= 0."))?)
            } else {
                Threshold::MinId(parse_id(args.bytes()?)?)
            });
        } else if args.eat("limit") {
            let limit = args.int()?.try_into();
            self.limit = Some(limit.or(refuse("The LIMIT argument must be >= 0."))?);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// A primary turns an approximate trim into an exact one, and leaves its limit in.
    fn check(&self, from_primary: bool, needs_threshold: bool) -> Outcome {
        if self.threshold.is_none() && self.limit > Some(0) {
            refuse("syntax error, LIMIT cannot be used without specifying a trimming strategy")
        } else if self.threshold.is_none() && needs_threshold {
            refuse("syntax error, XTRIM must be called with a trimming strategy")
        } else if self.limit.is_some() && !self.approximate && !from_primary {
            refuse("syntax error, LIMIT cannot be used without the special ~ option")
        } else {
            Ok(())
        }
    }

    fn apply(&self, stream: &mut Stream, patch: &mut Patch<'_>) -> usize {
        const DEFAULT_LIMIT_BLOCKS: usize = 100;
        let Some(threshold) = self.threshold else { return 0 };
        let mut trim = Trim::exact(threshold, self.references.unwrap_or_default());
        if self.approximate {
            trim.approximate = true;
            trim.limit = match self.limit {
                Some(0) => usize::MAX,
                Some(limit) => limit,
                None => (DEFAULT_LIMIT_BLOCKS * stream.block_entries()).min(1_000_000),
            };
        }
        stream.trim(trim, patch)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum NewId {
    Automatic,
    InMillisecond(u64),
    Exactly(StreamId),
}

impl NewId {
    fn parse(text: &[u8]) -> Result<Self, CommandError> {
        match text.strip_suffix(b"-*") {
            _ if text == b"*" => Ok(Self::Automatic),
            Some(ms) if ms.contains(&b'-') => Err(invalid_id()),
            Some(ms) => Ok(Self::InMillisecond(parse_id(ms)?.ms)),
            None => parse_id(text).map(Self::Exactly),
        }
    }

    fn after(self, last: StreamId, now: Millis) -> Result<StreamId, CommandError> {
        let Some(next) = last.next() else {
            return refuse(
                "The stream has exhausted the last possible ID, unable to add more items",
            );
        };
        let id = match self {
            Self::Automatic => next.max(StreamId { ms: now, seq: 0 }),
            Self::InMillisecond(ms) if ms == next.ms => next,
            Self::InMillisecond(ms) => StreamId { ms, seq: 0 },
            Self::Exactly(id) => id,
        };
        if id < next {
            return refuse(
                "The ID specified in XADD is equal or smaller than the target stream top item",
            );
        }
        Ok(id)
    }
}

/// A producer, and its token unless that is to be made from the entry.
type Origin<'a> = (&'a [u8], Option<&'a [u8]>);

fn take_origin<'a>(
    args: &mut Args<'a>,
    repeated: bool,
) -> Result<Option<Origin<'a>>, CommandError> {
    let (name, has_token) = match args.len() {
        3.. if args.eat("idmp") => ("IDMP", true),
        2.. if args.eat("idmpauto") => ("IDMPAUTO", false),
        _ => return Ok(None),
    };
    let (producer, token) = (args.bytes()?, has_token.then(|| args.bytes()).transpose()?);
    if repeated {
        refuse("syntax error, IDMP/IDMPAUTO specified multiple times")
    } else if producer.is_empty() {
        Err(CommandError::err(format!("syntax error, {name} requires a non-empty producer ID")))
    } else if token == Some(b"") {
        refuse("syntax error, IDMP requires a non-empty idempotent ID")
    } else {
        Ok(Some((producer, token)))
    }
}

/// The same for the same fields in any order.
fn token_of(fields: &[[&[u8]; 2]]) -> [u8; 16] {
    let hashes = fields.iter().map(|[name, value]| xxh3_128_with_seed(value, xxh3_64(name)));
    hashes.fold(0, u128::wrapping_add).to_le_bytes()
}

pub(super) fn new_stream(tx: &Tx<'_>) -> Stream {
    Stream::new(tx.engine().limits().streams)
}

pub(super) fn xadd(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let (mut trim, mut origin, mut creates) = (TrimOptions::default(), None, true);
    while args.peek() != Some(b"*") {
        if args.eat("nomkstream") {
            creates = false;
        } else if let Some(given) = take_origin(&mut args, origin.is_some())? {
            origin = Some(given);
        } else if !trim.take(&mut args)? {
            break;
        }
    }
    let new_id = args.optional().map_or(Ok(NewId::Automatic), NewId::parse)?;
    if origin.is_some() && new_id != NewId::Automatic && !tx.origin.is_replay() {
        return refuse("syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs");
    }
    trim.check(tx.origin.is_replay(), false)?;
    let fields = args.pairs()?;
    if fields.is_empty() {
        return Err(args.wrong_arity());
    }
    if new_id == NewId::Exactly(StreamId::ZERO) {
        return refuse("The ID specified in XADD must be greater than 0-0");
    }

    let now = tx.now();
    let made_token = if let Some((_, None)) = origin { token_of(fields) } else { [0; 16] };
    let origin = origin.map(|(producer, token)| (producer, token.unwrap_or(&made_token)));
    // Gives the id, whether an entry was added, and how many were trimmed.
    let add = |stream: &mut Stream, patch: &mut Patch<'_>| -> Result<_, CommandError> {
        if let Some(id) = origin.and_then(|(by, token)| stream.producers().find(by, token, now)) {
            stream.count_duplicate(patch);
            return Ok((id, false, 0));
        }
        let id = new_id.after(stream.history().last_id, now)?;
        stream.append(id, fields.iter().map(|[name, value]| (*name, *value)), patch);
        if let Some((producer, token)) = origin {
            stream.note_token(producer, token, id, patch);
        }
        Ok((id, true, trim.apply(stream, patch)))
    };
    let (id, added, trimmed) = match tx.update(key, Event::SILENT, add)? {
        Some(outcome) => outcome?,
        None if creates => {
            let mut stream = new_stream(tx);
            let outcome = add(&mut stream, &mut Patch::discarding())?;
            tx.put(key, stream, Ttl::Keep, Event::SILENT)?;
            outcome
        }
        None => {
            reply.null();
            return Ok(());
        }
    };
    if added {
        tx.announce(key, ADDED);
    }
    if trimmed > 0 {
        tx.announce(key, TRIMMED);
    }
    reply_id(reply, id);
    Ok(())
}

pub(super) fn xtrim(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, mut trim) = (args.key()?, TrimOptions::default());
    while trim.take(&mut args)? {}
    args.end()?;
    trim.check(tx.origin.is_replay(), true)?;
    reply.count(tx.update(key, TRIMMED, |stream, patch| trim.apply(stream, patch))?.unwrap_or(0));
    Ok(())
}

/// Runs `change` on a stream that must exist, and answers OK.
fn configure(
    tx: &mut Tx<'_>,
    key: &[u8],
    event: Event,
    reply: &mut Reply,
    change: impl FnOnce(&mut Stream, &mut Patch<'_>) -> Outcome,
) -> Outcome {
    tx.update(key, event, change)?.ok_or(CommandError::NoSuchKey)??;
    reply.ok();
    Ok(())
}

pub(super) fn xsetid(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, last_id) = (args.key()?, parse_id(args.bytes()?)?);
    let (mut entries_added, mut max_deleted_id) = (None::<u64>, None);
    while !args.is_empty() {
        if args.eat("entriesadded") {
            entries_added =
                Some(args.int()?.try_into().or(refuse("entries_added must be positive"))?);
        } else if args.eat("maxdeletedid") {
            max_deleted_id = Some(parse_id(args.bytes()?)?).filter(|id| *id != StreamId::ZERO);
            if max_deleted_id > Some(last_id) {
                return refuse(
                    "The ID specified in XSETID is smaller than the provided max_deleted_entry_id",
                );
            }
        } else {
            return Err(CommandError::Syntax);
        }
    }
    configure(tx, key, event("xsetid"), reply, |stream, patch| {
        let (old, entries) = (stream.history(), stream.entries());
        if last_id < old.max_deleted_id {
            return refuse(
                "The ID specified in XSETID is smaller than current max_deleted_entry_id",
            );
        }
        let is_last = entries.last_id() <= Some(last_id);
        if is_last && entries_added.is_some_and(|added| added < entries.len() as u64) {
            return refuse(
                "The entries_added specified in XSETID is smaller than the target stream length",
            );
        }
        let history = History {
            last_id,
            max_deleted_id: max_deleted_id.unwrap_or(old.max_deleted_id),
            entries_added: entries_added.unwrap_or(old.entries_added),
        };
        let set = stream.set_history(history, patch);
        set.or(refuse("The ID specified in XSETID is smaller than the target stream top item"))
    })
}

pub(super) fn xcfgset(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    const SETTINGS: [(&str, u32, &str); 2] = [
        ("IDMP-DURATION", TokenLimits::MAX.seconds, "seconds"),
        ("IDMP-MAXSIZE", TokenLimits::MAX.tokens, "entries"),
    ];
    configure(tx, args.key()?, Event::SILENT, reply, |stream, patch| {
        if args.is_empty() {
            return refuse("At least one parameter must be specified");
        }
        let mut given = [None; 2];
        while !args.is_empty() {
            let at = SETTINGS.iter().position(|(name, ..)| args.len() > 1 && args.eat(name));
            let at = at.ok_or(CommandError::Syntax)?;
            let (name, most, unit) = SETTINGS[at];
            if given[at].is_some() {
                return Err(CommandError::err(format!("{name} specified multiple times")));
            }
            let value = args.int()?.try_into().ok().filter(|value| (1..=most).contains(value));
            let outside =
                || CommandError::err(format!("{name} must be between 1 and {most} {unit}"));
            given[at] = Some(value.ok_or_else(outside)?);
        }
        let TokenLimits { seconds, tokens } = stream.producers().limits;
        let (seconds, tokens) = (given[0].unwrap_or(seconds), given[1].unwrap_or(tokens));
        stream.set_token_limits(TokenLimits { seconds, tokens }, patch);
        Ok(())
    })
}

pub(super) fn xidmprecord(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, producer, token) = (args.key()?, args.bytes()?, args.bytes()?);
    let (id, now) = (parse_id(args.bytes()?)?, tx.now());
    if producer.is_empty() {
        return refuse("producer ID must be non-empty");
    }
    if token.is_empty() {
        return refuse("idempotent ID must be non-empty");
    }
    configure(tx, key, Event::SILENT, reply, |stream, patch| {
        if stream.entries().get(id).is_none() {
            return refuse("No such message in stream");
        }
        match stream.producers().find(producer, token, now) {
            None => stream.note_token(producer, token, id, patch),
            Some(known) if known == id => {}
            Some(_) => {
                return refuse("IID already exists for this producer with a different stream ID");
            }
        }
        Ok(())
    })
}
