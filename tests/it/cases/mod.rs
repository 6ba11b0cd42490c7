//! Command cases as data. Each `.txt` file here runs against Seawall and against Redis, which
//! keeps the expectations honest. `docs/testing.md` has the format.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::support::{Kind, Server, Value};

const ARROW: &str = " => ";

#[test]
fn against_seawall() {
    run_all(&Server::seawall(&[]));
}

#[test]
fn against_seawall_memory_only() {
    run_all(&Server::seawall(&["--save", ""]));
}

#[test]
fn against_redis() {
    let Some(redis) = Server::redis(&["--save", ""]) else { return };
    run_all(&redis);
}

/// The `.txt` files in a folder of `tests/it`; with `SEAWALL_FAMILY=a,b`, only those.
pub fn family_files(folder: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it").join(folder);
    if let Ok(families) = std::env::var("SEAWALL_FAMILY") {
        return families.split(',').map(|family| folder.join(format!("{family}.txt"))).collect();
    }
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.filter(|path| path.extension().is_some_and(|end| end == "txt"));
    files.collect::<BTreeSet<_>>().into_iter().collect()
}

fn run_all(server: &Server) {
    let failures: Vec<_> =
        family_files("cases").iter().flat_map(|path| run_file(server, path)).collect();
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
}

/// Returns the failures, and under `SEAWALL_RECORD` completes bare lines with Redis's replies.
fn run_file(server: &Server, path: &Path) -> Vec<String> {
    let on_redis = server.kind() == Kind::Redis;
    let recording = on_redis && std::env::var_os("SEAWALL_RECORD").is_some();
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    let mut failures = Vec::new();
    let mut client = None;
    assert!(
        lines.iter().find(|line| !is_comment(line)).is_some_and(|line| line.starts_with("== ")),
        "{path:?} must open with `== title`"
    );

    for (index, line) in lines.iter_mut().enumerate().filter(|(_, line)| !is_comment(line)) {
        if line.starts_with("== ") {
            client = (!(on_redis && line.ends_with("[seawall]"))).then(|| server.client());
            server.client().ok("FLUSHALL");
            continue;
        }
        let Some(client) = &mut client else { continue };
        if let Some(millis) = line.strip_prefix("sleep ") {
            std::thread::sleep(Duration::from_millis(millis.parse().unwrap()));
            continue;
        }
        let (request, expected) = line.split_once(ARROW).unwrap_or((line, ""));
        let reply = if request == "read" { client.read() } else { client.run(request) };
        if expected.is_empty() && recording {
            *line = format!("{request}{ARROW}{reply}").trim_end().to_owned();
        } else if !meets(&reply, expected) {
            failures.push(format!("{}:{}: {line}\n    got {reply}", path.display(), index + 1));
        }
    }
    if recording {
        fs::write(path, lines.join("\n") + "\n").unwrap();
    }
    failures
}

fn is_comment(line: &str) -> bool {
    line.is_empty() || line.starts_with('#')
}

fn meets(reply: &Value, expected: &str) -> bool {
    let shown = |reply: &Value| reply.to_string().trim_end().to_owned();
    match expected.split_once(' ') {
        Some(("sorted", rest)) => meets(&reply.clone().sorted(), rest),
        Some(("sorted-pairs", rest)) => meets(&reply.clone().sorted_pairs(), rest),
        Some(("matches", pattern)) => {
            regex::Regex::new(&format!("^(?:{pattern})$")).unwrap().is_match(&shown(reply))
        }
        Some(("between", bounds)) => {
            let (low, high) = bounds.split_once(' ').expect("two bounds");
            let range = low.parse().unwrap()..=high.parse().unwrap();
            matches!(reply, Value::Int(number) if range.contains(number))
        }
        _ if expected == "ok" => !reply.is_error(""),
        _ => shown(reply) == expected,
    }
}
