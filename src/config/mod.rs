//! The server's settings, from a `redis.conf`-style file, the command line and `CONFIG SET`.

mod arguments;
mod inert;
mod kinds;
mod load;
mod rewrite;
mod table;
#[cfg(test)]
mod tests;
mod tls;
mod values;

pub(crate) use arguments::Arguments;
use inert::Inert;
pub(crate) use kinds::Named;
pub(crate) use load::{UserLine, raw_lines};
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

    /// Whether Redis reads its value as several words. We take some others that way too.
    fn has_words(self) -> bool {
        matches!(self.0, Row::Active(it) if it.is_list && it.names[0] != "tls-protocols")
    }
}

impl Config {
    /// Whether writes go to disk. As in Redis, only `save ""` without `appendonly yes` says no.
    pub(crate) fn is_durable(&self) -> bool {
        match self.durable {
            Durable::Auto => self.appendonly || !(self.has_save_line && self.save.is_empty()),
            chosen => chosen == Durable::Yes,
        }
    }

    pub(crate) fn set_durable(&mut self, is_durable: bool) {
        self.durable = if is_durable { Durable::Yes } else { Durable::No };
    }

    /// In a cluster either directive puts all links between nodes under TLS.
    pub(crate) fn replicates_over_tls(&self) -> bool {
        self.tls_replication || (self.tls_cluster && self.cluster_enabled == ClusterMode::Yes)
    }

    /// The command that logs in to a primary or to another node. Nodes mostly share their password.
    pub(crate) fn login(&self) -> Option<Vec<&str>> {
        let shared = self.requirepass.as_ref().filter(|_| self.cluster_enabled == ClusterMode::Yes);
        let password = self.masterauth.as_ref().or(shared)?;
        Some(["AUTH"].into_iter().chain(self.masteruser.as_deref()).chain([&**password]).collect())
    }

    /// For a server that took the place of a Redis, which has these unless it is told otherwise.
    pub(crate) fn default_to_redis_save_points(&mut self) {
        if !self.has_save_line {
            let points = [(3600, 1), (300, 100), (60, 10_000)];
            self.save = points.map(|(seconds, changes)| SavePoint { seconds, changes }).into();
        }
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
        self.has_save_line |= setting.name() == "save";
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
        // New `save` points must not change the mode, now or at the next start.
        if self.is_durable() != was_durable {
            self.set_durable(was_durable);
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
            &mut self.cluster_etcd_ca_cert_file,
            &mut self.cluster_etcd_cert_file,
            &mut self.cluster_etcd_key_file,
        ];
        for path in paths.into_iter().flatten() {
            *path = self.dir.join(&path);
        }
    }
}
