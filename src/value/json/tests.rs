use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::value::{Patch, operations, testing::seeded};

fn document(value: &Value) -> Document {
    Document::parse(serde_json::to_string_pretty(value).unwrap().as_bytes()).unwrap()
}

fn value_of(node: Node<'_>) -> Value {
    serde_json::from_slice(node.text()).unwrap()
}

fn name(random: &mut Rng) -> String {
    format!("{}{}", random.choice(["a", "é\"", "\\]"]).unwrap(), random.u8(..40))
}

fn any_value(random: &mut Rng, depth: u8) -> Value {
    let length = random.choice([0, 1, 2, 3, 25]).unwrap();
    match random.u8(..if depth == 0 { 5 } else { 9 }) {
        0 => json!(null),
        1 => json!(random.bool()),
        2 => json!(random.i16(..)),
        3 => json!("\"}],\n"),
        4 => json!("x".repeat(random.choice([0, 7, 8, 30, 600, 2100]).unwrap())),
        5 | 6 => (0..length).map(|_| any_value(random, depth - 1)).collect(),
        _ => (0..length).map(|_| (name(random), any_value(random, depth - 1))).collect(),
    }
}

/// Goes some way down, and extends `path` to match.
fn descend<'a>(value: &'a mut Value, path: &mut String, random: &mut Rng) -> &'a mut Value {
    let length = value.as_array().map(Vec::len).or(value.as_object().map(|it| it.len()));
    let Some(at) = random.choice(0..length.unwrap_or(0)).filter(|_| random.u8(..4) > 0) else {
        return value;
    };
    let (step, child) = match value {
        Value::Object(members) => members.iter_mut().nth(at).map(|(k, v)| (json!(k), v)).unwrap(),
        array => (json!(at), &mut array[at]),
    };
    *path += &format!("[{step}]");
    descend(child, path, random)
}

fn merge_model(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, change) in changes {
        match change {
            Value::Null => drop(target.as_object_mut().unwrap().remove(name)),
            _ => merge_model(&mut target[name], change),
        }
    }
}

/// Every way to a child leads to the model's.
fn check_lookups(node: Node<'_>, model: &Value) {
    match model {
        Value::Array(elements) => {
            assert_eq!((node.len(), node.children().count()), (elements.len(), elements.len()));
            elements
                .iter()
                .zip(0..)
                .for_each(|(it, at)| check_lookups(node.child(at).unwrap(), it));
        }
        Value::Object(members) => {
            assert_eq!((node.len(), node.children().count()), (members.len(), members.len()));
            members.iter().for_each(|(k, v)| check_lookups(node.member(&quoted(k)).unwrap(), v));
        }
        scalar => assert_eq!(&value_of(node), scalar),
    }
}

#[test]
fn edits_agree_with_a_tree_and_with_their_replay() {
    let random = &mut seeded();
    for _ in 0..60 {
        let mut model: Value = (0..4).map(|_| any_value(random, 2)).collect();
        let (mut ours, mut replayed) = (document(&model), document(&model));
        for _ in 0..40 {
            let (mut path, new) = ("$".to_owned(), any_value(random, 1));
            let (target, values) = (descend(&mut model, &mut path, random), [document(&new)]);
            let (five, suffix) = (document(&json!(5000)), document(&json!("\"z")));
            let at = random.usize(..=target.as_array().map_or(0, Vec::len));
            let edit = match (random.u8(..8), target) {
                (0, target) => (*target = new, Edit::Set(&values[0], Condition::Always)).1,
                (1, Value::Array(it)) => (it.push(new), Edit::Append(&values)).1,
                (2 | 3, Value::Array(it)) => {
                    (it.insert(at, new), Edit::Insert(at as i64, &values)).1
                }
                (4, Value::Array(it)) if at < it.len() => (it.remove(at), Edit::Pop(at as i64)).1,
                (5, Value::Array(it)) => {
                    *it = it.drain(at..).take(9).collect();
                    Edit::Trim(at as i64, at as i64 + 8)
                }
                (6, Value::Array(it)) => {
                    *it = it.drain(..).zip(0..).filter(|it| it.1 % 3 == 1).map(|it| it.0).collect();
                    let others = (0..99).filter(|at| at % 3 != 1).map(|at| at.to_string());
                    path += &format!("[{}]", others.collect::<Vec<_>>().join(","));
                    Edit::Delete
                }
                (_, Value::Array(it)) => (it.clear(), Edit::Clear).1,
                (choice @ 1..5, Value::Object(members)) => {
                    let name = name(random);
                    path += &format!("[{}]", json!(name));
                    match choice {
                        1 => (members.remove(&name), Edit::Delete).1,
                        _ => {
                            (members.insert(name, new), Edit::Set(&values[0], Condition::Always)).1
                        }
                    }
                }
                (_, Value::String(text)) => (*text += "\"z", Edit::AppendString(&suffix)).1,
                (_, Value::Bool(flag)) => (*flag ^= true, Edit::Toggle).1,
                (_, number @ Value::Number(_)) => {
                    *number = json!(number.as_i64().unwrap() + 5000);
                    Edit::Calculate(Operator::Add, &five)
                }
                (_, target) => (merge_model(target, &new), Edit::Merge(&values[0])).1,
            };
            let (parsed, mut patch) = (Path::parse(path.as_bytes()).unwrap(), Vec::new());
            let recorder = &mut Patch::writing_to(&mut patch);
            ours.edit(&parsed, edit, &mut Budget::new(), recorder).unwrap();
            operations(&patch).for_each(|operation| replayed.replay(operation.unwrap()).unwrap());
            assert!(patch.len() < path.len() + values[0].text().len() + 32);
            assert!(ours.text() == replayed.text());
            check_lookups(ours.root(), &model);
        }
        assert_eq!(value_of(ours.root()), model);
    }
}

#[test]
fn text_is_made_canonical_and_numbers_are_left_alone() {
    for (given, kept) in [
        ("\u{feff} {\r\n\t\"b\" : [ 1 , 2 ] , \"a\" : { } }\r\n", r#"{"b":[1,2],"a":{}}"#),
        (r#"{"b":1,"a":{"x":1, "x":2},"\u0062":[3]}"#, r#"{"b":[3],"a":{"x":2}}"#),
        (r#""\u00e9\/\ud83d\ude00\u000A\u0001""#, "\"é/😀\\n\\u0001\""),
        (
            "[1.10, -0, 1E+2, 123456789012345678901234567890]",
            "[1.10,-0,1E+2,123456789012345678901234567890]",
        ),
    ] {
        assert_eq!(str::from_utf8(Document::parse(given.as_bytes()).unwrap().text()), Ok(kept));
    }
    let nested = |depth| Document::parse(("[".repeat(depth) + &"]".repeat(depth)).as_bytes());
    assert!(nested(MAX_DEPTH).is_ok() && nested(MAX_DEPTH + 1).is_err());
}

#[test]
fn documents_take_at_most_one_and_a_half_times_their_text() {
    let shapes: [fn(usize) -> Value; 4] = [
        |n| {
            (0..n)
                .map(|i| json!({"id": i, "name": "Ada", "tags": ["a", "b"], "on": true}))
                .collect()
        },
        |n| (0..n * 20).map(|i| json!(i % 10)).collect(),
        |n| (0..n * 4).map(|i| (format!("user:{i}"), json!(i))).collect(),
        |n| {
            (0..n / 20 + 1)
                .map(|_| (0..120).map(|i| json!(i * 1234567)).collect::<Value>())
                .collect()
        },
    ];
    for (shape, n) in
        shapes.iter().flat_map(|it| [2, 5, 20, 25, 41, 70, 300, 2000].map(|n| (it, n)))
    {
        let document = document(&shape(n));
        let (bytes, text) = (document.heap_bytes(), document.text().len());
        assert!(bytes * 2 <= text * 3, "{bytes} bytes for a text of {text}");
    }
}

#[test]
fn a_path_that_multiplies_its_work_is_refused() {
    let deep = Document::parse(("[".repeat(100) + &"]".repeat(100)).as_bytes()).unwrap();
    let wide = document(&(0..20_000).map(|i| json!(i)).collect());
    let long = document(&json!(["a".repeat(1 << 20)]));
    for (document, path) in [
        (&deep, format!("${}", "..*".repeat(12))),
        (&deep, format!("${}", "[0,0,0,0]".repeat(50))),
        (&wide, "$[?(@ < $[?(@ < 0)])]".into()),
        (&long, "$[?(@ =~ '(a{99}){99}b')]".into()),
    ] {
        let path = Path::parse(path.as_bytes()).unwrap();
        let found = path.select(document.root(), Budget::new().allow(document.root()));
        assert_eq!(found.err(), Some(JsonError::TooMuchWork));
    }
    let nested = format!("$[?{}@{}]", "(".repeat(40), ")".repeat(40));
    assert_eq!(Path::parse(nested.as_bytes()).err(), Some(JsonError::PathTooLarge));
}
