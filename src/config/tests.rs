use std::{collections::HashSet, fs};

use tempfile::TempDir;

use super::*;

fn load(text: &str, options: &[&str]) -> (TempDir, Result<Config, String>) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("redis.conf");
    fs::write(&file, text).unwrap();
    fs::write(folder.path().join("more.conf"), "timeout 7\nsave 5 5\n").unwrap();
    let args = [&[file.to_str().unwrap()], options].concat();
    let args: Vec<_> = args.into_iter().map(String::from).collect();
    (folder, Config::from_args(&args).map_err(|error| error.to_string()))
}

fn setting(name: &str) -> Setting {
    Setting::find(name.as_bytes()).unwrap()
}

#[test]
fn names_are_unique_and_values_read_back() {
    let mut config = Config::default();
    let mut seen = HashSet::new();
    for setting in Setting::all() {
        assert!(setting.names().all(|name| seen.insert(name)), "{}", setting.name());
        let shown = config.get(setting);
        config.set(setting, &shown).unwrap();
        assert_eq!(config.get(setting), shown);
    }
}

#[test]
fn files_are_read_as_people_save_them() {
    let text = "\u{feff}PORT 7000\r\n\r\n  # note\r\tRequirePass \"a b\"\r\nMAXMEMORY 1GB\r\n\
                save 900 1\r\ninclude mo*.conf\r\nappendfsync ALWAYS\r\nhz 20";
    let config = load(text, &["--port=7001", "--bind", "::1", "-10.0.0.1"]).1.unwrap();
    assert_eq!((config.port, config.timeout, config.maxmemory), (7001, 7, 1 << 30));
    assert_eq!(config.requirepass.as_deref(), Some("a b"));
    assert_eq!(config.bind, ["::1", "-10.0.0.1"]);
    assert_eq!(config.appendfsync, AppendFsync::Always);
    assert_eq!(config.get(setting("save")), "900 1 5 5");
    assert_eq!(config.get(setting("hz")), "20");
}

#[test]
fn arguments_are_read_as_redis_server_reads_them() {
    for (arguments, name, value) in [
        (&["--save \"\""][..], "appendonly", "no"),
        (&["--save", "\"\""], "appendonly", "no"),
        (&["--save", "--port", "1"], "appendonly", "no"),
        (&["--save", "1 2", "--save 3 4"], "save", "1 2 3 4"),
        (&["--maxmemory '700mb'"], "maxmemory", "734003200"),
        (&["--maxmemory ", "1kb"], "maxmemory", "1024"),
        (&["--requirepass \"p=w\"\n"], "requirepass", "p=w"),
        (&["--requirepass", "\"pw\""], "requirepass", "\"pw\""),
        (&["--requirepass=a 'b'"], "requirepass", "a 'b'"),
        (&["--requirepass", "--pw", "--port", "1"], "requirepass", "--pw"),
        (&["--requirepass", "--help"], "requirepass", "--help"),
        (&["--replicaof host", "7"], "replicaof", "host 7"),
    ] {
        assert_eq!(load("", arguments).1.unwrap().get(setting(name)), value, "{arguments:?}");
    }
    assert!(load("", &["--requirepass \"a"]).1.err().unwrap().contains("unbalanced quotes"));
}

#[test]
fn the_json_module_counts_as_loaded() {
    for line in ["loadmodule /usr/lib/redis/modules/rejson.so", "loadmodule librejson.so A 1"] {
        assert_eq!(load(line, &[]).1.err(), None);
    }
}

#[test]
fn errors_name_file_line_and_reason() {
    for (line, reason) in [
        ("import-mode yes", "import-mode: Seawall has no import mode"),
        ("loadmodule x.so", "cannot load modules"),
        ("prot 1", "prot: unknown directive"),
        ("port 70000", "between 0 and 65535"),
        ("port 1 # why", "a comment needs a line of its own"),
        ("requirepass \"a", "unbalanced quotes"),
        ("include absent.conf", "cannot read"),
        ("include redis.conf", "files include each other"),
    ] {
        let error = load(&format!("# first\n{line}\n"), &[]).1.err().unwrap();
        assert!(error.contains("redis.conf, line 2: ") && error.contains(reason), "{error}");
    }
}

#[test]
fn only_an_empty_save_without_appendonly_is_memory_only() {
    for (text, durable) in [
        ("", true),
        ("appendonly no", true),
        ("save \"\"", false),
        ("save \"\"\nappendonly yes", true),
        ("save \"\"\nsave 1 1", true),
    ] {
        let mut config = load(text, &[]).1.unwrap();
        assert_eq!(config.is_durable(), durable, "{text}");
        config.change(setting("save"), "").unwrap();
        assert_eq!(config.is_durable(), durable, "{text}");
        assert!(config.change(setting("appendonly"), if durable { "no" } else { "yes" }).is_err());
    }
}

#[test]
fn rewrite_keeps_comments_and_the_mode() {
    let text = "# mine\ntimeout 1\ninclude more.conf\nLUA-TIME-LIMIT 9\n# end\nappendonly no";
    let (_folder, config) = load(text, &[]);
    let mut config = config.unwrap();
    for (name, value) in
        [("timeout", "3"), ("busy-reply-threshold", "8"), ("save", ""), ("requirepass", "é \"'\\")]
    {
        config.change(setting(name), value).unwrap();
    }
    config.rewrite(&[], &|_| Ok(Vec::new())).unwrap();

    let file = config.file.clone().unwrap();
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.starts_with("# mine\ninclude more.conf\nlua-time-limit 8\n# end\n"), "{text}");
    let reread = Config::from_args(&[file.display().to_string()]).unwrap();
    for setting in Setting::all() {
        assert_eq!(reread.get(setting), config.get(setting), "{}", setting.name());
    }
}

#[test]
fn the_manual_has_a_row_for_every_directive() {
    let manual = include_str!("../../docs/configuration.md");
    for Directive { names, default, summary, .. } in DIRECTIVES {
        let row = manual.lines().find(|line| line.starts_with(&format!("| `{}`", names[0])));
        assert!(
            row.is_some_and(|row| row.contains(default) && row.contains(summary)),
            "docs/configuration.md needs the row: | `{}` | `{default}` | | {summary} |",
            names[0]
        );
    }
}

#[test]
fn the_example_file_shows_true_defaults_and_valid_suggestions() {
    let (defaults, mut shown) = (Config::default(), 0);
    for line in include_str!("../../deploy/seawall.conf").lines() {
        let Some(directive) = line.strip_prefix("# ") else { continue };
        let name = directive.split_whitespace().next().unwrap_or_default();
        let Some(setting) = Setting::find(name.as_bytes()) else { continue };
        let config = load(directive, &[]).1.unwrap();
        let is_suggestion = directive.starts_with(' ');
        assert!(is_suggestion || config.get(setting) == defaults.get(setting), "{line}");
        shown += 1;
    }
    assert!(shown > 10);
}
