//! Splits the command line as `redis-server` does.

use crate::base::{Error, words};

/// Options of the program itself, which take no value.
const FLAGS: [&str; 3] = ["check-config", "help", "version"];

/// `[FILE.conf] [--directive value ...] [-]`
#[derive(Default)]
pub(crate) struct Arguments {
    pub(super) file: Option<String>,
    pub(crate) reads_stdin: bool,
    /// Each a name and its values.
    pub(super) options: Vec<(String, Vec<String>)>,
    flags: Vec<String>,
}

impl Arguments {
    pub(crate) fn parse(arguments: &[String]) -> Result<Self, Error> {
        let mut parsed = Self::default();
        let mut needs_value = false;
        for (at, argument) in arguments.iter().enumerate() {
            let option = argument.strip_prefix("--").filter(|_| !needs_value);
            needs_value = false;
            match (option, parsed.options.last_mut()) {
                _ if argument == "-" && (at == 0 || at == arguments.len() - 1) => {
                    parsed.reads_stdin = true;
                }
                (Some(flag), _) if FLAGS.contains(&flag) => parsed.flags.push(flag.into()),
                (Some(option), _) => {
                    let (name, values) = split_option(option)?;
                    // Scripts that build `--save $POINTS` from nothing mean `--save ""`.
                    needs_value = values.is_empty() && !name.eq_ignore_ascii_case("save");
                    parsed.options.push((name, values));
                }
                (None, Some((_, values))) => values.push(argument.clone()),
                (None, None) if parsed.file.is_none() => parsed.file = Some(argument.clone()),
                (None, None) => {
                    let message = format!("unexpected argument '{argument}'; try --help");
                    return Err(Error::config(message));
                }
            }
        }
        Ok(parsed)
    }

    pub(crate) fn has_flag(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag == name)
    }
}

/// An argument such as `--save ""` is a line of a file. In `--port=1` the value is taken as it is.
fn split_option(option: &str) -> Result<(String, Vec<String>), Error> {
    let name = option.split(|it: char| it == '=' || it.is_ascii_whitespace()).next().unwrap_or("");
    let rest = &option[name.len()..];
    let values = match rest.strip_prefix('=') {
        Some(value) => Ok(vec![value.into()]),
        None => split(rest.as_bytes()),
    };
    Ok((name.into(), values.map_err(|reason| Error::config(format!("--{name}: {reason}")))?))
}

/// The words of a line.
pub(super) fn split(line: &[u8]) -> Result<Vec<String>, String> {
    let words = words::split(line).or(Err("unbalanced quotes"))?;
    let words: Result<_, _> = words.into_iter().map(String::from_utf8).collect();
    words.map_err(|_| "the text is not UTF-8; save the file as UTF-8".into())
}
