//! The libraries of FUNCTION LOAD, compiled. Storing their sources is the caller's job.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{
    Failure, Host, Refusal, header,
    register::Registration,
    sandbox::{Convention, Runnable, Sandbox},
};
use crate::resp::Reply;

/// How long the body of a library may run.
const LOAD_TIMEOUT: Duration = Duration::from_millis(500);

/// What becomes of the libraries that are there when others are installed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnConflict {
    Refuse,
    /// Refuses too, in the words of FUNCTION RESTORE.
    Append,
    /// Those of the same names go.
    Replace,
    /// All of them go.
    Flush,
}

pub(crate) struct Library {
    pub(crate) source: Vec<u8>,
    pub(crate) functions: Vec<Registration>,
}

#[derive(Default)]
pub(crate) struct Libraries {
    sandbox: Option<Sandbox>,
    by_name: BTreeMap<String, Library>,
    /// For each function's name in lower case: its library, and its place there.
    functions: HashMap<Box<[u8]>, (String, usize)>,
    /// Of those installed, and of those that are compiled and about to be.
    source_bytes: usize,
}

impl Libraries {
    /// Installs all of `sources` or none, and gives their names.
    pub(crate) fn install(
        &mut self,
        sources: &[impl AsRef<[u8]>],
        conflict: OnConflict,
        memory_limit: usize,
    ) -> Result<Vec<String>, Failure> {
        let mut fresh = BTreeMap::new();
        let compiled = sources.iter().try_for_each(|source| {
            self.compile(source.as_ref(), conflict, memory_limit, &mut fresh)
        });
        if let Err(failure) = compiled.and_then(|()| self.check_function_names(&fresh, conflict)) {
            fresh.into_values().for_each(|library| self.release(library));
            return Err(failure);
        }
        let replaced = if conflict == OnConflict::Flush { &self.by_name } else { &fresh };
        for name in replaced.keys().cloned().collect::<Vec<_>>() {
            self.remove(&name);
        }
        for (name, library) in &fresh {
            for (index, function) in library.functions.iter().enumerate() {
                self.functions
                    .insert(folded(function.name.as_bytes())[..].into(), (name.clone(), index));
            }
        }
        let names = fresh.keys().cloned().collect();
        self.by_name.extend(fresh);
        Ok(names)
    }

    fn compile(
        &mut self,
        source: &[u8],
        conflict: OnConflict,
        memory_limit: usize,
        fresh: &mut BTreeMap<String, Library>,
    ) -> Result<(), Failure> {
        let (name, code) = header::of_library(source)?;
        if fresh.contains_key(&name)
            || (conflict == OnConflict::Refuse && self.by_name.contains_key(&name))
        {
            return Err(Failure::new(format!("Library '{name}' already exists")));
        }
        if conflict == OnConflict::Append && self.by_name.contains_key(&name) {
            return Err(Failure::new(format!("Library {name} already exists")));
        }
        let sandbox = self.sandbox.get_or_insert_with(Sandbox::new);
        sandbox.vm.set_memory_limit(memory_limit);
        if sandbox.is_crowded(self.source_bytes + source.len()) {
            return Err(Failure::new(
                "libraries may take at most half of script-memory-limit: raise it, or delete some",
            ));
        }
        let body = sandbox.compile(code, c"@user_function", "Error compiling function: ")?;
        let functions = sandbox.register(body, &mut LoadTimer(Instant::now()))?;
        if functions.is_empty() {
            return Err(Failure::new("No functions registered"));
        }
        self.source_bytes += source.len();
        fresh.insert(name, Library { source: source.to_vec(), functions });
        Ok(())
    }

    fn check_function_names(
        &self,
        fresh: &BTreeMap<String, Library>,
        conflict: OnConflict,
    ) -> Result<(), Failure> {
        let mut seen = HashSet::new();
        for function in fresh.values().flat_map(|library| &library.functions) {
            let name = folded(function.name.as_bytes());
            let owner = self.functions.get(&name[..]).filter(|_| conflict != OnConflict::Flush);
            if owner.is_some_and(|(library, _)| !fresh.contains_key(library)) || !seen.insert(name)
            {
                return Err(Failure::new(format!("Function {} already exists", function.name)));
            }
        }
        Ok(())
    }

    /// Says whether the library was there.
    pub(crate) fn remove(&mut self, name: &str) -> bool {
        let Some(library) = self.by_name.remove(name) else { return false };
        for function in &library.functions {
            self.functions.remove(&folded(function.name.as_bytes())[..]);
        }
        self.release(library);
        true
    }

    fn release(&mut self, library: Library) {
        self.source_bytes -= library.source.len();
        if let Some(sandbox) = &mut self.sandbox {
            library
                .functions
                .into_iter()
                .for_each(|function| sandbox.vm.stack().release(function.callback));
        }
    }

    pub(crate) fn find(&mut self, name: &[u8]) -> Option<Runnable<'_>> {
        let (library, index) = self.functions.get(&folded(name)[..])?;
        let Registration { name, flags, callback, .. } = &self.by_name[library].functions[*index];
        let sandbox = self.sandbox.as_mut()?;
        Some(Runnable {
            sandbox,
            function: callback,
            name: name.as_bytes(),
            flags: Some(*flags),
            convention: Convention::Fcall,
        })
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (&String, &Library)> {
        self.by_name.iter()
    }

    pub(crate) fn source(&self, name: &str) -> Option<&[u8]> {
        self.by_name.get(name).map(|library| &library.source[..])
    }

    pub(crate) fn source_bytes(&self) -> usize {
        self.source_bytes
    }

    pub(crate) fn function_count(&self) -> usize {
        self.functions.len()
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.sandbox.as_ref().map_or(0, |sandbox| sandbox.vm.used_bytes())
    }
}

fn folded(name: &[u8]) -> SmallVec<[u8; 64]> {
    name.iter().map(u8::to_ascii_lowercase).collect()
}

/// The host of a library's body, which may call no commands.
struct LoadTimer(Instant);

impl Host for LoadTimer {
    fn call(&mut self, _: &[&[u8]], _: &mut Reply) -> Result<(), Refusal> {
        Err(Refusal::NotFromScripts)
    }

    fn permits(&mut self, _: &[&[u8]]) -> Result<bool, Refusal> {
        Ok(false)
    }

    fn must_stop(&mut self) -> bool {
        self.0.elapsed() > LOAD_TIMEOUT
    }
}
