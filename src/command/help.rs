//! The `HELP` subcommand of any container, written from its rows.

use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, Arity, Command, Flags, Outcome, SPECS},
};

pub(super) const ROW: Command = Command::new("help", Arity::Exactly(2), help)
    .flags(&[Flags::LOADING, Flags::STALE])
    .docs("1.0.0", "O(1)", "", "Lists the subcommands.");

fn help(_: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let parent = args.command().trim_end_matches("|help");
    let subcommands =
        SPECS.iter().find(|spec| spec.name == parent).map_or(&[][..], |it| it.row.subcommands);
    reply.array(1 + 2 * subcommands.len());
    reply.status(format!(
        "{} <subcommand> [<arg> [value] [opt] ...]. Subcommands are:",
        parent.to_uppercase()
    ));
    for row in subcommands {
        reply.status(format!("{} {}", row.name.to_uppercase(), row.docs.syntax).trim_end());
        reply.status(format!("    {}", row.docs.summary));
    }
    Ok(())
}
