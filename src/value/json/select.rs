//! Finds the values that a path names, within a bound on the work.

use std::cmp::Ordering;

use regex_automata::meta::Regex;
use smallvec::{SmallVec, smallvec};

use super::{
    JsonError, Node, Path, Result, Type, outline,
    path::{Comparison, Filter, Step, Term, Test},
};

/// Work is counted in bytes read, each of which takes about a nanosecond.
const BASE_WORK: usize = 64 << 20;
const WORK_PER_DOCUMENT_BYTE: usize = 64;
const NODE_WORK: usize = 32;
const MAX_NODES: usize = 10_000_000;
/// Compiling a regular expression takes this much for each of its bytes, and for each of the result.
const COMPILING_WORK: (usize, usize) = (4096, 16);

pub(crate) type Nodes<'a> = SmallVec<[Node<'a>; 1]>;

/// The work that one command may still do.
pub(crate) struct Budget(usize);

impl Budget {
    pub(crate) fn new() -> Self {
        Self(BASE_WORK)
    }

    /// For doing again what was once allowed.
    pub(super) fn unlimited() -> Self {
        Self(usize::MAX)
    }

    /// Adds what a command gets for each value that it is given.
    pub(crate) fn allow(&mut self, root: Node<'_>) -> &mut Self {
        self.0 = self.0.saturating_add(root.text().len() * WORK_PER_DOCUMENT_BYTE);
        self
    }

    #[inline]
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<()> {
        let work = bytes.saturating_add(NODE_WORK);
        self.0 = self.0.checked_sub(work).ok_or(JsonError::TooMuchWork)?;
        Ok(())
    }

    /// Spends what it takes to pass over a node.
    #[inline]
    pub(crate) fn visit(&mut self, node: Node<'_>) -> Result<()> {
        self.spend(node.span_with_name().len().min(outline::MIN_BYTES))
    }
}

impl Path<'_> {
    /// The values that it names, in the order that RedisJSON gives them.
    pub(crate) fn select<'a>(&self, root: Node<'a>, budget: &mut Budget) -> Result<Nodes<'a>> {
        select(&self.steps, root, budget)
    }
}

pub(super) fn select<'a>(steps: &[Step], root: Node<'a>, budget: &mut Budget) -> Result<Nodes<'a>> {
    Search { root, budget }.follow(steps, root)
}

/// An index that counts from the end if negative, and stops at either end.
fn position(index: i64, array: Node<'_>) -> usize {
    let from_end = || array.len().saturating_sub(index.unsigned_abs() as usize);
    usize::try_from(index).unwrap_or_else(|_| from_end())
}

struct Search<'a, 'b> {
    root: Node<'a>,
    budget: &'b mut Budget,
}

impl<'a> Search<'a, '_> {
    fn follow(&mut self, steps: &[Step], from: Node<'a>) -> Result<Nodes<'a>> {
        let mut nodes: Nodes = smallvec![from];
        for step in steps {
            self.budget.spend(0)?;
            for node in std::mem::take(&mut nodes) {
                self.step(step, node, &mut nodes)?;
            }
        }
        Ok(nodes)
    }

    fn step(&mut self, step: &Step, node: Node<'a>, found: &mut Nodes<'a>) -> Result<()> {
        if !node.is_container() {
            return Ok(());
        }
        self.budget.spend(node.search_bytes())?;
        match step {
            Step::Name(name) => found.extend(node.member(name)),
            Step::Index(_) | Step::Slice { .. } if node.kind() != Type::Array => {}
            Step::Index(index) => found.extend(node.child(position(*index, node))),
            Step::Union(steps) => steps.iter().try_for_each(|it| self.step(it, node, found))?,
            Step::Slice { start, end, stride } => {
                let (start, end) = (position(*start, node), position(*end, node));
                let range = node.children_from(start).take(end.saturating_sub(start));
                for (passed, element) in range.enumerate() {
                    self.keep(element, passed % stride == 0, found)?;
                }
            }
            Step::Wildcard => node.children().try_for_each(|it| self.keep(it, true, found))?,
            Step::Descend => {
                for container in node.containers() {
                    self.budget
                        .spend(container.search_bytes() + container.len() * NODE_WORK / 4)?;
                    self.keep(container, true, found)?;
                }
            }
            Step::Filter(filter) => {
                for child in node.children() {
                    let holds = self.holds(filter, child)?;
                    self.keep(child, holds, found)?;
                }
            }
        }
        Ok(())
    }

    fn keep(&mut self, node: Node<'a>, is_wanted: bool, found: &mut Nodes<'a>) -> Result<()> {
        found.extend(is_wanted.then_some(node));
        if found.len() > MAX_NODES { Err(JsonError::TooMuchWork) } else { self.budget.visit(node) }
    }

    fn holds(&mut self, filter: &Filter, current: Node<'a>) -> Result<bool> {
        any(&filter.0, |tests| Ok(!any(tests, |test| Ok(!self.passes(test, current)?))?))
    }

    fn passes(&mut self, test: &Test, current: Node<'a>) -> Result<bool> {
        self.budget.spend(0)?;
        match test {
            Test::Group(filter) => self.holds(filter, current),
            Test::Exists(term) => Ok(!self.values(term, current)?.is_empty()),
            Test::Compare(left, comparison, right) => {
                let (left, right) = (self.values(left, current)?, self.values(right, current)?);
                let some_pair = any(&left, |&a| {
                    any(&right, |&b| {
                        self.budget.spend(a.text().len() + b.text().len())?;
                        Ok(compares(a, *comparison, b))
                    })
                })?;
                Ok(some_pair != (*comparison == Comparison::NotEqual))
            }
            Test::Matches(left, right) => {
                let subjects = self.values(left, current)?;
                if let Term::Constant(constant, compiled) = right {
                    let pattern = match compiled.get() {
                        Some(pattern) => pattern,
                        None => {
                            let pattern = Pattern::compile(constant.root(), self.budget)?;
                            compiled.get_or_init(|| pattern)
                        }
                    };
                    return pattern.matches_any(&subjects, self.budget);
                }
                any(&self.values(right, current)?, |&source| {
                    Pattern::compile(source, self.budget)?.matches_any(&subjects, self.budget)
                })
            }
        }
    }

    fn values<'t>(&mut self, term: &'t Term, current: Node<'a>) -> Result<Vec<Node<'t>>>
    where
        'a: 't,
    {
        Ok(match term {
            Term::Current(steps) => self.follow(steps, current)?.into_vec(),
            Term::Root(steps) => self.follow(steps, self.root)?.into_vec(),
            Term::Constant(constant, _) => vec![constant.root()],
        })
    }
}

fn any<T>(items: &[T], holds: impl FnMut(&T) -> Result<bool>) -> Result<bool> {
    items.iter().map(holds).find(|outcome| *outcome != Ok(false)).unwrap_or(Ok(false))
}

/// `NotEqual` is tested as `Equal`, since it holds when no pair of values is equal.
fn compares(a: Node<'_>, comparison: Comparison, b: Node<'_>) -> bool {
    let accepts = match comparison {
        Comparison::Equal | Comparison::NotEqual => {
            return a.equals(b, |a, b| a.compare(b).is_eq());
        }
        Comparison::Less => Ordering::is_lt,
        Comparison::LessOrEqual => Ordering::is_le,
        Comparison::Greater => Ordering::is_gt,
        Comparison::GreaterOrEqual => Ordering::is_ge,
    };
    match (a.number(), b.number()) {
        (Some(a), Some(b)) => accepts(a.compare(b)),
        _ if a.kind() != b.kind() || a.is_container() => false,
        _ => accepts((a.is_true(), a.string()).cmp(&(b.is_true(), b.string()))),
    }
}

pub(super) struct Pattern {
    /// What is not a valid expression matches nothing.
    regex: Option<Regex>,
    work_per_byte: usize,
}

impl Pattern {
    fn compile(source: Node<'_>, budget: &mut Budget) -> Result<Self> {
        let Some(source) = source.string() else {
            return Ok(Self { regex: None, work_per_byte: 0 });
        };
        let source = String::from_utf8_lossy(&source);
        budget.spend(source.len() * COMPILING_WORK.0)?;
        let regex = match Regex::new(&source) {
            Err(error) if error.size_limit().is_some() => return Err(JsonError::TooMuchWork),
            compiled => compiled.ok(),
        };
        budget.spend(regex.as_ref().map_or(0, Regex::memory_usage) * COMPILING_WORK.1)?;
        Ok(Self { regex, work_per_byte: 1 + width(&source) / 4 })
    }

    fn matches_any(&self, subjects: &[Node<'_>], budget: &mut Budget) -> Result<bool> {
        let Some(regex) = &self.regex else { return Ok(false) };
        any(subjects, |subject| {
            let Some(text) = subject.string() else { return Ok(false) };
            budget.spend(text.len().saturating_mul(self.work_per_byte))?;
            Ok(regex.is_match(&text[..]))
        })
    }
}

/// About how long an expression is with its counted repetitions written out. At worst, matching
/// takes a step for each of those places and each byte of the subject.
fn width(source: &str) -> usize {
    source.match_indices('{').fold(source.len(), |width, (at, _)| {
        let counts = source[at + 1..].split(['{', '}']).next().unwrap_or_default().split(',');
        let count = counts.filter_map(|count| count.trim().parse().ok()).max().unwrap_or(1);
        if source[..at].trim_end().ends_with([')', '}', '?', '*', '+']) {
            width.saturating_mul(count.max(1))
        } else {
            width.saturating_add(count)
        }
    })
}
