//! The limits of the sandbox. What scripts compute is compared with Redis in the command cases.

use super::*;

const MEMORY_LIMIT: usize = 4 << 20;

/// Answers every command with its last argument, and stops a script at the given poll.
struct Echo {
    polls_left: usize,
}

impl Host for Echo {
    fn call(&mut self, request: &[&[u8]], reply: &mut Reply) -> Result<(), Refusal> {
        assert!(request[0] != b"bug");
        reply.bulk_or_null(request.last());
        Ok(())
    }

    fn permits(&mut self, _: &[&[u8]]) -> Result<bool, Refusal> {
        Ok(true)
    }

    fn must_stop(&mut self) -> bool {
        self.polls_left = self.polls_left.saturating_sub(1);
        self.polls_left == 0
    }
}

fn run_until(cache: &mut ScriptCache, source: &str, polls_left: usize) -> String {
    let mut reply = Reply::default();
    let outcome =
        cache.add(source.as_bytes(), Retention::WhileUsed, MEMORY_LIMIT).and_then(|(sha, _)| {
            let input = Input { keys: &[], arguments: &[] };
            cache.find(&sha).unwrap().run(input, MEMORY_LIMIT, &mut Echo { polls_left }, &mut reply)
        });
    if let Err(failure) = outcome {
        reply.error(failure.text);
    }
    String::from_utf8_lossy(reply.contiguous()).into_owned()
}

/// Each script must give a reply with the text, and leave the state fit for the next.
#[track_caller]
fn assert_all(sources: &[&str], polls: usize, expected: &str) {
    let mut cache = ScriptCache::default();
    for source in sources {
        let reply = run_until(&mut cache, source, polls);
        assert!(reply.contains(expected), "{source}: {reply:.200}");
        let sound =
            run_until(&mut cache, "return redis.call('echo', ('x'):rep(5e5):sub(-2))", usize::MAX);
        assert_eq!(sound, "$2\r\nxx\r\n", "after {source}");
    }
}

#[test]
fn nothing_keeps_a_stopped_script_running() {
    let sources = [
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "local function spin() while true do end end while true do xpcall(spin, spin) end",
        "while true do xpcall(error, function() while true do end end) end",
        "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
        "local function spin() return spin() end spin()",
        "while true do pcall(string.find, ('a'):rep(500), ('a*'):rep(50) .. 'b') end",
        "string.gsub(('('):rep(1e6), '%b()', '')",
        "string.gsub('a', 'a', function() while true do end end)",
        "table.sort({3, 2, 1}, function() while true do end end)",
        "load(function() while true do end end)",
    ];
    assert_all(&sources, 10, "killed by user");
}

#[test]
fn a_panic_in_a_command_ends_the_script_and_spares_the_next() {
    let sources = ["redis.call('bug')", "pcall(redis.call, 'bug') while true do end"];
    assert_all(&sources, usize::MAX, "internal error");
}

#[test]
fn memory_is_limited_inside_lua_and_out() {
    let sources = [
        "local t = {} for i = 1, 1e9 do t[i] = i end",
        "local s = 'x' while true do s = s .. s end",
        "return string.rep('x', 2^31 - 1)",
        "local t = {} for i = 1, 1e9 do t[i] = redis.call('echo', i) end",
        "local t = {} for i = 1, 60 do t = {t, t} end return cjson.encode(t)",
        "local t = {} for i = 1, 16 do t = {t, t, t, t, t, t} end return cmsgpack.pack(t)",
        "cjson.encode_sparse_array(false, 0) return cjson.encode {[2e9] = 1}",
        "return cjson.decode('[' .. ('[],'):rep(2e5) .. '1]')",
        "return cmsgpack.unpack('\\221\\255\\255\\255\\255' .. ('\\144'):rep(5e5))",
        "return string.gsub(('x'):rep(1e4), '.', ('y'):rep(1e4))",
    ];
    assert_all(&sources, usize::MAX, "not enough memory");
    let replies = ["local t = {} for i = 1, 60 do t = {t, t} end return t"];
    assert_all(&replies, usize::MAX, "larger than script-memory-limit");
}

#[test]
fn nesting_ends_before_the_threads_stack_does() {
    // Whether the limit on depth or on the stack comes first depends on the build.
    const TOO_DEEP: &str = "-ERR user_script:";
    for (source, expected) in [
        ("cjson.decode_max_depth(1e9) return cjson.decode(('['):rep(1e5))", TOO_DEEP),
        ("cjson.encode_max_depth(1e9) local t = {} t.t = t return cjson.encode(t)", TOO_DEEP),
        ("return cmsgpack.unpack(('\\145'):rep(1e5))", TOO_DEEP),
        ("local t = {} t.map = {t} return t", "reached lua stack limit"),
        ("return string.find(('a'):rep(3e5), ('a?'):rep(3e5))", "pattern too complex"),
        ("local function f() return (('a'):gsub('a', f)) end f()", "stack overflow"),
        ("local function f() return coroutine.wrap(f)() end f()", "stack overflow"),
        ("local function f() return 1 + f() end f()", "stack overflow"),
        (
            "local function f(n) if n == 0 then return cjson.decode(('['):rep(1e4)) end
             string.gsub('a', 'a', function() f(n - 1) end) end f(190)",
            TOO_DEEP,
        ),
        ("return unpack({}, -2, 2147483647)", "too many results to unpack"),
        ("return struct.unpack(('b'):rep(1e4), ('x'):rep(1e4))", "too many results"),
        ("table.insert({}, -2^31, 1)", "position out of bounds"),
        ("return cmsgpack.unpack('\\129\\192\\1')", "table index is nil"),
    ] {
        assert_all(&[source], usize::MAX, expected);
    }
}

#[test]
fn one_script_cannot_change_what_the_next_sees() {
    let sources = [
        "x = 1",
        "redis.call = nil",
        "string.rep = nil",
        "rawset(redis, 'call', 1)",
        "rawset(_G, 'x', 1)",
        "table.insert(math, 1)",
        "setmetatable(cjson, nil)",
        "getmetatable(_G).__index = {}",
        "getmetatable('').__index = {}",
        "getmetatable('').__index.rep = nil",
        "local _, copy = pairs(_G) copy.redis = nil copy.string.rep = nil",
        "rawget(_G, 'string').rep = nil",
        "loadstring('x = 1')()",
    ];
    assert_all(&sources, usize::MAX, "Attempt to modify a readonly table");
    let hidden =
        ["debug", "io", "package", "require", "dofile", "print", "newproxy", "getfenv", "setfenv"];
    for name in hidden {
        assert_all(&[&format!("return {name}")], usize::MAX, "nonexistent global variable");
    }
}

#[test]
fn bytecode_is_never_loaded() {
    let sources = [
        "return assert(loadstring(string.dump(function() end)))",
        "local code = string.dump(function() end) return assert(load(function() local c = code code = nil return c end))",
        "\x1bLuaQ",
    ];
    assert_all(&sources, usize::MAX, "unexpected symbol");
}

#[test]
fn evaluated_scripts_make_way_and_loaded_ones_stay() {
    let mut cache = ScriptCache::default();
    let mut add = |source: String, retention| cache.add(source.as_bytes(), retention, MEMORY_LIMIT);
    let (loaded, _) = add("return 'loaded'".into(), Retention::UntilFlush).unwrap();
    let small = (0..600).map(|n| add(format!("return {n}"), Retention::WhileUsed).unwrap().1);
    assert_eq!(small.sum::<usize>(), 100);
    let large = |n| format!("return '{n}{}'", "x".repeat(100_000));
    (0..50).for_each(|n| _ = add(large(n), Retention::WhileUsed).unwrap());
    let refusal = (0..50).find_map(|n| add(large(n), Retention::UntilFlush).err()).unwrap();
    assert!(String::from_utf8_lossy(&refusal.text).contains("SCRIPT FLUSH"));
    assert_eq!(cache.source(&loaded).unwrap(), b"return 'loaded'");
    assert!(cache.used_bytes() < MEMORY_LIMIT);
}
