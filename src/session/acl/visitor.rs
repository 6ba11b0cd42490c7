//! Someone who looks at the server from outside RESP, and sees what their user's commands could.

use std::sync::Arc;

use super::{Permissions, log_in};
use crate::session::{PROTECTED_MODE, Peer, Session, Shared};

pub(crate) struct Visitor {
    shared: Arc<Shared>,
    permissions: Arc<Permissions>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// No credentials would help.
    Barred(&'static str),
    NeedsCredentials,
}

impl Visitor {
    /// Wrong credentials go to `ACL LOG`, as those of `AUTH` do.
    pub(crate) fn admit(
        shared: Arc<Shared>,
        peer: Peer,
        name_and_password: Option<(&[u8], &[u8])>,
    ) -> Result<Self, Refusal> {
        let mut session = Session::unlisted(shared.clone(), peer);
        if session.is_exposed() {
            return Err(Refusal::Barred(PROTECTED_MODE));
        }
        let is_known = match name_and_password {
            Some((name, password)) => log_in(&mut session, name, password).is_ok(),
            None => session.authenticated,
        };
        let permissions = session.view.permissions.clone();
        is_known.then_some(Self { shared, permissions }).ok_or(Refusal::NeedsCredentials)
    }

    /// `words` is a whole request, with the command's own name in lower case.
    pub(crate) fn may_run(&self, words: &[&[u8]]) -> bool {
        let spec = self.shared.table.commands().find(|spec| spec.name.as_bytes() == words[0]);
        spec.is_some_and(|spec| self.permissions.denial(spec, words).is_none())
    }

    pub(crate) fn is_unrestricted(&self) -> bool {
        self.permissions.is_unrestricted()
    }
}
