use std::fs;

use fastrand::Rng;

use super::{Target, halves, pick};
use crate::{
    base::words,
    command::FAMILIES,
    config::{Config, Setting, raw_lines},
    session::Shared,
};

/// A configuration file, a zero byte, and lines for `CONFIG SET`. If the file is accepted, then
/// after those and `CONFIG REWRITE` it reads back as the settings that are in force.
pub const CONFIGURATION: Target = Target { check, generate };

fn generate(random: &mut Rng) -> Vec<u8> {
    const VALUES: &str = r#"yes no 0 1 -1 65536 1kb 9gb 10% "" "a\x20b" 'c' "\xff" 9223372036854775807 KEA always normal"#;
    const RULES: &str =
        r"on off >p #00 ~k* %R~a %W~ &* +@all -@write +config|get -set (~a +get) reset nopass";
    let settings: Vec<_> = Setting::all().collect();
    let defaults = Config::default();
    let line = |random: &mut Rng| {
        let setting = *random.choice(&settings).unwrap();
        let mut some = |pool| (0..random.u8(1..5)).map(|_| pick(random, pool)).collect::<Vec<_>>();
        let (rules, values) = (some(RULES).join(" "), some(VALUES));
        let line = match random.u8(..12) {
            0 => format!("user {} {rules}", pick(random, "default ann")),
            1 => format!("rename-command {} {}", pick(random, "get keys"), values[0]),
            2 => format!("# {rules}"),
            3 => format!("{} {}", setting.name(), values.join(" ")),
            4..7 => format!("{} {}", setting.name(), values[0]),
            _ => format!("{} \"{}\"", setting.name(), defaults.get(setting)),
        };
        line + pick(random, "\n \n \r\n \r")
    };
    let mut lines = || (0..random.u8(..5)).map(|_| line(random)).collect::<String>();
    [lines(), lines()].join("\0").into()
}

fn check(data: &[u8]) {
    let (text, changes) = halves(data, 0);
    // These would have it look outside its own folder.
    let names_a_path = |line| {
        let name = words::split(line).ok().and_then(|words| words.into_iter().next());
        name.is_some_and(|name| matches!(&*name.to_ascii_lowercase(), b"include" | b"dir"))
    };
    if raw_lines(text).any(|(_, line)| names_a_path(line)) {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let load = || Config::from_args(&[file.path().display().to_string()]);
    let Ok(mut config) = load() else { return };
    if config.aclfile.is_none() && config.tls_port == 0 && !config.users.is_empty() {
        let _either = Shared::check(FAMILIES, &config);
    }

    for (_, line) in raw_lines(changes) {
        let Ok(words) = words::split(line) else { continue };
        let mut changed = config.clone();
        if let [name, value @ ..] = &words[..]
            && let (Some(setting), Ok(value)) =
                (Setting::find(name), String::from_utf8(value.join(&b' ')))
            && changed.change(setting, &value).is_ok()
        {
            config = changed;
        }
    }
    config.rewrite(&[], &|_| Ok(Vec::new())).unwrap();
    let reread = load().unwrap();
    for setting in Setting::all() {
        assert_eq!(reread.get(setting), config.get(setting), "{}", setting.name());
    }
}
