//! The commands that change documents.

use super::{
    key_error, no_key, no_path_or, optional_path,
    output::{self, Expansion, Layout, Text},
};
use crate::{
    engine::{Event, EventClass, Ttl, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::json::{
        Budget, Condition, Document, Edit, Edited, JsonError, Operator, Outcomes, Path, Precision,
    },
};

const PRECISIONS: [(&str, Precision); 4] = [
    ("bf16", Precision::BFloat),
    ("fp16", Precision::Half),
    ("fp32", Precision::Single),
    ("fp64", Precision::Double),
];

/// A change is announced under its command's name.
fn event(args: &Args<'_>) -> Event {
    EventClass::Module.event(args.command())
}

fn not_at_root() -> CommandError {
    CommandError::err("new objects must be created at the root")
}

fn exists(tx: &mut Tx<'_>, key: &[u8]) -> Result<bool, CommandError> {
    Ok(tx.read::<Document>(key).map_err(key_error)?.is_some())
}

/// `None` if there is no such key.
#[inline]
fn apply(
    tx: &mut Tx<'_>,
    (key, path): (&[u8], &Path<'_>),
    edit: Edit<'_>,
    event: Event,
) -> Result<Option<Outcomes>, CommandError> {
    let edited = tx.update(key, event, |document: &mut Document, patch| {
        document.edit(path, edit, &mut Budget::new(), patch)
    });
    Ok(edited.map_err(key_error)?.transpose()?)
}

fn ok_if(is_done: bool, reply: &mut Reply) -> Outcome {
    if is_done {
        reply.ok()
    } else {
        reply.null()
    }
    Ok(())
}

/// Some clients say that the value is JSON, which is all that it can be.
fn eat_format(args: &mut Args<'_>) -> Result<bool, CommandError> {
    let is_given = args.eat("format");
    let is_json = !is_given || args.eat("json") || args.eat("string");
    is_json.then_some(is_given).ok_or(CommandError::err("wrong format"))
}

pub(super) fn set(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let (mut value, mut condition) = (Document::parse(args.bytes()?)?, Condition::Always);
    let mut precision = None;
    while !args.is_empty() {
        if args.eat("fpha") {
            let invalid = CommandError::err("invalid FPHA type");
            let error = if args.is_empty() { args.wrong_arity() } else { invalid };
            precision = Some(args.choice(&PRECISIONS).ok_or(error)?);
        } else if !eat_format(&mut args)? {
            let asked = args.choice(&[("nx", Condition::IfAbsent), ("xx", Condition::IfPresent)]);
            condition =
                asked.filter(|_| condition == Condition::Always).ok_or(CommandError::Syntax)?;
        }
    }
    if let Some(precision) = precision {
        value = value.rounded(precision)?;
    }
    if !path.is_root() {
        return match apply(tx, (key, &path), Edit::Set(&value, condition), event(&args))? {
            None if condition != Condition::IfPresent => Err(not_at_root()),
            outcomes => ok_if(outcomes.is_some_and(|it| !it.is_empty()), reply),
        };
    }
    let refused_by = if exists(tx, key)? { Condition::IfAbsent } else { Condition::IfPresent };
    if condition != refused_by {
        tx.put(key, value, Ttl::Keep, event(&args))?;
    }
    ok_if(condition != refused_by, reply)
}

pub(super) fn mset(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (triples, []) = args.rest().as_chunks() else { return Err(args.wrong_arity()) };
    let (mut changes, budget) = (Vec::new(), &mut Budget::new());
    for [key, path, value] in triples {
        let (path, value) = (Path::parse(path)?, Document::parse(value)?);
        let document = tx.read::<Document>(key).map_err(key_error)?;
        if !path.is_root() {
            let edit = Edit::Set(&value, Condition::Always);
            document.ok_or_else(not_at_root)?.check(&path, edit, budget)?;
        }
        changes.push((*key, path, value));
    }
    *budget = Budget::new();
    for (key, path, value) in changes {
        if path.is_root() {
            tx.put(key, value, Ttl::Keep, event(&args))?;
            continue;
        }
        // It has been checked, so it fails only if an earlier change to this key took its path away.
        _ = tx.update(key, event(&args), |document: &mut Document, patch| {
            document.edit(&path, Edit::Set(&value, Condition::Always), budget, patch)
        })?;
    }
    ok_if(true, reply)
}

pub(super) fn merge(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let value = Document::parse(args.bytes()?)?;
    eat_format(&mut args)?;
    args.end()?;
    match apply(tx, (key, &path), Edit::Merge(&value), event(&args))? {
        Some(outcomes) => return ok_if(!outcomes.is_empty(), reply),
        None if path.is_root() => tx.put(key, value, Ttl::Keep, event(&args))?,
        None => return Err(not_at_root()),
    }
    ok_if(true, reply)
}

pub(super) fn delete(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    const DELETED: Event = EventClass::Module.event("json.del");
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    if path.is_root() {
        reply.flag(exists(tx, key)? && tx.delete(key, DELETED)?);
        return Ok(());
    }
    let deleted = apply(tx, (key, &path), Edit::Delete, DELETED)?.map_or(0, |it| it.len());
    if deleted > 0 && tx.read::<Document>(key)?.is_some_and(|it| it.root().is_empty()) {
        tx.delete(key, Event::SILENT)?;
    }
    reply.count(deleted);
    Ok(())
}

pub(super) fn clear(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    if !args.is_empty() {
        return Err(args.wrong_arity());
    }
    let outcomes = apply(tx, (key, &path), Edit::Clear, event(&args))?.ok_or_else(no_key)?;
    reply.count(outcomes.iter().filter(|it| matches!(it, Edited::Done)).count());
    Ok(())
}

/// Makes an edit of values of one type, and answers for each. A legacy path answers for the last
/// that has the type, and `wrong` says what the others are.
fn edit_each(
    tx: &mut Tx<'_>,
    (key, path): (&[u8], &Path<'_>),
    (edit, wrong): (Edit<'_>, &str),
    event: Event,
    reply: &mut Reply,
) -> Outcome {
    let outcomes = apply(tx, (key, path), edit, event)?.ok_or_else(no_key)?;
    if path.is_legacy() {
        match last_done(&outcomes, wrong)? {
            Edited::Boolean(value) => reply.bulk(value.to_string()),
            outcome => answer(outcome, reply),
        }
    } else {
        answer_each(&outcomes, reply);
    }
    Ok(())
}

fn last_done<'a>(outcomes: &'a [Edited], wrong: &str) -> Result<&'a Edited, CommandError> {
    outcomes.iter().rfind(|it| !matches!(it, Edited::Skipped)).ok_or_else(|| no_path_or(wrong))
}

fn answer_each(outcomes: &[Edited], reply: &mut Reply) {
    reply.array(outcomes.len());
    outcomes.iter().for_each(|outcome| answer(outcome, reply));
}

fn answer(outcome: &Edited, reply: &mut Reply) {
    match outcome {
        Edited::Length(length) => reply.count(*length),
        Edited::Number(number) => output::number(*number, reply),
        Edited::Boolean(value) => reply.flag(*value),
        Edited::Popped(Some(element)) => reply.bulk(element.text()),
        Edited::Popped(None) | Edited::Skipped | Edited::Done => reply.null(),
    }
}

pub(super) fn calculate(
    operator: Operator,
    tx: &mut Tx<'_>,
    mut args: Args<'_>,
    reply: &mut Reply,
) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let edit = Edit::Calculate(operator, &Document::parse(args.bytes()?)?);
    let outcomes = apply(tx, (key, &path), edit, event(&args))?.ok_or_else(no_key)?;
    let write = |text: &mut Text<'_>, outcome: &Edited| match outcome {
        Edited::Number(number) => text.raw(&number.text()),
        _ => text.raw(b"null"),
    };
    if reply.is_resp3() {
        answer_each(&outcomes, reply);
        return Ok(());
    }
    if path.is_legacy() {
        let last = last_done(&outcomes, "does not contains a number")?;
        return Text::reply(reply, Layout::default(), |text| write(text, last));
    }
    Text::reply(reply, Layout::default(), |text| text.list(*b"[]", &outcomes, write))
}

pub(super) fn toggle(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    edit_each(tx, (key, &path), (Edit::Toggle, "not a bool"), event(&args), reply)
}

pub(super) fn strappend(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let path = Path::parse(if args.len() > 1 { args.bytes()? } else { b"." })?;
    let edit = Edit::AppendString(&Document::parse(args.bytes()?)?);
    edit_each(tx, (key, &path), (edit, "not a string"), event(&args), reply)
}

const NOT_AN_ARRAY: &str = "not an array";

fn values(args: &mut Args<'_>) -> Result<Vec<Document>, JsonError> {
    args.rest().iter().map(|text| Document::parse(text)).collect()
}

pub(super) fn arrappend(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let edit = Edit::Append(&values(&mut args)?);
    edit_each(tx, (key, &path), (edit, NOT_AN_ARRAY), event(&args), reply)
}

pub(super) fn arrinsert(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let edit = Edit::Insert(args.int()?, &values(&mut args)?);
    edit_each(tx, (key, &path), (edit, NOT_AN_ARRAY), event(&args), reply)
}

pub(super) fn arrtrim(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let edit = Edit::Trim(args.int()?, args.int()?);
    edit_each(tx, (key, &path), (edit, NOT_AN_ARRAY), event(&args), reply)
}

pub(super) fn arrpop(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let has_format = args.len() > 1 && args.eat("format");
    let expansion = if has_format { Expansion::parse(&mut args, "STRINGS", reply)? } else { None };
    let path = optional_path(&mut args)?;
    let edit = Edit::Pop(args.int().unwrap_or(-1));
    let Some(expansion) = expansion else {
        return edit_each(tx, (key, &path), (edit, NOT_AN_ARRAY), event(&args), reply);
    };
    if path.is_legacy() {
        return Err(CommandError::err("Legacy paths are supported only with FORMAT STRINGS"));
    }
    let outcomes = apply(tx, (key, &path), edit, event(&args))?.ok_or_else(no_key)?;
    reply.array(outcomes.len());
    for outcome in outcomes {
        match outcome {
            Edited::Popped(Some(it)) => expansion.reply(it.root(), Layout::default(), reply)?,
            _ => reply.null(),
        }
    }
    Ok(())
}
