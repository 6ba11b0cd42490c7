//! FCALL and FUNCTION.
//!
//! All libraries are stored in one key of the system database, so they are journalled, saved and
//! replicated like any other write.

use std::sync::atomic::Ordering::Relaxed;

use super::{is_flush_mode, memory_limit, run::Run};
use crate::{
    base::glob,
    engine::{Event, Intent, Ttl, Tx, TxError},
    keyspace::Db,
    rdb::{self, libraries as stored},
    resp::Reply,
    script::{Libraries, Library, OnConflict},
    session::{
        Args, CommandError, Outcome, Session, args,
        scripting::{
            Scripting,
            busy::Kind,
            libraries::{STORAGE_KEY, with_libraries},
        },
        transaction::lack_of_room,
    },
};

fn payload_of(libraries: &Libraries) -> Vec<u8> {
    rdb::dump_libraries(libraries.iter().map(|(_, library)| &library.source[..]))
}

/// Changes the libraries, and stores them. `work` gives the names of those that it added or
/// removed, and says whether it left the others alone.
fn change(
    session: &Session,
    tx: &mut Tx,
    work: impl FnOnce(&mut Libraries) -> Result<(Vec<String>, bool), CommandError>,
) -> Result<Vec<String>, CommandError> {
    tx.exclusive()?;
    // Any wait for the key must come before the change.
    let end = tx.in_db(Db::SYSTEM, |tx| {
        tx.begin(Intent::Write, &[STORAGE_KEY])?;
        let records = tx.string(STORAGE_KEY)?.filter(|it| it.starts_with(stored::MARK));
        Ok::<_, TxError>(records.map(<[u8]>::len))
    })?;
    let (names, outcome) = with_libraries(&session.shared, tx, |libraries, tx| {
        let (names, kept_others) = work(libraries)?;
        let end = end.filter(|_| kept_others);
        let outcome = tx.in_db(Db::SYSTEM, |tx| store(libraries, &names, end, tx));
        Ok((names, outcome))
    })?;
    outcome.inspect_err(|_| *session.shared.scripting.libraries.lock() = None)?;
    Ok(names)
}

/// Appends the libraries with these `names` at `end`, unless most of what is there is out of date.
fn store(
    libraries: &Libraries,
    names: &[String],
    end: Option<usize>,
    tx: &mut Tx,
) -> Result<(), TxError> {
    let mut records = Vec::new();
    // A record adds a name and two lengths to a source that holds the name itself.
    let Some(end) = end.filter(|end| *end <= 4 * libraries.source_bytes()) else {
        records.extend(stored::MARK);
        let all = libraries.iter().map(|(name, it)| (name.as_bytes(), Some(&it.source[..])));
        stored::encode(all, &mut records);
        return tx.put_string(STORAGE_KEY, &records, Ttl::Clear, Event::SILENT);
    };
    stored::encode(
        names.iter().map(|name| (name.as_bytes(), libraries.source(name))),
        &mut records,
    );
    if records.is_empty() {
        return Ok(());
    }
    tx.write_string_at(STORAGE_KEY, end, &records, Event::SILENT).map(drop)
}

fn install(
    session: &Session,
    tx: &mut Tx,
    sources: &[impl AsRef<[u8]>],
    conflict: OnConflict,
) -> Result<Vec<String>, CommandError> {
    if let Some(error) = lack_of_room(session, tx, &[])? {
        return Err(error);
    }
    change(session, tx, |libraries| {
        let names = libraries.install(sources, conflict, memory_limit(session))?;
        Ok((names, conflict != OnConflict::Flush))
    })
}

pub(super) fn fcall(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let run = Run::prepare(Kind::Function, session, tx, args)?;
    with_libraries(&session.shared.clone(), tx, |libraries, tx| {
        let function =
            libraries.find(run.subject).ok_or(CommandError::err("Function not found"))?;
        run.execute(function, session, tx, reply)
    })
}

pub(super) fn load(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let mut conflict = OnConflict::Refuse;
    while args.len() > 1 {
        if !args.eat("replace") {
            return Err(CommandError::err(format!(
                "Unknown option given: {}",
                String::from_utf8_lossy(args.bytes()?)
            )));
        }
        conflict = OnConflict::Replace;
    }
    reply.bulk(install(session, tx, args.rest(), conflict)?.concat());
    Ok(())
}

pub(super) fn restore(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let payload = args.bytes()?;
    if args.len() > 1 {
        return Err(args.unknown_subcommand());
    }
    let policies = [
        ("append", OnConflict::Append),
        ("replace", OnConflict::Replace),
        ("flush", OnConflict::Flush),
    ];
    let conflict = args.choice(&policies).unwrap_or(OnConflict::Append);
    if !args.is_empty() {
        return Err(CommandError::err(
            "Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE.",
        ));
    }
    let sources =
        rdb::restore_libraries(payload).map_err(|it| CommandError::err(it.to_string()))?;
    install(session, tx, &sources, conflict)?;
    reply.ok();
    Ok(())
}

pub(super) fn delete(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let name = String::from_utf8_lossy(args.bytes()?);
    change(session, tx, |libraries| {
        let removed = libraries.remove(&name).then(|| (vec![name.to_string()], true));
        removed.ok_or(CommandError::err("Library not found"))
    })?;
    reply.ok();
    Ok(())
}

/// This does not compile what is stored, so it also clears libraries that no longer load.
pub(super) fn flush(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    if args.len() > 1 {
        return Err(args.unknown_subcommand());
    }
    if !is_flush_mode(args) {
        return Err(CommandError::err("FUNCTION FLUSH only supports SYNC|ASYNC option"));
    }
    tx.exclusive()?;
    tx.in_db(Db::SYSTEM, |tx| {
        tx.begin(Intent::Write, &[STORAGE_KEY]).and_then(|()| tx.delete(STORAGE_KEY, Event::SILENT))
    })?;
    let scripting = &session.shared.scripting;
    scripting.figures.note_libraries(scripting.libraries.lock().insert(Libraries::default()));
    reply.ok();
    Ok(())
}

pub(super) fn dump(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.bulk(with_libraries(&session.shared, tx, |libraries, _| Ok(payload_of(libraries)))?);
    Ok(())
}

pub(super) fn list(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let (mut pattern, mut with_code) = (None, false);
    while let Some(word) = args.peek() {
        if !with_code && args.eat("withcode") {
            with_code = true;
        } else if pattern.is_none() && args.eat("libraryname") {
            let given =
                args.optional().ok_or(CommandError::err("library name argument was not given"))?;
            pattern = Some(args::pattern(given)?.to_ascii_lowercase());
        } else {
            return Err(CommandError::err(format!(
                "Unknown argument {}",
                String::from_utf8_lossy(word)
            )));
        }
    }
    let is_wanted = |name: &str| {
        pattern
            .as_ref()
            .is_none_or(|pattern| glob::matches(pattern, name.to_ascii_lowercase().as_bytes()))
    };
    with_libraries(&session.shared, tx, |libraries, _| {
        let wanted: Vec<_> = libraries.iter().filter(|(name, _)| is_wanted(name)).collect();
        reply.array(wanted.len());
        wanted.into_iter().for_each(|(name, library)| describe(name, library, with_code, reply));
        Ok(())
    })
}

fn describe(name: &str, library: &Library, with_code: bool, reply: &mut Reply) {
    reply.map(3 + usize::from(with_code));
    ["library_name", name, "engine", "LUA", "functions"]
        .into_iter()
        .for_each(|text| reply.bulk(text));
    reply.array(library.functions.len());
    for function in &library.functions {
        reply.map(3);
        ["name", &function.name, "description"].into_iter().for_each(|text| reply.bulk(text));
        reply.bulk_or_null(function.description.as_ref());
        reply.bulk("flags");
        reply.set(function.flags.names().count());
        function.flags.names().for_each(|flag| reply.status(flag));
    }
    if with_code {
        reply.bulk("library_code");
        reply.bulk(&library.source);
    }
}

pub(super) fn stats(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let Scripting { busy, figures, .. } = &session.shared.scripting;
    reply.map(2);
    reply.bulk("running_script");
    busy.describe_function(reply)?;
    reply.bulk("engines");
    reply.map(1);
    reply.bulk("LUA");
    reply.map(2);
    for (name, count) in
        [("libraries_count", &figures.libraries), ("functions_count", &figures.functions)]
    {
        reply.bulk(name);
        reply.count(count.load(Relaxed));
    }
    Ok(())
}
