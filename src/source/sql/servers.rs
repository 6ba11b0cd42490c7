//! Picks among the hosts of one URL.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Dialect, Fault, Purpose, within};
use crate::{
    base::Error,
    source::{
        Endpoint,
        endpoint::{Role, Route},
    },
};

pub(super) struct Servers<D> {
    /// Each with its host and port.
    hosts: Vec<(Arc<D>, String)>,
    role: Role,
    /// The host that answered last. It is tried first, so that one that is gone costs one wait.
    latest: AtomicUsize,
    pub timeout: Duration,
}

impl<D: Dialect> Servers<D> {
    pub fn new(
        route: &Route,
        role: Role,
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let host =
            |address| Ok((Arc::new(D::new(address, endpoint, timeout)?), format!("{address}")));
        let hosts = route.addresses.iter().map(host).collect::<Result<_, Error>>()?;
        Ok(Self { hosts, role, latest: AtomicUsize::new(0), timeout })
    }

    pub async fn connect(&self, purpose: Purpose) -> Result<(Arc<D>, D::Connection), Fault> {
        let (count, first) = (self.hosts.len(), self.latest.load(Relaxed));
        // A tenth is left, so that a host that says nothing is named before the load gives up.
        let limit =
            Duration::from_millis((self.timeout.as_millis() * 9 / 10) as u64 / count as u64);
        let (mut faults, mut second_best) = (Vec::new(), None);
        for place in (first..first + count).map(|place| place % count) {
            let (server, name) = &self.hosts[place];
            match within(limit, self.try_host(server, purpose)).await {
                Ok((connection, true)) => {
                    self.latest.store(place, Relaxed);
                    return Ok((server.clone(), connection));
                }
                Ok((connection, false)) if self.role == Role::PreferStandby => {
                    second_best = Some((server.clone(), connection));
                }
                Ok(_) if self.role == Role::Primary => faults.push(format!("{name} is read-only")),
                Ok(_) => faults.push(format!("{name} is not read-only")),
                Err(fault) if count > 1 => faults.push(format!("{name}: {fault}")),
                Err(Fault::Mistake(reason) | Fault::Refused(reason)) => {
                    return Err(Fault::Refused(reason));
                }
                Err(fault) => faults.push(fault.to_string()),
            }
        }
        second_best.ok_or_else(|| Fault::Lost(faults.join("; ")))
    }

    /// Also tells whether the server has the role that we want.
    async fn try_host(&self, server: &D, purpose: Purpose) -> Result<(D::Connection, bool), Fault> {
        let mut connection = server.connect(purpose).await?;
        let fits = self.role == Role::Any
            || D::is_read_only(&mut connection).await? != (self.role == Role::Primary);
        Ok((connection, fits))
    }
}
