//! JSON text, paths, and the edits that they lead to.

use fastrand::Rng;

use super::{Target, halves, pick};
use crate::value::{
    Object, Patch,
    json::{Budget, Condition, Document, Edit, Node, Operator, Path},
    operations,
};

/// A document, a value and then paths, divided by the byte 1. Text is taken exactly when
/// `serde_json` takes it. Each edit fails whole, or leaves a canonical document that its patch
/// makes too.
pub const JSON: Target = Target { check, generate };

fn parse(text: &[u8]) -> Option<Document> {
    let tree = |text| serde_json::from_slice::<serde_json::Value>(text).ok();
    let ours = Document::parse(text).ok();
    let theirs = tree(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text));
    assert_eq!(ours.as_ref().map(|it| tree(it.text()).unwrap()), theirs);
    ours
}

fn check(data: &[u8]) {
    let (text, rest) = halves(data, 1);
    let (value, paths) = halves(rest, 1);
    let (Some(mut document), Some(value)) = (parse(text), parse(value)) else { return };
    let values = std::slice::from_ref(&value);
    for (choice, path) in paths.split(|byte| *byte == 1).take(8).flat_map(<[u8]>::split_first) {
        let Ok(path) = Path::parse(path) else { continue };
        let index = i64::from(choice / 11 % 5) - 2;
        let edit = [
            Edit::Set(&value, Condition::Always),
            Edit::Merge(&value),
            Edit::Delete,
            Edit::Calculate(Operator::Multiply, &value),
            Edit::Toggle,
            Edit::AppendString(&value),
            Edit::Append(values),
            Edit::Insert(index, values),
            Edit::Pop(index),
            Edit::Trim(index, -2),
            Edit::Clear,
        ][usize::from(choice % 11)];
        let (mut replayed, mut patch) = (Document::parse(document.text()).unwrap(), Vec::new());
        let recorder = &mut Patch::writing_to(&mut patch);
        let failed = document.edit(&path, edit, &mut Budget::new(), recorder).is_err();
        assert!(!failed || patch.is_empty());
        operations(&patch).for_each(|operation| replayed.replay(operation.unwrap()).unwrap());
        assert_eq!(document.text(), replayed.text());
        if document.text().len() > 1 << 20 {
            return;
        }
        check_same(document.root(), parse(document.text()).unwrap().root());
    }
}

fn check_same(edited: Node<'_>, parsed: Node<'_>) {
    assert_eq!((edited.text(), edited.len()), (parsed.text(), parsed.len()));
    for (position, child) in parsed.children().enumerate() {
        check_same(edited.children_from(position).next().unwrap(), child);
    }
}

const SCALARS: &str = r#"null true 0 -0 7 1.50 -2e-3 1e300 9223372036854775807 "a" "" "\u0061\/" "\"\\" "\ud83d\ude00é""#;
const STEPS: &str = r#".a .b ..a ..* .* [0] [-1] [0,0] [1,0] [1:] [::2] ['a','b'] ["a"] ..[0] [?(@.a>0)] [?(@=="a"||@.b&&@!=$.a)] [?@=~'^a']"#;

fn write_value(random: &mut Rng, depth: u8, out: &mut String) {
    let brackets = match random.u8(..if depth == 0 { 10 } else { 40 }) {
        0 => return *out += &format!("\"{}\"", "x".repeat(random.usize(..2400))),
        1..10 => return *out += pick(random, SCALARS),
        10..25 => ["[", "]"],
        _ => ["{", " }"],
    };
    *out += brackets[0];
    for position in 0..random.u8(..5) {
        *out += if position > 0 { ", " } else { "" };
        *out += if brackets[0] == "{" { pick(random, r#""a": "b": "c": "\u0061":"#) } else { "" };
        write_value(random, depth - 1, out);
    }
    *out += brackets[1];
}

fn generate(random: &mut Rng) -> Vec<u8> {
    let mut text = String::new();
    for depth in [4, random.u8(..3)] {
        write_value(random, depth, &mut text);
        text.push('\x01');
    }
    for _ in 0..8 {
        text.extend([random.char('A'..='w'), '$']);
        (0..random.u8(..3)).for_each(|_| text += pick(random, STEPS));
        text.push('\x01');
    }
    text.into()
}
