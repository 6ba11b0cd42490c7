//! What a person should know about a namespace, and what its server needs from them.

use std::collections::{BTreeMap, BTreeSet};

use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Debug, Default)]
pub(crate) struct Advice {
    pub notes: Vec<String>,
    pub script: Script,
}

/// Statements for a server's administrator. Those of several namespaces merge into one script, in
/// which each comes once, and in an order that never makes the application's own writes fail.
#[derive(Clone, Debug, Default)]
pub(crate) struct Script {
    steps: BTreeSet<(Stage, String)>,
    /// A PostgreSQL table has one replica identity, which must hold the columns of all namespaces.
    identities: BTreeMap<String, BTreeSet<String>>,
}

/// A published table without a replica identity refuses UPDATEs, so identities come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Server,
    CreatePublication,
    AlterPublication,
    Unpublish,
    Identity,
    Publish,
    /// No statement does it, so its text is a comment.
    ByHand,
}

impl Script {
    pub(super) fn add(&mut self, stage: Stage, text: impl Into<String>) {
        self.steps.insert((stage, text.into()));
    }

    /// Has `table` log the old values of `columns`. All the names are quoted already.
    pub(super) fn add_identity_index(
        &mut self,
        table: &str,
        columns: impl IntoIterator<Item = String>,
    ) {
        self.identities.entry(table.into()).or_default().extend(columns);
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.steps.extend(other.steps);
        other.identities.into_iter().for_each(|(table, it)| self.add_identity_index(&table, it));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.identities.is_empty()
    }

    /// One statement or comment a line.
    pub(crate) fn lines(&self) -> Vec<String> {
        self.render(|text| format!("-- {}", text.replace(['\r', '\n'], " ")))
    }

    /// All on one line, for the log.
    pub(super) fn inline(&self) -> String {
        self.render(|text| format!("({text})")).join(" ")
    }

    fn render(&self, comment: fn(&str) -> String) -> Vec<String> {
        let mut steps: Vec<_> = self.steps.iter().cloned().collect();
        for (table, columns) in &self.identities {
            let columns = columns.iter().cloned().collect::<Vec<_>>().join(", ");
            let index =
                format!("seawall_{:08x}", xxh3_64(format!("{table}{columns}").as_bytes()) as u32);
            let statements = [
                format!("CREATE UNIQUE INDEX CONCURRENTLY {index} ON {table} ({columns})"),
                format!("ALTER TABLE {table} REPLICA IDENTITY USING INDEX {index}"),
            ];
            steps.extend(statements.map(|statement| (Stage::Identity, statement)));
        }
        steps.sort_by_key(|(stage, _)| *stage);
        let line = |(stage, text): (Stage, String)| match stage {
            Stage::ByHand => comment(&text),
            _ => text + ";",
        };
        steps.into_iter().map(line).collect()
    }
}
