//! Scripts that write far more than they leave behind.

use super::MIB;
use crate::support::{Contents, Server, seeded_rng, setting};

#[test]
fn a_script_that_keeps_overwriting_takes_no_memory_then_or_at_the_next_start() {
    // Each script writes 300 MB at this scale.
    let rounds = setting("SEAWALL_OVERWRITES", 6000);
    let mut server = Server::seawall(&[]);
    let idle = server.memory("VmHWM");
    for step in [
        "call('SET', 'string', value)",
        "call('HSET', 'hash', 'field', value)",
        "call('RPUSH', 'list', value) call('LTRIM', 'list', -2, -1)",
        "call('SET', i, value) call('DEL', i)",
    ] {
        let script = format!(
            "local call, value = redis.call, string.rep('v', 50000) \
             for i = 1, {rounds} do {step} end return 1"
        );
        assert_eq!(server.client().call(&["EVAL", &script, "0"]), 1);
        let grown = server.memory("VmHWM") - idle;
        assert!(grown < 96 * MIB, "{step} took {grown} bytes");
    }
    let contents = Contents::of(server.client());
    server.restart();
    assert!(server.memory("VmHWM") < idle + 96 * MIB);
    Contents::of(server.client()).assert_equals(&contents);
}

#[test]
fn a_long_script_of_random_writes_recovers_as_it_ended() {
    let script = "
        math.randomseed(tonumber(ARGV[1]))
        local call, filler = redis.pcall, string.rep('v', 8000)
        for i = 1, 3000 do
            local key, dice = 'k' .. math.random(12), math.random(400)
            if dice == 1 then call('FLUSHDB')
            elseif dice < 4 then call('SWAPDB', 0, 1)
            elseif dice < 20 then call('SELECT', math.random(2) - 1)
            elseif dice < 40 then call('DEL', key)
            elseif dice < 60 then call('EXPIRE', key, 100000 + i)
            elseif dice < 80 then call('PERSIST', key)
            elseif dice < 160 then call('SET', 's' .. key, filler .. i)
            elseif dice < 200 then call('SETRANGE', 's' .. key, i, filler)
            else call('HSET', key, math.random(3), filler .. i) end
        end";
    let (mut server, mut rng) = (Server::seawall(&["--maxmemory", "1"]), seeded_rng());
    let counts = |server: &Server| {
        let keyspace = server.client().info("keyspace").0.into_iter();
        let mut counts: Vec<_> =
            keyspace.map(|(db, line)| (db, line.split(",avg").next().map(str::to_owned))).collect();
        counts.sort();
        counts
    };
    for _ in 0..3 {
        let reply = server.client().call(&["EVAL", script, "0", &rng.u16(..).to_string()]);
        assert!(!reply.is_error(""), "{reply}");
        let (contents, counted) = (Contents::of(server.client()), counts(&server));
        server.restart();
        assert_eq!(counts(&server), counted);
        Contents::of(server.client()).assert_equals(&contents);
    }
}
