//! Histories of many clients, checked by porcupine. `SEAWALL_OPERATIONS` sets each one's share.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use fastrand::Rng;
use porcupine_rs::{Model, Operation, check_operations};

use super::{compact, stored};
use crate::support::{Builder, Client, Value, seeded_rng, setting};

/// The left keys are read again from the store in the background, all the time.
const NAMESPACES: &str = "[[namespaces]]\nprefix = 'kept:left:'\nfresh_for = '2ms'\n";
const CLIENTS: u32 = 6;
/// Keys come in pairs, which some commands use together.
const PAIRS: u32 = 60;

/// A command on one pair, with what it answered.
#[derive(Clone, Debug)]
enum Call {
    Get(usize, Option<String>),
    GetBoth([Option<String>; 2]),
    Swap {
        side: usize,
        new: String,
        old: Option<String>,
    },
    SetBoth(String),
    Append {
        side: usize,
        tail: String,
        length: usize,
    },
    Delete(usize, bool),
    /// A script exchanges the two values.
    Exchange,
}

#[derive(Clone)]
struct Pairs;

impl Model for Pairs {
    type State = [Option<String>; 2];
    type Op = (u32, Call);
    type Metadata = ();

    fn partition_operations(history: &[Operation<Self>]) -> Vec<Vec<Operation<Self>>> {
        let mut by_pair = BTreeMap::<u32, Vec<_>>::new();
        history.iter().for_each(|it| by_pair.entry(it.op.0).or_default().push(it.clone()));
        by_pair.into_values().collect()
    }

    fn init() -> Self::State {
        [None, None]
    }

    fn step(state: &Self::State, (_, call): &Self::Op) -> (bool, Self::State) {
        let mut state = state.clone();
        let fits = match call {
            Call::Get(side, seen) => state[*side] == *seen,
            Call::GetBoth(seen) => state == *seen,
            Call::Swap { side, new, old } => state[*side].replace(new.clone()) == *old,
            Call::SetBoth(new) => {
                state.fill(Some(new.clone()));
                true
            }
            Call::Append { side, tail, length } => {
                let text = state[*side].get_or_insert_default();
                text.push_str(tail);
                text.len() == *length
            }
            Call::Delete(side, existed) => state[*side].take().is_some() == *existed,
            Call::Exchange => {
                state.reverse();
                true
            }
        };
        (fits, state)
    }
}

const EXCHANGE: &str = "local old = redis.call('MGET', ARGV[1], ARGV[2]) for at = 1, 2 do \
    if old[3 - at] then redis.call('SET', ARGV[at], old[3 - at]) else redis.call('DEL', ARGV[at]) end end";

fn random_call(client: &mut Client, rng: &mut Rng, pair: u32) -> Call {
    let keys = [format!("kept:left:{pair}"), format!("kept:right:{pair}")];
    let (side, word) = (rng.usize(..2), format!("{:x},", rng.u32(..)));
    let text = |reply: &Value| (!reply.is_nil()).then(|| reply.text().to_owned());
    let mut call = |words: &[&str]| {
        let reply = client.call(words);
        assert!(!reply.is_error(""), "{reply}");
        reply
    };
    match rng.u8(..16) {
        0..6 => Call::Get(side, text(&call(&["GET", &keys[side]]))),
        6..10 => {
            let reply = call(&["MGET", &keys[0], &keys[1]]);
            Call::GetBoth([0, 1].map(|side| text(&reply.items()[side])))
        }
        10 => Call::Swap { side, old: text(&call(&["SET", &keys[side], &word, "GET"])), new: word },
        11 => {
            call(&["MSET", &keys[0], &word, &keys[1], &word]);
            Call::SetBoth(word)
        }
        12..14 => {
            let length = call(&["APPEND", &keys[side], &word]).int() as usize;
            Call::Append { side, tail: word, length }
        }
        14 => Call::Delete(side, call(&["DEL", &keys[side]]) == 1),
        _ => {
            call(&["EVAL", EXCHANGE, "0", &keys[0], &keys[1]]);
            Call::Exchange
        }
    }
}

fn record(mut client: Client, mut rng: Rng, clock: &AtomicI64) -> Vec<Operation<Pairs>> {
    let operations = (0..setting("SEAWALL_OPERATIONS", 2500)).map(|_| {
        // A few pairs are fought over, and the rest have time to leave memory.
        let pair = if rng.bool() { rng.u32(..2) } else { rng.u32(..PAIRS) };
        let call_time = clock.fetch_add(1, SeqCst);
        let op = (pair, random_call(&mut client, &mut rng, pair));
        let return_time = clock.fetch_add(1, SeqCst);
        Operation { client_id: None, call_time, return_time, op, metadata: None }
    });
    operations.collect()
}

#[test]
fn histories_are_linearizable_through_spills_loads_refreshes_and_compactions() {
    let mut rng = seeded_rng();
    let builder = Builder::seawall().file("namespaces.toml", NAMESPACES);
    let server = builder.args(&["--maxmemory", "1", "--namespaces", "namespaces.toml"]).start();
    let (clock, done, mut admin) = (AtomicI64::new(0), AtomicBool::new(false), server.client());
    let mut history: Vec<_> = thread::scope(|scope| {
        let clients = (0..CLIENTS).map(|_| {
            let (client, rng, clock) = (server.client(), rng.fork(), &clock);
            scope.spawn(move || record(client, rng, clock))
        });
        let clients: Vec<_> = clients.collect();
        scope.spawn(|| {
            while !done.load(SeqCst) {
                compact(&mut admin);
                thread::sleep(Duration::from_millis(500));
            }
        });
        let histories: Vec<_> = clients.into_iter().map(|client| client.join()).collect();
        done.store(true, SeqCst);
        histories.into_iter().flat_map(Result::unwrap).collect()
    });
    let shield = admin.info("shield");
    let [reads, refreshes] = ["store_reads", "refreshes"].map(|name| shield.int(name));
    let compactions = stored(&mut admin, "store_compactions");
    let operations = history.len();
    println!(
        "{operations} operations, {reads} loads, {refreshes} refreshes, {compactions} compactions"
    );
    assert!(reads > 0 && refreshes > 0);
    assert!(check_operations(&history));

    // One stale read among them, after everything else, must be found out.
    let first_value = history.iter().find_map(|operation| match &operation.op {
        (0, Call::SetBoth(value)) => Some(value.clone()),
        _ => None,
    });
    let (call_time, op) = (clock.into_inner(), (0, Call::Get(0, first_value)));
    history.push(Operation { call_time, return_time: call_time + 1, op, ..history[0].clone() });
    assert!(!check_operations(&history));
}
