//! Makes up requests from the syntax in each command's row, as lines of text.

use fastrand::Rng;

use super::pick;
use crate::{
    command::{
        FAMILIES, syntax,
        syntax::{Argument, Shape},
    },
    session::SPECS,
};

/// What gives each group's commands something to work on. `%n` is `n` words, and `x*n` a long one.
const GROUPS: &[(&str, &str)] = &[
    ("string", "SET string1 10\nSET string2 ab*3000"),
    ("bitmap", "SET bitmap1 ab*100"),
    ("hash", "HSET hash1 a 1 b 2\nHSET hash2 %1030 \nHPEXPIRE hash2 5 FIELDS 300 %300"),
    ("list", "RPUSH list1 a b 1 a\nRPUSH list2 x*3000 a %300 y*5000 1"),
    ("set", "SADD set1 1 2 3\nSADD set2 a %200"),
    ("sorted-set", "ZADD sorted-set1 1 a 1 b 2 1\nZADD sorted-set2 %300"),
    (
        "stream",
        "XADD stream1 1-1 a 1\nXADD stream1 1-2 a x*5000\nXADD stream1 2-0 b 1\n\
         XGROUP CREATE stream1 g 0\nXREADGROUP GROUP g c COUNT 2 STREAMS stream1 >",
    ),
    ("geo", "GEOADD geo1 13 38 a 15 37 b -179 85 1"),
    ("hyperloglog", "PFADD hyperloglog1 a b\nPFADD hyperloglog2 %2000"),
    ("bf", "BF.RESERVE bf1 0.01 2"),
    ("cf", "CF.RESERVE cf1 4"),
    ("json", "JSON.SET json1 $ '{\"a\":[1,{\"a\":true}],\"b\":\"c\"}'\nJSON.SET json2 $ [1,[2.5]]"),
    ("generic", "RPUSH generic1 1 2 a\nHSET generic2 a 1"),
    (
        "scripting",
        "FUNCTION LOAD \"#!lua name=l\\nredis.register_function('f', function(k, a) return redis.call(unpack(a)) end)\"",
    ),
    ("transactions", "MULTI"),
    ("connection", "HELLO 3"),
    ("server", ""),
    ("pubsub", ""),
];

const EDGES: &str = "\"\" 0 -1 9223372036854775807 -9223372036854775808 -9223372036854775807 4294967296 \
    2147483647 18446744073709551615 1e308 5e-324 inf -inf nan ( x*70 %3 NX";

/// A session's worth of requests, mostly of one group.
pub(super) fn session(random: &mut Rng) -> Vec<u8> {
    // Data types come first in the list, and twice as often.
    let most = random.choice([13, GROUPS.len()]).unwrap();
    let (group, preparation) = GROUPS[random.usize(..most)];
    let mut text = format!("{preparation}\n");
    for _ in 0..random.u8(1..24) {
        let own = if random.u8(..6) == 0 { random.choice(GROUPS).unwrap().0 } else { group };
        let specs: Vec<_> =
            SPECS.register(FAMILIES).iter().filter(|spec| spec.group == own).collect();
        let spec = random.choice(specs).unwrap_or_else(|| panic!("no group is called {own}"));
        text += &spec.name.replace('|', " ");
        let repeats = random.choice([1, 1, 2, 3]).unwrap();
        let mut writer = Writer { random, group, repeats, text: &mut text };
        syntax::parse(spec.row.docs.syntax).iter().for_each(|argument| writer.argument(argument));
        text += if random.u8(..10) == 0 { "\nsleep 7\n" } else { "\n" };
    }
    (text + "EXEC").into()
}

struct Writer<'a> {
    random: &'a mut Rng,
    group: &'static str,
    /// The same for all lists of one request, so that they agree with their counts.
    repeats: usize,
    text: &'a mut String,
}

impl Writer<'_> {
    fn argument(&mut self, argument: &Argument) {
        if argument.optional && self.random.u8(..5) < 3 {
            return;
        }
        for _ in 0..if argument.multiple { self.repeats } else { 1 } {
            match &argument.shape {
                Shape::Token(word) => *self.text += &format!(" {word}"),
                Shape::Value(name) => {
                    let word = self.value(name);
                    *self.text += &format!(" {word}");
                }
                Shape::OneOf(choices) => {
                    let choice = self.random.choice(choices).unwrap();
                    self.argument(choice);
                }
                Shape::Block(parts) => parts.iter().for_each(|part| self.argument(part)),
            }
        }
    }

    fn value(&mut self, name: &str) -> String {
        let pool = match name {
            _ if self.random.u8(..16) == 0 => EDGES,
            "numkeys" | "numfields" | "numids" => return self.repeats.to_string(),
            _ if name.contains("key")
                || matches!(name, "source" | "destination" | "src" | "dst") =>
            {
                return format!("{}{}", self.group, pick(self.random, "1 1 1 2 2 3"));
            }
            "path" => "$ . $.a $..a $..* $[0] $.a[-1] $[1:] .b $.new $..[?(@>0)]",
            "value" if self.group == "json" => r#"1 2.5 null [] [1,[2]] '"x"' '{"a":null,"z":{}}'"#,
            "group" => "g g g h",
            "consumer" | "pid" | "iid" => "c d",
            _ if self.group == "stream"
                && (name.ends_with("id") || matches!(name, "start" | "end")) =>
            {
                "1-1 1-2 2-0 2 0 3-* - + > $ (1-1 18446744073709551615-18446744073709551615"
            }
            "min" | "max" | "start" | "stop" if self.group == "sorted-set" => {
                "0 1 -1 -2 (1 100 -inf +inf - + [a (b"
            }
            "pattern" => "* a* # generic*->a ?[a-z]",
            "encoding" => "u8 i5 i64 u63 u1",
            "error" | "error_rate" | "float" | "timeout" => "0.01 0.2 1e-9",
            "script" => {
                r#""return\x20redis.pcall(unpack(ARGV))" "return{KEYS,1.5,{err='e'},{map={a=1}}}" "redis.setresp(3)return{redis.call('hgetall','hash1')}""#
            }
            "function" => "f",
            "arg" | "command" | "command-name" => "get incr string1 lpush",
            "type" => "string hash",
            "serialized-value" => r#""\x00\x05hello\x0e\x00\x11\x29\x07\x096\x074\x7b""#,
            _ if name.starts_with("unix-time") => "1 1000000001 1000000000009 4102444800000",
            "field" | "member" | "member1" | "member2" | "element" | "pivot" | "item" | "value" => {
                "a a b 1 1 2 -7 x*70 y*5000"
            }
            _ => "0 0 1 1 1 2 3 5 -1 -2 15 37 100 299 -300",
        };
        pick(self.random, pool).into()
    }
}
