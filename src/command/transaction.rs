//! MULTI, EXEC and WATCH.

use crate::session::{
    Access, Acl,
    Arity::*,
    Command, Family, Flags, Keys,
    transaction::{discard, exec, multi, unwatch, watch},
};

const CONTROL: &[Flags] =
    &[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE, Flags::FAST, Flags::ALLOW_BUSY];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("transactions", Acl::TRANSACTION, &[
    Command::session("discard", Exactly(1), discard).flags(CONTROL).flags(&[Flags::NOT_QUEUED])
        .docs("2.0.0", "O(N)", "", "Drops the queued commands, and stops watching keys."),
    Command::session("exec", Exactly(1), exec)
        .flags(&[Flags::NOSCRIPT, Flags::LOADING, Flags::STALE, Flags::SKIP_SLOWLOG, Flags::NOT_QUEUED])
        .docs("1.2.0", "That of the commands", "", "Runs the queued commands as one, unless a watched key has changed."),
    Command::session("multi", Exactly(1), multi).flags(CONTROL).flags(&[Flags::NOT_QUEUED])
        .docs("1.2.0", "O(1)", "", "Starts queueing commands for EXEC."),
    Command::session("unwatch", Exactly(1), unwatch).flags(CONTROL)
        .docs("2.2.0", "O(N)", "", "Stops watching keys."),
    Command::session("watch", AtLeast(2), watch).flags(CONTROL).flags(&[Flags::NOT_QUEUED])
        .keys(Keys::all_from(1), Access::Inspect)
        .docs("2.2.0", "O(1) a key", "key [key ...]", "Makes the next EXEC fail if any of the keys changes first."),
]);
