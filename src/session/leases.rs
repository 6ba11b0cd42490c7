//! A connection's leases.

use std::{collections::VecDeque, sync::Arc};

use crate::{base::Millis, engine::Lease, flight::Flight};

/// Leases that one connection may hold. Beyond it the oldest passes on.
pub(crate) const MAX_LEASES: usize = 10_000;

/// The leases that a connection holds, which pass on when it ends, and the one it waits for.
#[derive(Default)]
pub(crate) struct Leases {
    held: VecDeque<Lease>,
    /// With the moment at which the running `SW.GET` gives up.
    pub(crate) awaited: Option<(Arc<Flight>, Millis)>,
}

impl Leases {
    pub(crate) fn keep(&mut self, lease: Lease) {
        while let Some(oldest) = self.held.front()
            && (self.held.len() >= MAX_LEASES || oldest.is_over())
        {
            self.held.pop_front();
        }
        self.held.push_back(lease);
    }
}
