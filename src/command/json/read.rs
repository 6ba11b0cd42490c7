//! The commands that read. With JSONPath they answer for each value, and with a legacy path for the first.

use indexmap::IndexMap;

use super::{
    WRONG_TYPE, no_key, no_path, no_path_or, optional_path,
    output::{Expansion, Layout, Text, nested_lists},
    with_document,
};
use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::{
        Object,
        json::{Budget, Document, JsonError, Node, Nodes, Number, Path, Type, nearest, quoted},
    },
};

fn select<'a>(document: &'a Document, path: &Path<'_>) -> Result<Nodes<'a>, JsonError> {
    path.select(document.root(), Budget::new().allow(document.root()))
}

fn null(reply: &mut Reply) -> Outcome {
    reply.null();
    Ok(())
}

/// Answers for the values at a path. `if_none` answers for a legacy path that names none.
fn each(
    document: &Document,
    path: &Path<'_>,
    reply: &mut Reply,
    if_none: impl FnOnce(&mut Reply) -> Outcome,
    mut answer: impl FnMut(Node<'_>, &mut Reply, &mut Budget) -> Outcome,
) -> Outcome {
    let budget = &mut Budget::new();
    let nodes = path.select(document.root(), budget.allow(document.root()))?;
    if path.is_legacy() {
        return match nodes.first() {
            Some(&first) => answer(first, reply, budget),
            None => if_none(reply),
        };
    }
    reply.array(nodes.len());
    nodes.into_iter().try_for_each(|node| {
        answer(node, reply, budget)?;
        Ok(reply.check_limit()?)
    })
}

pub(super) fn get(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let (mut layout, mut expansion) = (Layout::default(), None);
    let mut paths = smallvec::SmallVec::<[&[u8]; 2]>::new();
    while let Some(word) = args.peek() {
        if word.starts_with(b"$") {
            paths.push(args.bytes()?);
        } else if args.eat("indent") {
            layout.indent = args.bytes()?;
        } else if args.eat("newline") {
            layout.newline = args.bytes()?;
        } else if args.eat("space") {
            layout.space = args.bytes()?;
        } else if !reply.is_resp3() && !paths.is_empty() && args.eat("format") {
            args.bytes()?;
        } else if args.eat("format") {
            expansion = Expansion::parse(&mut args, "STRING", reply)?;
        } else if !args.eat("noescape") {
            paths.push(args.bytes()?);
        }
    }
    if paths.is_empty() {
        paths.push(b".");
    }
    with_document(tx, key, |document| match (document, &paths[..], expansion) {
        (None, ..) => null(reply),
        (Some(document), [path], None) => {
            let path = Path::parse(path)?;
            as_text(&select(document, &path)?, &path, layout, reply)
        }
        (Some(document), ..) => get_many(document.root(), &paths, (layout, expansion), reply),
    })
}

fn as_text(nodes: &[Node<'_>], path: &Path<'_>, layout: Layout<'_>, reply: &mut Reply) -> Outcome {
    match nodes {
        _ if !path.is_legacy() => Text::reply(reply, layout, |it| it.array(nodes.iter().copied())),
        [] => Err(no_path()),
        [first, ..] if layout == Layout::default() => {
            reply.bulk(first.text());
            Ok(())
        }
        [first, ..] => Text::reply(reply, layout, |text| text.value(*first)),
    }
}

fn get_many(
    root: Node<'_>,
    paths: &[&[u8]],
    (layout, expansion): (Layout<'_>, Option<Expansion>),
    reply: &mut Reply,
) -> Outcome {
    let budget = &mut Budget::new();
    budget.allow(root);
    let (mut found, mut is_legacy) = (Vec::new(), true);
    for text in paths {
        let path = Path::parse(text)?;
        is_legacy &= path.is_legacy();
        found.push(path.select(root, budget)?);
    }
    if let Some(expansion) = expansion {
        reply.array(found.len());
        return found.into_iter().try_for_each(|nodes| {
            reply.array(nodes.len());
            nodes.into_iter().try_for_each(|node| expansion.reply(node, layout, reply))
        });
    }
    if is_legacy && found.iter().any(Nodes::is_empty) {
        return Err(no_path());
    }
    let names = paths.iter().map(|path| quoted(&String::from_utf8_lossy(path)));
    let members: IndexMap<_, _> = names.zip(found).collect();
    Text::reply(reply, layout, |text| {
        text.object(
            members,
            |text, nodes| {
                if is_legacy { text.value(nodes[0]) } else { text.array(nodes) }
            },
        )
    })
}

pub(super) fn mget(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let keys = args.take(args.len() - 1)?;
    let (path, budget) = (Path::parse(args.bytes()?)?, &mut Budget::new());
    reply.array(keys.len());
    for key in keys {
        let answered = with_document(tx, key, |document| {
            let Some(root) = document.map(Document::root) else { return null(reply) };
            match &path.select(root, budget.allow(root))?[..] {
                [] if path.is_legacy() => null(reply),
                nodes => as_text(nodes, &path, Layout::default(), reply),
            }
        });
        match answered {
            Err(CommandError::Coded(message)) if message == WRONG_TYPE => reply.null(),
            other => other?,
        }
        reply.check_limit()?;
    }
    Ok(())
}

pub(super) fn resp(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    with_document(tx, key, |document| {
        let Some(document) = document else { return null(reply) };
        each(document, &path, reply, |_| Err(no_path()), |it, reply, _| nested_lists(it, reply))
    })
}

pub(super) fn kind(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    with_document(tx, key, |document| {
        if reply.is_resp3() {
            reply.array(1);
        }
        let Some(document) = document else { return null(reply) };
        each(document, &path, reply, null, |node, reply, _| {
            let is_integer = matches!(node.number(), Some(Number::Int(_)));
            reply.bulk(if is_integer { "integer" } else { node.kind().name() });
            Ok(())
        })
    })
}

pub(super) fn length(
    kind: Type,
    tx: &mut Tx<'_>,
    mut args: Args<'_>,
    reply: &mut Reply,
) -> Outcome {
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    with_document(tx, key, |document| match document {
        None if path.is_legacy() => null(reply),
        None if kind == Type::Object => Err(no_path_or("not an object")),
        None => Err(no_key()),
        Some(document) => {
            let if_none =
                |reply: &mut _| if kind == Type::Object { null(reply) } else { Err(no_path()) };
            each(document, &path, reply, if_none, |node, reply, budget| {
                match (node.kind() == kind, path.is_legacy()) {
                    (true, _) => {
                        budget.spend(node.search_bytes())?;
                        reply.count(node.string().map_or_else(|| node.len(), |it| it.len()));
                    }
                    (false, false) => reply.null(),
                    _ if kind == Type::Array => return Err(no_path_or("not an array")),
                    _ => return Err(JsonError::Expected(kind.name()).into()),
                }
                Ok(())
            })
        }
    })
}

pub(super) fn objkeys(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    with_document(tx, key, |document| match document {
        None if path.is_legacy() => null(reply),
        None => Err(no_key()),
        Some(document) => each(document, &path, reply, null, |node, reply, _| match node.kind() {
            Type::Object => {
                reply.array(node.len());
                node.children().for_each(|member| reply.bulk(member.unquoted_name()));
                Ok(())
            }
            _ if path.is_legacy() => Err(no_path_or("not an object")),
            _ => null(reply),
        }),
    })
}

pub(super) fn arrindex(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, Path::parse(args.bytes()?)?);
    let wanted = Document::parse(args.bytes()?)?;
    let mut bound = || if args.is_empty() { Ok(0) } else { args.int() };
    let (start, stop) = (bound()?, bound()?);
    if !args.is_empty() {
        return Err(args.wrong_arity());
    }
    let search = |array: Node<'_>, reply: &mut Reply, budget: &mut Budget| {
        match array.kind() {
            Type::Array => budget.spend(array.text().len())?,
            _ if path.is_legacy() => return Err(JsonError::Expected("array").into()),
            _ => return null(reply),
        }
        let first = nearest(start, array.len());
        let end = match stop {
            1.. => stop as usize,
            _ => array.len().saturating_add_signed(stop as isize),
        };
        for (position, element) in (first..end).zip(array.children_from(first)) {
            budget.spend(wanted.root().search_bytes())?;
            if element.equals(wanted.root(), |a, b| a == b) {
                reply.count(position);
                return Ok(());
            }
        }
        reply.int(-1);
        Ok::<_, CommandError>(())
    };
    with_document(tx, key, |document| {
        each(document.ok_or_else(no_path)?, &path, reply, |_| Err(no_path()), search)
    })
}

/// A value takes its text. A whole document also takes what finds the way in it.
pub(super) fn memory(tx: &mut Tx<'_>, mut args: Args<'_>, reply: &mut Reply) -> Outcome {
    let (key, path) = (args.key()?, optional_path(&mut args)?);
    with_document(tx, key, |document| {
        let Some(document) = document else {
            if path.is_legacy() {
                reply.int(0)
            } else {
                reply.array(0)
            }
            return Ok(());
        };
        let bytes =
            |it: Node<'_>| if path.is_root() { document.heap_bytes() } else { it.text().len() };
        each(
            document,
            &path,
            reply,
            |_| Err(no_path()),
            |node, reply, _| {
                reply.count(bytes(node));
                Ok(())
            },
        )
    })
}
