//! JSON Merge Patch (RFC 7396), as splices that leave the untouched members where they are.

use super::{Budget, Node, Result, Type, splice::Splice};

/// Adds the splices that merge `patch` into `target`, in no order.
pub(super) fn merge<'a>(
    target: Node<'_>,
    patch: Node<'a>,
    splices: &mut Vec<Splice<'a>>,
    budget: &mut Budget,
) -> Result<()> {
    if target.kind() != Type::Object || patch.kind() != Type::Object {
        let mut text = Vec::new();
        write_without_nulls(patch, &mut text);
        budget.spend(patch.text().len())?;
        splices.push(Splice::new(target.span(), text));
        return Ok(());
    }
    let (member, mut removed, mut added) = (target.members(patch.len()), Vec::new(), Vec::new());
    budget.spend(target.search_bytes())?;
    for change in patch.children() {
        budget.visit(change)?;
        match (member(change.name()), change.kind()) {
            (Some(old), Type::Null) => removed.push(old.span_with_name()),
            (Some(old), _) => merge(old, change, splices, budget)?,
            (None, Type::Null) => {}
            (None, _) => write_member(change, b',', &mut added),
        }
    }
    let end = target.span().end - 1;
    if !added.is_empty() && removed.len() == target.len() {
        splices.push(Splice::new(target.span().start + 1..end, added.split_off(1)));
        return Ok(());
    }
    removed.sort_unstable_by_key(|span| span.start);
    splices.extend(Splice::removals(target.document_text(), removed.into_iter()));
    splices.extend((!added.is_empty()).then(|| Splice::new(end..end, added)));
    Ok(())
}

/// What `patch` makes of a value that is not an object.
fn write_without_nulls(patch: Node<'_>, out: &mut Vec<u8>) {
    if patch.kind() != Type::Object {
        return out.extend_from_slice(patch.text());
    }
    let mut before = b'{';
    for member in patch.children().filter(|member| member.kind() != Type::Null) {
        write_member(member, std::mem::replace(&mut before, b','), out);
    }
    out.extend_from_slice(if before == b'{' { b"{}" } else { b"}" });
}

fn write_member(member: Node<'_>, before: u8, out: &mut Vec<u8>) {
    out.push(before);
    out.extend_from_slice(member.name());
    out.push(b':');
    write_without_nulls(member, out);
}
