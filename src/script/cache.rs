//! The scripts of EVAL and SCRIPT LOAD, by digest.

use hashbrown::HashMap;

use super::{
    Failure, Flags, header,
    sandbox::{Convention, Runnable, Sandbox},
    vm::{Handle, Value},
};

/// Beyond this, the least recently used script that only EVAL has brought is dropped.
const MAX_EVALUATED_SCRIPTS: usize = 500;

/// A SHA-1 digest in lower-case hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Sha([u8; 40]);

impl Sha {
    pub(crate) fn of(source: &[u8]) -> Self {
        let (digest, mut text) = (sha1_smol::Sha1::from(source).digest().bytes(), [0; 40]);
        hex::encode_to_slice(digest, &mut text).expect("20 bytes make 40 digits");
        Self(text)
    }

    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let mut sha = Self(text.try_into().ok()?);
        sha.0.make_ascii_lowercase();
        Some(sha)
    }
}

impl AsRef<[u8]> for Sha {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retention {
    UntilFlush,
    WhileUsed,
}

struct Script {
    flags: Option<Flags>,
    function: Handle,
    /// Kept in Lua, where it counts towards the memory limit.
    source: Handle,
    last_use: u64,
}

#[derive(Default)]
pub(crate) struct ScriptCache {
    /// Made for the first script.
    sandbox: Option<Sandbox>,
    loaded: HashMap<Sha, Script>,
    evaluated: HashMap<Sha, Script>,
    uses: u64,
}

impl ScriptCache {
    /// Compiles a script unless it is known. Gives its digest, and how many were dropped for it.
    pub(crate) fn add(
        &mut self,
        source: &[u8],
        retention: Retention,
        memory_limit: usize,
    ) -> Result<(Sha, usize), Failure> {
        let sha = Sha::of(source);
        if retention == Retention::UntilFlush {
            self.loaded.extend(self.evaluated.remove_entry(&sha));
        }
        if self.contains(&sha) {
            return Ok((sha, 0));
        }
        let (flags, code) = header::of_script(source)?;
        let sandbox = self.sandbox.get_or_insert_with(Sandbox::new);
        sandbox.vm.set_memory_limit(memory_limit);
        let mut dropped = 0;
        loop {
            let is_crowded = sandbox.is_crowded(source.len());
            let is_full =
                retention == Retention::WhileUsed && self.evaluated.len() == MAX_EVALUATED_SCRIPTS;
            if !is_crowded && !is_full {
                break;
            }
            if self.evaluated.is_empty() || source.len() > memory_limit / 2 {
                return Err(Failure::new(
                    "scripts may take at most half of script-memory-limit: raise it, or use SCRIPT FLUSH",
                ));
            }
            // Finding out whether there is room takes a collection, so make plenty at once.
            for _ in 0..if is_crowded { self.evaluated.len().div_ceil(2) } else { 1 } {
                let oldest = self
                    .evaluated
                    .iter()
                    .min_by_key(|(_, script)| script.last_use)
                    .map(|(sha, _)| *sha);
                let Some(script) = oldest.and_then(|sha| self.evaluated.remove(&sha)) else {
                    break;
                };
                sandbox.vm.stack().release(script.function);
                sandbox.vm.stack().release(script.source);
                dropped += 1;
            }
        }
        let function =
            sandbox.compile(code, c"@user_script", "Error compiling script (new function): ")?;
        let mut stack = sandbox.vm.stack();
        stack.push_bytes(source);
        let script = Script { flags, function, source: stack.keep(), last_use: self.uses };
        let scripts =
            if retention == Retention::UntilFlush { &mut self.loaded } else { &mut self.evaluated };
        scripts.insert(sha, script);
        Ok((sha, dropped))
    }

    pub(crate) fn contains(&self, sha: &Sha) -> bool {
        self.loaded.contains_key(sha) || self.evaluated.contains_key(sha)
    }

    pub(crate) fn source(&mut self, sha: &Sha) -> Option<Vec<u8>> {
        let script = self.loaded.get(sha).or_else(|| self.evaluated.get(sha))?;
        let mut stack = self.sandbox.as_mut()?.vm.stack();
        stack.push_kept(&script.source);
        if let Value::Bytes(source) = stack.top() { Some(source.to_vec()) } else { None }
    }

    #[inline]
    pub(crate) fn find<'a>(&'a mut self, sha: &'a Sha) -> Option<Runnable<'a>> {
        let script = self.loaded.get_mut(sha).or_else(|| self.evaluated.get_mut(sha))?;
        self.uses += 1;
        script.last_use = self.uses;
        let sandbox = self.sandbox.as_mut()?;
        Some(Runnable {
            sandbox,
            function: &script.function,
            name: &sha.0,
            flags: script.flags,
            convention: Convention::Eval,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.loaded.len() + self.evaluated.len()
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.sandbox.as_ref().map_or(0, |sandbox| sandbox.vm.used_bytes())
    }
}
