//! A user's passwords and selectors, and the rule language of `ACL SETUSER`.

use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use super::{ordered::Ordered, selector::Selector};

#[derive(Debug, thiserror::Error)]
pub(crate) enum RuleError {
    #[error("Syntax error")]
    Syntax,
    #[error("Unknown command or category name in ACL")]
    UnknownCommand,
    #[error("Allowing first-arg of a subcommand is not supported")]
    FirstArgumentOfSubcommand,
    #[error(
        "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not \
         have any effect. Try 'resetkeys' to start with an empty list of patterns"
    )]
    AfterAllKeys,
    #[error(
        "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does \
         not have any effect. Try 'resetchannels' to start with an empty list of channels"
    )]
    AfterAllChannels,
    #[error("The password you are trying to remove from the user does not exist")]
    NoSuchPassword,
    #[error(
        "The password hash must be exactly 64 characters and contain only lowercase hexadecimal \
         characters"
    )]
    BadHash,
}

/// What a user may do. Never changed in place: `ACL SETUSER` swaps in a new one.
#[derive(Clone)]
pub(crate) struct Permissions {
    pub(crate) enabled: bool,
    pub(crate) needs_no_password: bool,
    /// Only shown: payloads are always checked.
    skips_sanitizing: bool,
    /// SHA-256, in hexadecimal.
    passwords: Ordered<()>,
    /// The root selector, then those given in parentheses.
    pub(crate) selectors: Vec<Selector>,
}

impl Permissions {
    /// Those of a new user. `all_channels` is `acl-pubsub-default`.
    pub(crate) fn none(all_channels: bool) -> Self {
        Self {
            enabled: false,
            needs_no_password: false,
            skips_sanitizing: false,
            passwords: Ordered::default(),
            selectors: vec![Selector::new(all_channels)],
        }
    }

    /// Those that the default user starts with.
    pub(crate) fn all() -> Self {
        Self::none(true).with(&["on", "nopass", "~*", "+@all"], true).expect("the rules are valid")
    }

    /// A copy with `rules` applied, or the error text for the first bad one.
    pub(crate) fn with(
        &self,
        rules: &[impl AsRef<[u8]>],
        all_channels: bool,
    ) -> Result<Self, String> {
        let mut changed = self.clone();
        let mut rules = rules.iter().map(AsRef::as_ref);
        while let Some(first) = rules.next() {
            let mut rule = first.to_vec();
            while rule.starts_with(b"(") && !rule.ends_with(b")") {
                let more = rules.next().ok_or_else(|| {
                    let first = String::from_utf8_lossy(first);
                    format!("Unmatched parenthesis in acl selector starting at '{first}'.")
                })?;
                rule.push(b' ');
                rule.extend_from_slice(more);
            }
            changed.apply(&rule, all_channels).map_err(|error| {
                format!(
                    "Error in ACL SETUSER modifier '{}': {error}",
                    String::from_utf8_lossy(&rule)
                )
            })?;
        }
        Ok(changed)
    }

    fn apply(&mut self, rule: &[u8], all_channels: bool) -> Result<(), RuleError> {
        match (&rule.to_ascii_lowercase()[..], rule) {
            (b"", _) => {}
            (b"on", _) => self.enabled = true,
            (b"off", _) => self.enabled = false,
            (b"sanitize-payload", _) => self.skips_sanitizing = false,
            (b"skip-sanitize-payload", _) => self.skips_sanitizing = true,
            (word @ (b"nopass" | b"resetpass"), _) => {
                self.needs_no_password = word == b"nopass";
                self.passwords = Ordered::default();
            }
            (b"clearselectors", _) => self.selectors.truncate(1),
            (b"reset", _) => *self = Self::none(all_channels),
            (_, [b'>', password @ ..]) => self.add_password(hash(password)),
            (_, [b'#', digest @ ..]) => self.add_password(checked_hash(digest)?.into()),
            (_, [b'<', password @ ..]) => self.remove_password(&hash(password))?,
            (_, [b'!', digest @ ..]) => self.remove_password(checked_hash(digest)?)?,
            (_, [b'(', rules @ .., b')']) => {
                let selector = self.selectors.push_mut(Selector::new(all_channels));
                let mut rules = rules.split(u8::is_ascii_whitespace).filter(|it| !it.is_empty());
                rules.try_for_each(|rule| selector.apply(rule))?;
            }
            _ => self.selectors[0].apply(rule)?,
        }
        Ok(())
    }

    fn add_password(&mut self, digest: Vec<u8>) {
        self.needs_no_password = false;
        self.passwords.add(digest, ());
    }

    fn remove_password(&mut self, digest: &[u8]) -> Result<(), RuleError> {
        self.passwords.remove(digest).ok_or(RuleError::NoSuchPassword)
    }

    /// Their hashes.
    pub(crate) fn passwords(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.passwords.in_order().map(|(digest, ())| digest)
    }

    pub(crate) fn accepts(&self, password: &[u8]) -> bool {
        let digest = hash(password);
        let is_known = self
            .passwords
            .keys()
            .fold(Choice::from(0), |found, known| found | known.ct_eq(&digest));
        self.enabled && (self.needs_no_password || is_known.into())
    }

    pub(crate) fn flags(&self) -> Vec<&'static str> {
        let mut flags = vec![if self.enabled { "on" } else { "off" }];
        flags.extend(self.needs_no_password.then_some("nopass"));
        flags.push(if self.skips_sanitizing {
            "skip-sanitize-payload"
        } else {
            "sanitize-payload"
        });
        flags
    }

    /// Rules that would make these permissions again.
    pub(crate) fn describe(&self) -> Vec<u8> {
        let mut rules: Vec<Vec<u8>> = self.flags().into_iter().map(Vec::from).collect();
        rules.extend(self.passwords().map(|digest| [b"#", digest].concat()));
        rules.push(self.selectors[0].describe());
        rules
            .extend(self.selectors[1..].iter().map(|it| [b"(", &it.describe()[..], b")"].concat()));
        rules.join(&b' ')
    }
}

fn hash(password: &[u8]) -> Vec<u8> {
    hex::encode(Sha256::digest(password)).into_bytes()
}

fn checked_hash(digest: &[u8]) -> Result<&[u8], RuleError> {
    let is_hex = digest.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    if digest.len() == 64 && is_hex { Ok(digest) } else { Err(RuleError::BadHash) }
}
