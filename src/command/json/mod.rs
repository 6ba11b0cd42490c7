//! RedisJSON's commands.

mod output;
mod read;
mod write;

use crate::{
    engine::{Tx, TxError},
    keyspace::Entry,
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys},
    value::{
        Value,
        json::{Document, JsonError, Operator, Path, Type, quoted},
    },
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("json", Acl::JSON, &[
    Command::new("json.set", AtLeast(4), write::set).key(Access::Update).grows()
        .docs("1.0.0", "O(N)", "key path value [NX|XX] [FPHA <BF16|FP16|FP32|FP64>]", "Sets a document, or the values at a path."),
    Command::new("json.mset", AtLeast(4), write::mset).keys(Keys::From { first: 1, step: 3, skip_last: 0 }, Access::Update).grows()
        .docs("2.6.0", "O(N) a key", "key path value [key path value ...]", "Sets values in several documents at once."),
    Command::new("json.merge", AtLeast(4), write::merge).key(Access::Update).grows()
        .docs("2.6.0", "O(N)", "key path value", "Applies a merge patch (RFC 7396) to the values at a path."),
    Command::new("json.del", AtLeast(2), write::delete).key(Access::Remove).writes()
        .docs("1.0.0", "O(N)", "key [path]", "Deletes a document, or the values at a path."),
    Command::new("json.forget", AtLeast(2), write::delete).key(Access::Remove).writes()
        .docs("1.0.0", "O(N)", "key [path]", "Another name for JSON.DEL."),
    Command::new("json.clear", AtLeast(2), write::clear).key(Access::Remove).writes()
        .docs("2.0.0", "O(N)", "key [path]", "Empties arrays and objects, and sets numbers to 0."),
    Command::new("json.toggle", Exactly(3), write::toggle).key(Access::ReadUpdate).writes()
        .docs("2.0.0", "O(N)", "key path", "Flips booleans."),
    Command::new("json.numincrby", Exactly(4), |tx, args, reply| write::calculate(Operator::Add, tx, args, reply)).key(Access::ReadUpdate).writes()
        .docs("1.0.0", "O(N)", "key path value", "Adds to numbers."),
    Command::new("json.nummultby", Exactly(4), |tx, args, reply| write::calculate(Operator::Multiply, tx, args, reply)).key(Access::ReadUpdate).writes()
        .docs("1.0.0", "O(N)", "key path value", "Multiplies numbers."),
    Command::new("json.numpowby", Exactly(4), |tx, args, reply| write::calculate(Operator::Power, tx, args, reply)).key(Access::ReadUpdate).writes()
        .docs("1.0.0", "O(N)", "key path value", "Raises numbers to a power."),
    Command::new("json.strappend", AtLeast(3), write::strappend).key(Access::Insert).grows()
        .docs("1.0.0", "O(N)", "key [path] value", "Appends to strings."),
    Command::new("json.arrappend", AtLeast(4), write::arrappend).key(Access::Insert).grows()
        .docs("1.0.0", "O(N)", "key path value [value ...]", "Appends to arrays."),
    Command::new("json.arrinsert", AtLeast(5), write::arrinsert).key(Access::Insert).grows()
        .docs("1.0.0", "O(N)", "key path index value [value ...]", "Inserts into arrays, before an index."),
    Command::new("json.arrpop", AtLeast(2), write::arrpop).key(Access::Take).writes()
        .docs("1.0.0", "O(N)", "key [path [index]]", "Removes and returns an element of arrays, by default the last."),
    Command::new("json.arrtrim", Exactly(5), write::arrtrim).key(Access::Remove).writes()
        .docs("1.0.0", "O(N)", "key path start stop", "Keeps only a range of arrays."),
    Command::new("json.get", AtLeast(2), read::get).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [INDENT indent] [NEWLINE newline] [SPACE space] [path [path ...]]", "Returns a document, or the values at paths, as JSON."),
    Command::new("json.mget", AtLeast(3), read::mget).keys(Keys::From { first: 1, step: 1, skip_last: 1 }, Access::Read).reads()
        .docs("1.0.0", "O(N) a key", "key [key ...] path", "Returns the values at one path of several documents."),
    Command::new("json.resp", AtLeast(2), read::resp).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [path]", "Returns values as nested arrays."),
    Command::new("json.type", AtLeast(2), read::kind).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [path]", "Returns the types of values."),
    Command::new("json.strlen", AtLeast(2), |tx, args, reply| read::length(Type::String, tx, args, reply)).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [path]", "Returns the lengths of strings, in bytes."),
    Command::new("json.arrlen", AtLeast(2), |tx, args, reply| read::length(Type::Array, tx, args, reply)).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [path]", "Counts the elements of arrays."),
    Command::new("json.objlen", AtLeast(2), |tx, args, reply| read::length(Type::Object, tx, args, reply)).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [path]", "Counts the members of objects."),
    Command::new("json.objkeys", AtLeast(2), read::objkeys).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key [path]", "Returns the names in objects."),
    Command::new("json.arrindex", AtLeast(4), read::arrindex).key(Access::Read).reads()
        .docs("1.0.0", "O(N)", "key path value [start [stop]]", "Finds the first place of a value in arrays."),
    Command::container("json.debug", &[
        Command::new("memory", AtLeast(3), read::memory).keys(Keys::At(2), Access::Read).reads()
            .docs("1.0.0", "O(N)", "key [path]", "Returns the bytes that values take."),
        super::help::ROW,
    ]).docs("1.0.0", "", "", "Inspects documents."),
]);

/// The module that these commands stand for, and its version. Clients look for it before they use them.
pub(super) const MODULE: (&str, i64) = ("ReJSON", 80800);

pub(super) fn list_as_module(reply: &mut Reply) {
    reply.array(1);
    reply.map(4);
    reply.field("name").bulk(MODULE.0);
    reply.field("ver").int(MODULE.1);
    reply.field("path").bulk("");
    reply.field("args").array(0);
}

/// RedisJSON's words, after the code that clients know.
const WRONG_TYPE: &str = "WRONGTYPE Existing key has wrong Redis type";

impl From<JsonError> for CommandError {
    fn from(error: JsonError) -> Self {
        Self::coded(error.to_string())
    }
}

fn key_error(error: TxError) -> CommandError {
    if let TxError::WrongType = error { CommandError::coded(WRONG_TYPE) } else { error.into() }
}

fn no_key() -> CommandError {
    CommandError::err("could not perform this operation on a key that doesn't exist")
}

fn no_path() -> CommandError {
    CommandError::err("Path does not exist")
}

fn no_path_or(alternative: &str) -> CommandError {
    CommandError::err(format!("Path does not exist or {alternative}"))
}

/// The next argument, or with none the legacy path of the root.
fn optional_path<'a>(args: &mut Args<'a>) -> Result<Path<'a>, JsonError> {
    Path::parse(args.optional().unwrap_or(b"."))
}

/// Shows `read` the key's document. A copy of a row counts as one, as does a fallback for it.
fn with_document<R>(
    tx: &mut Tx<'_>,
    key: &[u8],
    read: impl FnOnce(Option<&Document>) -> Result<R, CommandError>,
) -> Result<R, CommandError> {
    let Some(entry) = tx.get(key)? else { return read(None) };
    if let Some(Value::Json(document)) = entry.object() {
        return read(Some(document));
    }
    let is_copy = entry.meta().copy().is_some();
    match tx.found(key).filter(|_| is_copy || tx.has_stand_in(key)).and_then(row_as_document) {
        Some(row) => read(Some(&row)),
        None => Err(CommandError::coded(WRONG_TYPE)),
    }
}

fn row_as_document(entry: &Entry) -> Option<Document> {
    let value = entry.value();
    let Some(Value::Hash(columns)) = value.as_deref() else {
        return Document::parse(entry.text()?).ok();
    };
    let string = |bytes: &[u8]| quoted(&String::from_utf8_lossy(bytes));
    let mut members = Vec::new();
    columns.for_each(|name, value| members.push([string(name), string(value)].join(&b':')));
    Document::parse(&[b"{", &members.join(&b',')[..], b"}"].concat()).ok()
}
