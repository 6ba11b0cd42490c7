//! Random commands from the templates in this folder's `.txt` files. `docs/testing.md` has the
//! format.

use std::{collections::HashMap, fs, ops::RangeInclusive, path::Path};

use fastrand::Rng;

use super::likeness::Likeness;
use crate::support::split_words;

pub type Words = Vec<Vec<u8>>;

/// Pools that every family may draw from.
const SHARED_POOLS: &str = include_str!("shared.pools");

#[derive(Clone)]
enum Part {
    Word(Vec<u8>),
    /// `1..9`
    Number(RangeInclusive<i64>),
    /// `x*500`: up to that many repeats of the text.
    Long(Vec<u8>, usize),
    /// `(a | b c)`; `[a | b]` has as many empty choices again, and a pool is one of these too.
    Choice(Vec<Vec<Part>>),
    /// `{a b}`, `#{a b}` with the count in front, and `{a b}*200` with another limit than 4.
    Repeat {
        parts: Vec<Part>,
        most: usize,
        counted: bool,
    },
}

/// One line of a family's file: commands that always run back to back.
pub struct Template {
    parts: Vec<Part>,
    pub likeness: Likeness,
    pub line: String,
}

impl Template {
    pub fn generate(&self, rng: &mut Rng) -> Vec<Words> {
        let mut words = Vec::new();
        expand(&self.parts, rng, &mut words);
        let commands = words.split(|word| word == b";").filter(|command| !command.is_empty());
        commands.map(<[_]>::to_vec).collect()
    }
}

fn expand(parts: &[Part], rng: &mut Rng, out: &mut Words) {
    for part in parts {
        match part {
            Part::Word(word) => out.push(word.clone()),
            Part::Number(range) => out.push(rng.i64(range.clone()).to_string().into()),
            Part::Long(text, most) => out.push(text.repeat(rng.usize(1..=*most))),
            Part::Choice(choices) => expand(&choices[rng.usize(..choices.len())], rng, out),
            Part::Repeat { parts, most, counted } => {
                let count = rng.usize(1..=*most);
                out.extend(counted.then(|| count.to_string().into()));
                (0..count).for_each(|_| expand(parts, rng, out));
            }
        }
    }
}

/// The templates of one family's file.
pub fn load(path: &Path) -> Vec<Template> {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let tokens =
        regex::Regex::new(r#""(\\.|[^"\\])*"|'[^']*'|#?\{|\}(\*\d+)?|[()\[\]|;]|[^\s(){}\[\]|;]+"#)
            .unwrap();
    let mut pools = HashMap::new();
    let mut templates = Vec::new();
    for line in SHARED_POOLS.lines().chain(text.lines()) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (pattern, likeness) = line.split_once(" => ").unwrap_or((line, "equal"));
        let mut tokens = tokens.find_iter(pattern).map(|token| token.as_str());
        let pool = line.starts_with('<').then(|| {
            let name = tokens.next().unwrap();
            assert_eq!(tokens.next(), Some("="), "a pool is written `<name> = a b c`: {line}");
            name
        });
        let mut parser = Parser { tokens: &mut tokens, pools: &pools, line };
        let (parts, end) = parser.sequence();
        assert_eq!(end, "", "a stray bracket or bar in: {line}");
        if let Some(name) = pool {
            pools.insert(name, Part::Choice(parts.into_iter().map(|part| vec![part]).collect()));
        } else {
            let likeness = Likeness::parse(likeness);
            templates.push(Template { parts, likeness, line: line.to_owned() });
        }
    }
    templates
}

struct Parser<'a, 'text> {
    tokens: &'a mut dyn Iterator<Item = &'text str>,
    pools: &'a HashMap<&'text str, Part>,
    line: &'text str,
}

impl<'text> Parser<'_, 'text> {
    /// Parts up to a closing bracket, a bar or the end of the line (`""`), and which it was.
    fn sequence(&mut self) -> (Vec<Part>, &'text str) {
        let mut parts = Vec::new();
        loop {
            let token = self.tokens.next().unwrap_or("");
            parts.push(match token {
                "" | ")" | "]" | "|" => return (parts, token),
                _ if token.starts_with('}') => return (parts, token),
                "(" => Part::Choice(self.choices(")")),
                "[" => {
                    let mut choices = self.choices("]");
                    choices.resize(2 * choices.len(), Vec::new());
                    Part::Choice(choices)
                }
                "{" | "#{" => {
                    let (parts, end) = self.sequence();
                    assert!(end.starts_with('}'), "an open brace in: {}", self.line);
                    let most = end.strip_prefix("}*").map_or(4, |most| most.parse().unwrap());
                    Part::Repeat { parts, most, counted: token == "#{" }
                }
                _ => self.word(token),
            });
        }
    }

    fn choices(&mut self, closer: &str) -> Vec<Vec<Part>> {
        let mut choices = Vec::new();
        loop {
            let (parts, end) = self.sequence();
            choices.push(parts);
            if end != "|" {
                assert_eq!(end, closer, "unbalanced brackets in: {}", self.line);
                return choices;
            }
        }
    }

    fn word(&self, token: &str) -> Part {
        if token.starts_with('<') && token.ends_with('>') {
            let pool = self.pools.get(token);
            return pool.unwrap_or_else(|| panic!("no pool {token} in: {}", self.line)).clone();
        }
        if let Some((low, high)) = token.split_once("..")
            && let (Ok(low), Ok(high)) = (low.parse(), high.parse())
        {
            return Part::Number(low..=high);
        }
        if let Some((text, most)) = token.split_once('*')
            && let Ok(most) = most.parse()
        {
            return Part::Long(text.into(), most);
        }
        Part::Word(split_words(token).remove(0))
    }
}
