//! The `COMMAND` command, which answers from the table.

use super::{
    ANY_STATE, syntax,
    syntax::{Argument, Shape},
};
use crate::{
    base::glob,
    command::help,
    engine::Tx,
    resp::Reply,
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Flags, Keys, Outcome, Session,
        acl, table::Spec,
    },
};

#[rustfmt::skip]
pub(in crate::command) static FAMILY: Family = Family::new("server", Acl::CONNECTION, &[
    Command::session("command", AtLeast(1), info).flags(ANY_STATE).subcommands(&[
        Command::session("count", Exactly(2), count).flags(ANY_STATE)
            .docs("2.8.13", "O(1)", "", "Counts the commands."),
        Command::session("docs", AtLeast(2), docs).flags(ANY_STATE)
            .docs("7.0.0", "O(N)", "[command-name [command-name ...]]", "Documents commands."),
        Command::session("getkeys", AtLeast(3), getkeys).flags(ANY_STATE)
            .docs("2.8.13", "O(N)", "command [arg [arg ...]]", "Picks the keys out of a request."),
        Command::session("getkeysandflags", AtLeast(3), getkeysandflags).flags(ANY_STATE)
            .docs("7.0.0", "O(N)", "command [arg [arg ...]]", "Picks out the keys, with what is done to each."),
        Command::session("info", AtLeast(2), info).flags(ANY_STATE)
            .docs("2.8.13", "O(N)", "[command-name [command-name ...]]", "Gives commands' arity, flags and keys."),
        Command::session("list", AtLeast(2), list).flags(ANY_STATE)
            .docs("7.0.0", "O(N)", "[FILTERBY <MODULE module-name|ACLCAT category|PATTERN pattern>]",
                "Lists the commands' names."),
        help::ROW,
    ]).docs("2.8.13", "O(N)", "", "Gives every command's arity, flags and keys."),
]);

/// The commands that the arguments name, or all.
fn chosen(session: &Session, mut args: Args) -> Vec<Option<&'static Spec>> {
    let table = &session.shared.table;
    let find = |name: &&[u8]| {
        let mut words = name.splitn(2, |byte| *byte == b'|');
        let command = table.named(words.next()?)?;
        words.next().map_or(Some(command), |sub| command.subcommand(sub).ok())
    };
    if args.is_empty() {
        table.commands().map(Some).collect()
    } else {
        args.rest().iter().map(find).collect()
    }
}

fn count(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.count(session.shared.table.commands().count());
    Ok(())
}

fn list(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let commands = session.shared.table.commands();
    let mut specs: Vec<_> =
        commands.flat_map(|spec| [spec].into_iter().chain(spec.subcommands())).collect();
    if args.eat("filterby") {
        let (kind, wanted) =
            (args.bytes()?.to_ascii_lowercase(), args.bytes()?.to_ascii_lowercase());
        match &kind[..] {
            b"module" => specs.retain(|spec| wanted == b"rejson" && spec.group == "json"),
            b"aclcat" => specs
                .retain(|spec| acl::category(&wanted).is_some_and(|it| spec.acl.intersects(it))),
            b"pattern" => specs.retain(|spec| glob::matches(&wanted, spec.name.as_bytes())),
            _ => return Err(CommandError::Syntax),
        }
    }
    args.end()?;
    reply.bulks(specs.iter().map(|spec| &spec.name));
    Ok(())
}

fn keys_of<'a>(
    session: &Session,
    mut args: Args<'a>,
) -> Result<Vec<(&'a [u8], Access)>, CommandError> {
    let words = args.rest();
    let mut spec = session.shared.table.named(words[0]);
    if let (Some(command), [_, name, ..]) = (spec.filter(|it| !it.subcommands().is_empty()), words)
    {
        spec = command.subcommand(name).ok();
    }
    let spec = spec.ok_or(CommandError::err("Invalid command specified"))?;
    if spec.row.keys[0].is_none() {
        return Err(CommandError::err("The command has no key arguments"));
    }
    if !spec.row.arity.allows(words.len()) {
        return Err(CommandError::err("Invalid number of arguments specified for command"));
    }
    let keys: Vec<_> = acl::accesses(spec, words).collect();
    if keys.is_empty() && !spec.row.flags.contains(Flags::NO_MANDATORY_KEYS) {
        return Err(CommandError::err("Invalid arguments specified for command"));
    }
    Ok(keys)
}

fn getkeys(session: &mut Session, _: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    reply.bulks(keys_of(session, args)?.into_iter().map(|(key, _)| key));
    Ok(())
}

fn getkeysandflags(session: &mut Session, _: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let keys = keys_of(session, args)?;
    reply.array(keys.len());
    for (key, access) in keys {
        reply.array(2);
        reply.bulk(key);
        write_flags(access_flags(access), reply);
    }
    Ok(())
}

fn access_flags(access: Access) -> &'static [&'static str] {
    match access {
        Access::Inspect => &["RO"],
        Access::Read => &["RO", "access"],
        Access::Insert => &["RW", "insert"],
        Access::Update => &["RW", "update"],
        Access::Remove => &["RW", "delete"],
        Access::ReadUpdate => &["RW", "access", "update"],
        Access::Take => &["RW", "access", "delete"],
        Access::Overwrite => &["OW", "update"],
        Access::Delete => &["RM", "delete"],
    }
}

fn write_flags(flags: &[impl AsRef<[u8]>], reply: &mut Reply) {
    reply.set(flags.len());
    flags.iter().for_each(|flag| reply.status(flag));
}

fn info(session: &mut Session, _: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let specs = chosen(session, args);
    reply.array(specs.len());
    for spec in specs {
        match spec {
            Some(spec) => write_info(spec, reply),
            None => reply.null(),
        }
    }
    Ok(())
}

/// The first key, the last (negative from the end) and the step, if they do not depend on values.
fn fixed_range(keys: Keys) -> Option<[i64; 3]> {
    match keys {
        Keys::At(at) => Some([at as i64, at as i64, 1]),
        Keys::From { first, step, skip_last } => {
            Some([first as i64, -1 - skip_last as i64, step as i64])
        }
        Keys::Counted { .. } | Keys::Find(_) => None,
    }
}

fn write_info(spec: &Spec, reply: &mut Reply) {
    let groups: Vec<_> = spec.row.keys.iter().flatten().collect();
    let ranges = || groups.iter().map(|(keys, _)| fixed_range(*keys));
    // The patterns of `SORT_RO` lead to keys that no row can name.
    let has_movable_keys = ranges().any(|range| range.is_none()) || spec.name == "sort_ro";
    let shown = spec.row.flags - (Flags::MAY_REPLICATE | Flags::NOT_QUEUED | Flags::PUSHES);
    let mut flags: Vec<_> = shown.iter_names().map(|(name, _)| name.to_ascii_lowercase()).collect();
    flags.extend(has_movable_keys.then(|| "movablekeys".into()));
    let categories: Vec<_> =
        acl::category_names(spec.acl).iter().map(|name| format!("@{name}")).collect();
    let range = ranges().flatten().reduce(|[first, ..], [_, last, step]| [first, last, step]);

    reply.array(10);
    reply.bulk(&spec.name);
    reply.int(match spec.row.arity {
        Exactly(words) => words as i64,
        AtLeast(words) => -(words as i64),
    });
    write_flags(&flags, reply);
    range.unwrap_or_default().into_iter().for_each(|number| reply.int(number));
    write_flags(&categories, reply);
    reply.set(0);
    reply.set(groups.len());
    groups.iter().for_each(|(keys, access)| write_key_spec(*keys, *access, reply));
    reply.array(spec.subcommands().len());
    spec.subcommands().iter().for_each(|sub| write_info(sub, reply));
}

fn write_key_spec(keys: Keys, access: Access, reply: &mut Reply) {
    reply.map(3);
    write_flags(access_flags(access), reply.field("flags"));
    let mut step = |name: &str, kind: &str, fields: &[(&str, i64)]| {
        reply.field(name).map(2);
        reply.field("type").bulk(kind);
        reply.field("spec").map(fields.len());
        fields.iter().for_each(|(name, value)| reply.field(name).int(*value));
    };
    if let Some([first, last, stride]) = fixed_range(keys) {
        step("begin_search", "index", &[("index", first)]);
        step("find_keys", "range", &[("lastkey", last.min(0)), ("keystep", stride), ("limit", 0)]);
    } else if let Keys::Counted { at, step: stride } = keys {
        step("begin_search", "index", &[("index", at as i64)]);
        step(
            "find_keys",
            "keynum",
            &[("keynumidx", 0), ("firstkey", 1), ("keystep", stride as i64)],
        );
    } else {
        step("begin_search", "unknown", &[]);
        step("find_keys", "unknown", &[]);
    }
}

fn docs(session: &mut Session, _: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    write_docs(&chosen(session, args).into_iter().flatten().collect::<Vec<_>>(), reply);
    Ok(())
}

fn write_docs(specs: &[&Spec], reply: &mut Reply) {
    reply.map(specs.len());
    for spec in specs {
        let docs = spec.row.docs;
        let mut texts = vec![
            ("summary", docs.summary),
            ("since", docs.since),
            ("group", spec.group),
            ("complexity", docs.complexity),
        ];
        texts.retain(|(_, text)| !text.is_empty());
        let (arguments, subcommands) =
            (syntax::parse(docs.syntax), Vec::from_iter(spec.subcommands()));
        reply.field(&spec.name).map(
            texts.len() + usize::from(!arguments.is_empty()) + usize::from(!subcommands.is_empty()),
        );
        texts.into_iter().for_each(|(name, text)| reply.field(name).bulk(text));
        if !arguments.is_empty() {
            write_arguments(&arguments, reply.field("arguments"));
        }
        if !subcommands.is_empty() {
            write_docs(&subcommands, reply.field("subcommands"));
        }
    }
}

fn write_arguments(arguments: &[Argument], reply: &mut Reply) {
    reply.array(arguments.len());
    for argument in arguments {
        let flags = [(argument.optional, "optional"), (argument.multiple, "multiple")];
        let flags: Vec<_> =
            flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        reply.map(3 + usize::from(!flags.is_empty()));
        reply.field("name").bulk(argument.name());
        if !flags.is_empty() {
            write_flags(&flags, reply.field("flags"));
        }
        match &argument.shape {
            Shape::Token(token) => {
                reply.field("type").bulk("pure-token");
                reply.field("token").bulk(token);
            }
            Shape::Value(name) => {
                reply.field("type").bulk(if *name == "key" { "key" } else { "string" });
                reply.field("display_text").bulk(name);
            }
            Shape::OneOf(parts) | Shape::Block(parts) => {
                reply.field("type").bulk(if matches!(argument.shape, Shape::OneOf(_)) {
                    "oneof"
                } else {
                    "block"
                });
                write_arguments(parts, reply.field("arguments"));
            }
        }
    }
}
