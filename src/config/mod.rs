//! The server's settings, from a `redis.conf`-style file, the command line and `CONFIG SET`.

mod inert;
mod kinds;
mod load;
mod rewrite;
mod table;
#[cfg(test)]
mod tests;
mod tls;
mod values;

use inert::Inert;
pub(crate) use kinds::Named;
pub(crate) use load::raw_lines;
pub(crate) use rewrite::{quote, replace_file};
use table::Directive;
pub(crate) use table::{Config, DIRECTIVES, Traits};
pub(crate) use values::*;

/// A directive that `CONFIG` knows.
#[derive(Clone, Copy)]
pub(crate) struct Setting(Row);

#[derive(Clone, Copy)]
enum Row {
    Active(&'static Directive),
    Inert(Inert),
}

impl Setting {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        DIRECTIVES.iter().map(Row::Active).chain(Inert::all().map(Row::Inert)).map(Self)
    }

    pub(crate) fn find(name: &[u8]) -> Option<Self> {
        Self::all().find(|it| it.names().any(|known| known.as_bytes().eq_ignore_ascii_case(name)))
    }

    /// The usual name, then other spellings.
    pub(crate) fn names(self) -> impl Iterator<Item = &'static str> {
        let names = match &self.0 {
            Row::Active(directive) => directive.names.to_vec(),
            Row::Inert(inert) => inert.names.split('|').collect(),
        };
        names.into_iter()
    }

    pub(crate) fn name(self) -> &'static str {
        self.names().next().unwrap_or_default()
    }

    pub(crate) fn is(self, traits: Traits) -> bool {
        matches!(self.0, Row::Active(directive) if directive.traits.contains(traits))
    }

    fn is_list(self) -> bool {
        match self.0 {
            Row::Active(directive) => directive.is_list,
            Row::Inert(inert) => inert.is_list(),
        }
    }
}

impl Config {
    /// Whether writes go to disk. As in Redis, only `save ""` without `appendonly yes` says no.
    pub(crate) fn is_durable(&self) -> bool {
        self.appendonly || !self.saving_is_off
    }

    pub(crate) fn set_durable(&mut self, is_durable: bool) {
        (self.appendonly, self.saving_is_off) = (is_durable, !is_durable);
    }

    /// The value as `CONFIG GET` shows it.
    pub(crate) fn get(&self, setting: Setting) -> String {
        match setting.0 {
            // Tools read this to learn whether every write is logged, whichever line asked for it.
            _ if setting.name() == "appendonly" => {
                kinds::Kind::show(&kinds::Bool, &self.is_durable())
            }
            Row::Active(directive) => (directive.show)(self),
            Row::Inert(inert) => {
                self.inert.get(inert.names).map_or(inert.default, String::as_str).into()
            }
        }
    }

    /// On an error the value may be half changed, so callers work on a copy.
    fn set(&mut self, setting: Setting, text: &str) -> Result<(), String> {
        match setting.0 {
            Row::Active(directive) => (directive.set)(self, text),
            Row::Inert(inert) => inert.parse(text).map(|value| {
                self.inert.insert(inert.names, value);
            }),
        }
    }

    /// Changes a setting of a running server, as `CONFIG SET` does. Work on a copy: after an error
    /// it may be half changed.
    pub(crate) fn change(&mut self, setting: Setting, text: &str) -> Result<(), String> {
        if setting.is(Traits::FIXED) {
            return Err("can't set immutable config".into());
        }
        let was_durable = self.is_durable();
        self.set(setting, text)?;
        if setting.name() == "appendonly" && self.appendonly != was_durable {
            return Err("whether data is durable is fixed at start".into());
        }
        self.resolve_paths();
        Ok(())
    }

    /// Redis moves into `dir`, so its relative paths start there.
    fn resolve_paths(&mut self) {
        let paths = [
            &mut self.unixsocket,
            &mut self.aclfile,
            &mut self.logfile,
            &mut self.pidfile,
            &mut self.tls_cert_file,
            &mut self.tls_key_file,
            &mut self.tls_client_cert_file,
            &mut self.tls_client_key_file,
            &mut self.tls_ca_cert_file,
            &mut self.tls_ca_cert_dir,
        ];
        for path in paths.into_iter().flatten() {
            *path = self.dir.join(&path);
        }
    }
}
