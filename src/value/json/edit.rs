//! What the writing commands do to a document.
//!
//! An edit is first planned as splices, so one that fails changes nothing.

use std::cmp::Reverse;

use smallvec::{SmallVec, smallvec};

use super::{
    Budget, Document, JsonError, MAX_BYTES, MAX_DEPTH, Node, Number, Operator, Path, Result, Type,
    merge::merge,
    path::Step,
    select::select,
    splice::{Splice, spliced},
};
use crate::value::{
    Operand::{Bytes, Int},
    Operation, Patch,
};

pub(super) const OPERATIONS: &[&str] = &[
    "JSON.SET",
    "JSON.MERGE",
    "JSON.DEL",
    "JSON.NUMINCRBY",
    "JSON.NUMMULTBY",
    "JSON.NUMPOWBY",
    "JSON.TOGGLE",
    "JSON.STRAPPEND",
    "JSON.ARRAPPEND",
    "JSON.ARRINSERT",
    "JSON.ARRPOP",
    "JSON.ARRTRIM",
    "JSON.CLEAR",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Always,
    IfAbsent,
    IfPresent,
}

#[derive(Clone, Copy)]
pub(crate) enum Edit<'a> {
    Set(&'a Document, Condition),
    Merge(&'a Document),
    Delete,
    Calculate(Operator, &'a Document),
    Toggle,
    AppendString(&'a Document),
    Append(&'a [Document]),
    Insert(i64, &'a [Document]),
    Pop(i64),
    Trim(i64, i64),
    Clear,
}

/// What an edit did at one of the values that its path names.
#[derive(Clone)]
pub(crate) enum Edited {
    /// The edit is not for such a value.
    Skipped,
    Done,
    /// The new length of a string or an array.
    Length(usize),
    Number(Number),
    Boolean(bool),
    /// `None` for an empty array.
    Popped(Option<Document>),
}

pub(crate) type Outcomes = SmallVec<[Edited; 1]>;

impl Document {
    /// Says what it did at each value that `path` names, in the path's order.
    pub(crate) fn edit(
        &mut self,
        path: &Path<'_>,
        edit: Edit<'_>,
        budget: &mut Budget,
        patch: &mut Patch<'_>,
    ) -> Result<Outcomes> {
        let (splices, outcomes) = self.plan(path, edit, budget)?;
        if !splices.is_empty() {
            self.splice(&splices);
            record(path, edit, patch);
        }
        Ok(outcomes)
    }

    /// Fails where [`edit`](Self::edit) would.
    pub(crate) fn check(&self, path: &Path<'_>, edit: Edit<'_>, budget: &mut Budget) -> Result<()> {
        self.plan(path, edit, budget).map(drop)
    }

    fn plan<'a>(
        &self,
        path: &Path<'_>,
        edit: Edit<'a>,
        budget: &mut Budget,
    ) -> Result<(Vec<Splice<'a>>, Outcomes)> {
        let values = edit.values();
        budget.allow(self.root());
        values.iter().for_each(|value| _ = budget.allow(value.root()));
        let mut nodes = path.select(self.root(), budget)?;
        let height = values.iter().map(|value| value.root().height()).max().unwrap_or(0);
        let (splices, length) = (Vec::new(), self.text().len());
        let mut plan = Plan { edit, height, splices, length, budget };
        let outcomes = match edit {
            Edit::Set(value, Condition::Always | Condition::IfAbsent) | Edit::Merge(value)
                if nodes.is_empty() =>
            {
                plan.add_member(&path.steps, self.root(), value)?
            }
            Edit::Set(_, Condition::IfAbsent) => split_static(&path.steps).map(|_| smallvec![])?,
            Edit::Delete if path.is_root() => smallvec![],
            Edit::Delete => {
                keep_outermost(&mut nodes);
                plan.splices =
                    Splice::removals(self.text(), nodes.iter().map(Node::span_with_name));
                plan.splices.reverse();
                smallvec![Edited::Done; nodes.len()]
            }
            Edit::Set(..) | Edit::Clear => {
                keep_outermost(&mut nodes);
                plan.change_each(&nodes)?
            }
            _ => plan.change_each(&nodes)?,
        };
        Ok((plan.splices, outcomes))
    }
}

impl<'a> Edit<'a> {
    fn values(self) -> &'a [Document] {
        match self {
            Self::Set(value, _)
            | Self::Merge(value)
            | Self::Calculate(_, value)
            | Self::AppendString(value) => std::slice::from_ref(value),
            Self::Append(values) | Self::Insert(_, values) => values,
            Self::Delete | Self::Toggle | Self::Pop(_) | Self::Trim(..) | Self::Clear => &[],
        }
    }
}

/// Sorts nodes, and drops those that are or lie in an earlier one.
fn keep_outermost(nodes: &mut super::Nodes<'_>) {
    nodes.sort_unstable_by_key(|node| node.span().start);
    let mut covered = 0;
    nodes.retain(|node| {
        let is_outside = node.span().start >= covered;
        covered = covered.max(node.span().end);
        is_outside
    });
}

/// The last step of a path that can name only one value, and the steps before it.
fn split_static(steps: &[Step]) -> Result<(&Step, &[Step])> {
    let is_static = steps.iter().all(|step| matches!(step, Step::Name(_) | Step::Index(_)));
    steps.split_last().filter(|_| is_static).ok_or(JsonError::NotStatic)
}

struct Plan<'a, 'b> {
    edit: Edit<'a>,
    /// How deep the edit's own values nest.
    height: usize,
    /// From the end of the text to its start.
    splices: Vec<Splice<'a>>,
    /// Of the text, after the splices.
    length: usize,
    budget: &'b mut Budget,
}

impl<'a> Plan<'a, '_> {
    fn push(&mut self, splice: Splice<'a>) -> Result<()> {
        self.length = self.length.strict_add_signed(splice.growth());
        self.splices.push(splice);
        if self.length <= MAX_BYTES { Ok(()) } else { Err(JsonError::TooLarge) }
    }

    /// Whether the edit's values may lie within `depth` arrays and objects.
    fn check_depth(&self, depth: usize) -> Result<()> {
        if depth + self.height <= MAX_DEPTH { Ok(()) } else { Err(JsonError::TooDeep) }
    }

    fn add_member(&mut self, steps: &[Step], root: Node<'_>, value: &Document) -> Result<Outcomes> {
        let (Step::Name(name), steps) = split_static(steps)? else {
            return Err(JsonError::NoSuchElement);
        };
        let parent = select(steps, root, self.budget)?.pop();
        let Some(object) = parent.filter(|it| it.kind() == Type::Object) else {
            return Ok(smallvec![]);
        };
        self.check_depth(object.depth() + 1)?;
        let (comma, end) = (if object.is_empty() { "" } else { "," }, object.span().end - 1);
        self.push(Splice::new(end..end, [comma.as_bytes(), name, b":", value.text()].concat()))?;
        Ok(smallvec![Edited::Done])
    }

    /// Takes the nodes from the last in the text to the first, and so inner ones before outer ones.
    fn change_each(&mut self, nodes: &[Node<'_>]) -> Result<Outcomes> {
        let mut outcomes: Outcomes = smallvec![Edited::Skipped; nodes.len()];
        let mut order: SmallVec<[usize; 1]> = (0..nodes.len()).collect();
        order.sort_by_key(|&at| Reverse(nodes[at].span().start));
        for at in order {
            let (node, span) = (nodes[at], nodes[at].span());
            let outside = self.splices.partition_point(|splice| splice.range.start >= span.end);
            if outside == self.splices.len() {
                outcomes[at] = self.change(node, node.depth())?;
                continue;
            }
            // The path names it twice, or names something in it. This edit goes on from that one.
            let so_far = self.take_back(outside, node.document_text(), span.clone())?;
            let so_far = Document::of(so_far);
            let length = self.length;
            self.length = length - span.len() + so_far.text().len();
            outcomes[at] = self.change(so_far.root(), node.depth())?;
            let text = self.take_back(outside, so_far.text(), so_far.root().span())?;
            self.length = length;
            self.push(Splice::new(span, text))?;
        }
        Ok(outcomes)
    }

    /// Removes all but the first `kept` splices, and returns what they made of `span`.
    fn take_back(
        &mut self,
        kept: usize,
        text: &[u8],
        span: std::ops::Range<usize>,
    ) -> Result<Vec<u8>> {
        let changed = spliced(text, span.clone(), self.splices[kept..].iter().rev());
        self.splices.truncate(kept);
        self.length = self.length + span.len() - changed.len();
        self.budget.spend(changed.len())?;
        Ok(changed)
    }

    fn change(&mut self, node: Node<'_>, depth: usize) -> Result<Edited> {
        let span = node.span();
        let (splice, outcome) = match (self.edit, node.kind()) {
            (Edit::Set(value, _), _) => {
                self.check_depth(depth)?;
                (Splice::new(span, value.text()), Edited::Done)
            }
            (Edit::Merge(patch), _) => {
                self.check_depth(depth)?;
                let mut splices = Vec::new();
                merge(node, patch.root(), &mut splices, self.budget)?;
                splices.sort_unstable_by_key(|splice| Reverse(splice.range.start));
                splices.into_iter().try_for_each(|splice| self.push(splice))?;
                return Ok(Edited::Done);
            }
            (Edit::Calculate(operator, operand), Type::Number) => {
                self.budget.spend(operand.text().len())?;
                let operand = operand.root().number().ok_or(JsonError::NotANumber)?;
                let is_element = depth > 0 && node.span_with_name() == span;
                let number = Number::of(node.text()).calculate(operator, operand, is_element)?;
                (Splice::new(span, number.text()), Edited::Number(number))
            }
            (Edit::Toggle, Type::Boolean) => {
                let text = if node.is_true() { "false" } else { "true" };
                (Splice::new(span, text.as_bytes()), Edited::Boolean(!node.is_true()))
            }
            (Edit::AppendString(suffix), Type::String) => {
                let added = suffix.root().string().ok_or(JsonError::Expected("string"))?;
                let length = node.string().map_or(0, |old| old.len()) + added.len();
                (Splice::new(span.end - 1..span.end, &suffix.text()[1..]), Edited::Length(length))
            }
            (Edit::Append(values), Type::Array) => self.insert(node, depth, None, values)?,
            (Edit::Insert(at, values), Type::Array) => {
                self.insert(node, depth, Some(at), values)?
            }
            (Edit::Pop(index), Type::Array) => {
                let Some(element) = node.child(nearest(index, node.len())) else {
                    return Ok(Edited::Popped(None));
                };
                let popped = Edited::Popped(Some(Document::of(element.text().into())));
                (Splice::removal(node.document_text(), element.span()), popped)
            }
            (Edit::Trim(start, stop), Type::Array) => return self.trim(node, start, stop),
            (Edit::Clear, _) if node.is_container() && !node.is_empty() => {
                (Splice::new(span.start + 1..span.end - 1, b""), Edited::Done)
            }
            (Edit::Clear, Type::Number) if Number::of(node.text()).float() != 0.0 => {
                (Splice::new(span, b"0"), Edited::Done)
            }
            _ => return Ok(Edited::Skipped),
        };
        self.push(splice).map(|()| outcome)
    }

    fn insert(
        &self,
        array: Node<'_>,
        depth: usize,
        index: Option<i64>,
        values: &[Document],
    ) -> Result<(Splice<'a>, Edited)> {
        let length = array.len();
        let position = match index {
            None => Some(length),
            Some(index @ ..0) => length.checked_add_signed(index as isize),
            Some(index) => Some(index as usize).filter(|&index| index <= length),
        };
        let position = position.ok_or(JsonError::OutOfBounds)?;
        self.check_depth(depth + 1)?;
        let mut text = values.iter().map(Document::text).collect::<Vec<_>>().join(&b',');
        let next = (position < length).then(|| array.child(position)).flatten();
        match next {
            Some(_) => text.push(b','),
            None if length > 0 => text.insert(0, b','),
            None => {}
        }
        let at = next.map_or(array.span().end - 1, |next| next.span().start);
        Ok((Splice::new(at..at, text), Edited::Length(length + values.len())))
    }

    fn trim(&mut self, array: Node<'_>, start: i64, stop: i64) -> Result<Edited> {
        let (length, inside) = (array.len(), array.span().start + 1..array.span().end - 1);
        let (first, last) = (nearest(start, length), nearest(stop, length));
        let is_any_kept = start < length as i64 && first <= last;
        let (cuts, kept) = match array.child(first).zip(array.child(last)).filter(|_| is_any_kept) {
            Some((head, tail)) => {
                ([tail.span().end..inside.end, inside.start..head.span().start], last - first + 1)
            }
            None => ([inside, 0..0], 0),
        };
        let mut cuts = cuts.into_iter().filter(|cut| !cut.is_empty());
        cuts.try_for_each(|cut| self.push(Splice::new(cut, b"")))?;
        Ok(Edited::Length(kept))
    }
}

/// The position of the element that is nearest to `index`, which counts from the end if negative.
pub(crate) fn nearest(index: i64, length: usize) -> usize {
    match usize::try_from(index) {
        Ok(index) => index.min(length.saturating_sub(1)),
        Err(_) => length.saturating_add_signed(index as isize),
    }
}

/// The codes are places in [`OPERATIONS`].
fn record(path: &Path<'_>, edit: Edit<'_>, patch: &mut Patch<'_>) {
    let (code, ints): (u8, &[i64]) = match edit {
        Edit::Set(..) => (0, &[]),
        Edit::Merge(_) => (1, &[]),
        Edit::Delete => (2, &[]),
        Edit::Calculate(Operator::Add, _) => (3, &[]),
        Edit::Calculate(Operator::Multiply, _) => (4, &[]),
        Edit::Calculate(Operator::Power, _) => (5, &[]),
        Edit::Toggle => (6, &[]),
        Edit::AppendString(_) => (7, &[]),
        Edit::Append(_) => (8, &[]),
        Edit::Insert(index, _) => (9, &[index]),
        Edit::Pop(index) => (10, &[index]),
        Edit::Trim(start, stop) => (11, &[start, stop]),
        Edit::Clear => (12, &[]),
    };
    let values = edit.values().iter().map(|value| Bytes(value.text()));
    let ints = ints.iter().copied().map(Int);
    patch.record(code, [Bytes(path.text())].into_iter().chain(ints).chain(values));
}

pub(super) fn replay(document: &mut Document, operation: Operation<'_>) -> Option<()> {
    let Operation { code, mut operands } = operation;
    let path = Path::parse(operands.bytes().ok()?).ok()?;
    let (mut ints, mut values) = (Vec::new(), Vec::new());
    for operand in operands {
        match operand {
            Int(int) => ints.push(int),
            Bytes(text) => values.push(Document::parse(text).ok()?),
            _ => return None,
        }
    }
    let edit = match (code, &ints[..], &values[..]) {
        (0, [], [value]) => Edit::Set(value, Condition::Always),
        (1, [], [patch]) => Edit::Merge(patch),
        (2, [], []) => Edit::Delete,
        (3, [], [operand]) => Edit::Calculate(Operator::Add, operand),
        (4, [], [operand]) => Edit::Calculate(Operator::Multiply, operand),
        (5, [], [operand]) => Edit::Calculate(Operator::Power, operand),
        (6, [], []) => Edit::Toggle,
        (7, [], [suffix]) => Edit::AppendString(suffix),
        (8, [], [_, ..]) => Edit::Append(&values),
        (9, &[index], [_, ..]) => Edit::Insert(index, &values),
        (10, &[index], []) => Edit::Pop(index),
        (11, &[start, stop], []) => Edit::Trim(start, stop),
        (12, [], []) => Edit::Clear,
        _ => return None,
    };
    document.edit(&path, edit, &mut Budget::unlimited(), &mut Patch::discarding()).ok().map(drop)
}
