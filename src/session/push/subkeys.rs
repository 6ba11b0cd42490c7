//! Redis 8.8's notifications that name the fields of a hash.

use super::broker::{Broker, Scope};
use crate::{
    config::KeyspaceEvents,
    engine::Notice,
    value::{Hash, Object, Operand, operations},
};

/// The letters of `notify-keyspace-events` that ask for them.
pub(super) const LETTERS: [char; 4] = ['S', 'T', 'I', 'V'];

fn counted(bytes: &[u8]) -> Vec<u8> {
    [bytes.len().to_string().as_bytes(), b":", bytes].concat()
}

/// In the order in which they were changed.
fn fields_in(patch: &[u8]) -> impl Iterator<Item = &[u8]> {
    operations(patch).flatten().filter_map(|mut operation| {
        if !matches!(Hash::OPERATIONS[usize::from(operation.code)], "HSET" | "HDEL") {
            operation.operands.find(|operand| *operand == Operand::Bytes(b"FIELDS"));
            let _count = operation.operands.next();
        }
        operation.operands.bytes().ok()
    })
}

pub(super) fn publish(
    notice: &Notice<'_>,
    patch: &[u8],
    events: KeyspaceEvents,
    broker: &mut Broker,
) {
    let fields: Vec<_> = fields_in(patch).collect();
    if fields.is_empty() {
        return;
    }
    let (key, event) = (notice.key, notice.event.name.as_bytes());
    let list = fields.iter().map(|field| counted(field)).collect::<Vec<_>>().join(&b',');
    let mut publish = |kind: &str, subject: &[&[u8]], message: &[&[u8]]| {
        let start = format!("__subkey{kind}@{}__:", notice.db.number().unwrap_or_default());
        let channel = [start.as_bytes(), &subject.concat()].concat();
        broker.publish(Scope::Channel, &channel, &message.concat());
    };
    if events.has('S') {
        publish("space", &[key], &[event, b"|", &list]);
    }
    if events.has('T') {
        publish("event", &[event], &[&counted(key), b"|", &list]);
    }
    // Such a key would make the channel's name ambiguous.
    if events.has('I') && !key.contains(&b'\n') {
        fields.iter().for_each(|field| publish("spaceitem", &[key, b"\n", field], &[event]));
    }
    if events.has('V') {
        publish("spaceevent", &[event, b"|", key], &[&list]);
    }
}
