//! `seawall check`: verifies a stopped store, and salvages a damaged one.

use std::{
    fmt::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use super::program::print;
use crate::{
    base::Error,
    engine,
    engine::{Engine, STORE_FOLDER},
};

/// The store that `path` names: itself, or the one that a server with this `dir` has.
fn store_in(path: &str) -> PathBuf {
    let path = Path::new(path);
    if Engine::holds_store(path) { path.to_owned() } else { path.join(STORE_FOLDER) }
}

pub(super) fn run(arguments: &[String]) -> Result<ExitCode, Error> {
    let (dir, new_dir) = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => (".", None),
        [dir] if !dir.starts_with('-') => (dir, None),
        ["--salvage", new_dir] => (".", Some(new_dir)),
        [dir, "--salvage", new_dir] | ["--salvage", new_dir, dir] => (dir, Some(new_dir)),
        _ => return Err(Error::config("usage: seawall check [DIR] [--salvage NEW_DIR]")),
    };
    let (store, salvage) = (store_in(dir), new_dir.map(store_in));
    // sled meets some damage with a panic for every page. Each becomes a finding.
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|place| place.file().contains("sled")) {
            hook(panic);
        }
    }));
    let found = engine::check(&store, salvage.as_deref())?;

    let mut text = String::new();
    let mut say = |line: String| writeln!(text, "{line}").expect("a string takes any text");
    say(format!("{} of {} keys are readable.", found.readable_keys, found.expected_keys));
    say(format!("The journal has {} changes since the last checkpoint.", found.journal_effects));
    if found.torn_tail {
        say("It ends in an unfinished write, which the next start cuts off.".into());
    }
    found.problems.iter().for_each(|problem| say(format!("Problem: {problem}")));
    say(match found.problem_count {
        0 => format!("{} is sound.", store.display()),
        count => format!("{} is damaged: {count} problems.", store.display()),
    });
    match (new_dir, found.problem_count) {
        (Some(new_dir), 0) => say(format!("Its keys are in a new store: use --dir {new_dir}")),
        (Some(new_dir), _) => say(format!(
            "The readable keys, some perhaps out of date, are in a new store: use --dir {new_dir}"
        )),
        (None, 0) => {}
        (None, _) => {
            say("Restore a backup, or keep what is readable with --salvage NEW_DIR.".into())
        }
    }
    let printed = print(&text);
    Ok(if found.problem_count == 0 { printed } else { ExitCode::from(2) })
}
