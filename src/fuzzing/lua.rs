//! The parsers that scripts can call, run in the real sandbox.

use std::cell::RefCell;

use fastrand::Rng;
use serde_json::Value;

use super::{Target, halves, pick};
use crate::{
    resp::Reply,
    script::{Host, Input, Refusal, Retention, ScriptCache},
};

/// Whatever `serde_json` reads, `cjson` decodes and then encodes as the same value.
pub const CJSON: Target = Target { check: check_json, generate: |random| json(random, 4).into() };
/// Whatever `cmsgpack` unpacks is the same after it is packed and unpacked again.
pub const CMSGPACK: Target = Target { check: check_msgpack, generate: |random| msgpack(random, 4) };
/// A pattern and a text, with a line break between them: `find`, `match` and `gsub` agree. The
/// pattern is also tried as a format of `struct`.
pub const LUA_PATTERNS: Target = Target { check: check_pattern, generate: pattern };

const MEMORY_LIMIT: usize = 64 << 20;

/// Has no commands, and stops a script at the given poll.
struct Impatient(usize);

impl Host for Impatient {
    fn call(&mut self, _: &[&[u8]], _: &mut Reply) -> Result<(), Refusal> {
        Err(Refusal::UnknownCommand)
    }

    fn permits(&mut self, _: &[&[u8]]) -> Result<bool, Refusal> {
        Ok(false)
    }

    fn must_stop(&mut self) -> bool {
        self.0 = self.0.saturating_sub(1);
        self.0 == 0
    }
}

/// The string that the script returns, if it returns one in time. It must raise no error.
fn run(source: &str, arguments: &[&[u8]]) -> Option<Vec<u8>> {
    thread_local!(static CACHE: RefCell<ScriptCache> = RefCell::default());
    let (mut host, mut reply) = (Impatient(500), Reply::default());
    let outcome = CACHE.with_borrow_mut(|cache| {
        let (sha, _) = cache.add(source.as_bytes(), Retention::UntilFlush, MEMORY_LIMIT)?;
        let input = Input { keys: &[], arguments };
        cache.find(&sha).unwrap().run(input, MEMORY_LIMIT, &mut host, &mut reply)
    });
    if let Err(failure) = outcome {
        assert_eq!(host.0, 0, "{}", failure.text.escape_ascii());
    }
    halves(reply.contiguous(), b'\n').1.strip_suffix(b"\r\n").map(Vec::from)
}

fn json(random: &mut Rng, depth: u8) -> String {
    const TEXTS: &str = r#""" "a" "1" "\n\\\/" "\u00e9\u0000" "\ud83d\ude00" "\ud83d" "é""#;
    const OTHERS: &str =
        "null true false 0 -0 12 -1.5e3 1E-400 1e999 0x1f 01 +1 nan -inf 9007199254740993";
    let parts = 0..random.u8(..4);
    match random.u8(if depth == 0 { 2 } else { 0 }..4) {
        0 => format!("[{}]", parts.map(|_| json(random, depth - 1)).collect::<Vec<_>>().join(", ")),
        1 => {
            let pairs =
                parts.map(|_| format!("{}:{}", pick(random, TEXTS), json(random, depth - 1)));
            format!("{{{}}}", pairs.collect::<Vec<_>>().join(","))
        }
        2 => pick(random, TEXTS).into(),
        _ => pick(random, OTHERS).into(),
    }
}

fn check_json(data: &[u8]) {
    const SOURCE: &str = "cjson.decode_array_with_array_mt(true)
        local decoded, value = pcall(cjson.decode, ARGV[1])
        if not decoded then return '' end
        local encoded, text = pcall(cjson.encode, value)
        if not encoded then return '' end
        assert(#cjson.encode(cjson.decode(text)) == #text)
        return text";
    if let (Some(ours), Ok(expected)) = (run(SOURCE, &[data]), serde_json::from_slice(data)) {
        let again = serde_json::from_slice(&ours);
        assert!(again.is_ok_and(|again| alike(&again, &expected)), "{}", ours.escape_ascii());
    }
}

/// `cjson` writes 14 digits.
fn alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(_), Value::Number(_)) => {
            let [a, b] = [a, b].map(|number| number.as_f64().unwrap());
            (a - b).abs() <= a.abs() * 1e-13 + f64::MIN_POSITIVE
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| alike(a, b)))
        }
        _ => a == b,
    }
}

fn msgpack(random: &mut Rng, depth: u8) -> Vec<u8> {
    let count = random.u8(..4);
    let (head, parts, bytes) = match random.u8(if depth == 0 { 3 } else { 0 }..8) {
        0 => (vec![0x90 | count], count, 0),
        1 => (vec![0x80 | count], 2 * count, 0),
        2 => (vec![0xdd, 0, 0, 0, count], count, 0),
        3 => (vec![0xa0 | count], 0, count),
        4 => (vec![random.choice([0xcc, 0xd0]).unwrap() + count], 0, 1 << count),
        5 => (vec![0xca + count % 2], 0, 4 << (count % 2)),
        _ => (vec![random.choice([0, 1, 2, 0xff, 0xc0, 0xc2, 0xc3]).unwrap()], 0, 0),
    };
    let bytes: Vec<_> = (0..bytes).map(|_| random.u8(..)).collect();
    [head, bytes, (0..parts).flat_map(|_| msgpack(random, depth - 1)).collect()].concat()
}

fn check_msgpack(data: &[u8]) {
    const SOURCE: &str = "
        local function within(a, b, depth)
            if type(a) ~= 'table' then return a == b or a ~= a and b ~= b end
            if type(b) ~= 'table' then return false end
            for key, value in pairs(a) do
                if depth < 15 and type(key) ~= 'table' and not within(value, b[key], depth + 1) then return false end
            end
            return true
        end
        local unpacked, offset, value = pcall(cmsgpack.unpack_one, ARGV[1])
        assert(unpacked or not pcall(cmsgpack.unpack, ARGV[1]))
        if not unpacked then return end
        assert(offset == -1 or offset > 0 and offset < #ARGV[1])
        local repacked, ended, again = pcall(cmsgpack.unpack_one, cmsgpack.pack(value))
        -- A table that is nested too deeply is packed as nil, even as a key.
        if not repacked and #ARGV[1] > 16 and ended:find('index is nil') then return end
        assert(ended == -1 and within(value, again, 1) and within(again, value, 1))";
    run(SOURCE, &[data]);
}

fn pattern(random: &mut Rng) -> Vec<u8> {
    let mut some = |pool| (0..random.u8(..8)).map(|_| pick(random, pool)).collect::<String>();
    let pattern = some("a b . %a %d [ab] [^a] * + - ? ( ) () %1 ^ $ %bab %f[b] [ % > !4 i3 c0 s d");
    [pattern, some("a a b b 1 ( \0")].join("\n").into()
}

fn check_pattern(data: &[u8]) {
    const SOURCE: &str = "local pattern, text = ARGV[1], ARGV[2]
        local fields = {pcall(struct.unpack, pattern, text)}
        if fields[1] then assert(fields[#fields] <= #text + 1) end
        local replaced, same, count = pcall(string.gsub, text, pattern, '%0')
        local matched, capture = pcall(string.match, text, pattern)
        if not (replaced and matched) then return end
        assert(same == text and (count > 0) == (capture ~= nil))
        local first, last = text:find(pattern)
        assert(not first or first <= last + 1 and last <= #text)";
    let (pattern, text) = halves(data, b'\n');
    run(SOURCE, &[pattern, text]);
}
