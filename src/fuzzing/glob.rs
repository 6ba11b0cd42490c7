use fastrand::Rng;

use super::{Target, halves, pick};
use crate::base::glob;

/// A pattern and a text, with a line break between them, match as they do in a plain automaton.
pub const GLOB: Target = Target { check, generate };

fn generate(random: &mut Rng) -> Vec<u8> {
    let mut some = |pool| (0..random.u8(..8)).map(|_| pick(random, pool)).collect::<String>();
    [some(r"a b * * ? [ab] [^a] [b-a] [ ] \ \* - ^"), some(r"a a b b * ] - \")].join("\n").into()
}

fn check(data: &[u8]) {
    let (pattern, text) = halves(data, b'\n');
    // For each length of the text's start, whether the pattern so far matches it.
    let mut reached: Vec<_> = (0..=text.len()).map(|length| length == 0).collect();
    let mut rest = pattern;
    while let Some(&first) = rest.split_off_first() {
        if first == b'*' {
            (1..reached.len()).for_each(|at| reached[at] |= reached[at - 1]);
            continue;
        }
        let mut allowed = [first == b'?'; 256];
        match first {
            b'[' => allowed = class(&mut rest),
            b'\\' => allowed[usize::from(*rest.split_off_first().unwrap_or(&first))] = true,
            _ => allowed[usize::from(first)] = true,
        }
        let stepped =
            text.iter().zip(&reached).map(|(&byte, &so_far)| so_far & allowed[byte as usize]);
        reached = [false].into_iter().chain(stepped).collect();
    }
    assert_eq!(glob::matches(pattern, text), reached[text.len()]);
}

fn class(rest: &mut &[u8]) -> [bool; 256] {
    let negated = rest.first() == Some(&b'^');
    *rest = &rest[negated.into()..];
    let mut allowed = [negated; 256];
    while let Some(&byte) = rest.split_off_first() {
        let ends = match byte {
            b']' => break,
            b'\\' if !rest.is_empty() => [*rest.split_off_first().unwrap(); 2],
            _ if matches!(rest, [b'-', _, ..]) => [byte, rest.split_off(..2).unwrap()[1]],
            _ => [byte; 2],
        };
        let [from, to] = ends.map(usize::from);
        allowed[from.min(to)..=from.max(to)].fill(!negated);
    }
    allowed
}
