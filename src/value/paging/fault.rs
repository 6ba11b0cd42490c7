//! What happens to a command that reaches a node which is not in memory.
//!
//! Mostly the kernel has it, and it is read on the spot. Otherwise, while the command has changed
//! nothing, the command is unwound to [`catch`], whose caller has the node read elsewhere and runs
//! the command again. A node that cannot be read unwinds the command too. So handlers know nothing
//! of pages, and a type only has to reach all the nodes that one change needs before it makes it.

use std::{
    any::Any,
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use super::Extent;
use crate::base::Error;

pub(crate) enum Fault {
    /// The device would have to be waited for.
    Miss(Extent),
    Failed(Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// The command can be run again.
    Unchanged,
    /// A value has changed, and its patch does not say so yet.
    Unrecorded,
    Recorded,
}

thread_local! {
    static PROGRESS: Cell<Progress> = const { Cell::new(Progress::Recorded) };
    static GROWTH: Cell<usize> = const { Cell::new(0) };
}

/// Runs `work`. It ends in a [`Fault::Miss`] only if it `may_wait`.
#[inline(always)]
pub(crate) fn catch<R>(may_wait: bool, work: impl FnOnce() -> R) -> Result<R, Fault> {
    PROGRESS.set(if may_wait { Progress::Unchanged } else { Progress::Recorded });
    let outcome = catch_unwind(AssertUnwindSafe(work));
    PROGRESS.set(Progress::Recorded);
    outcome.map_err(into_fault)
}

#[cold]
fn into_fault(panic: Box<dyn Any + Send>) -> Fault {
    *panic.downcast().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `work` on a thread that may wait for the device.
pub(crate) fn blocking<R>(work: impl FnOnce() -> R) -> Result<R, Error> {
    catch(false, work).map_err(|fault| match fault {
        Fault::Failed(error) => error,
        Fault::Miss(_) => unreachable!("it was allowed to block"),
    })
}

/// Ends a walk through a value early, as a node that cannot be read would.
pub(crate) fn fail(error: Error) -> ! {
    raise(Fault::Failed(error))
}

#[cold]
pub(super) fn raise(fault: Fault) -> ! {
    resume_unwind(Box::new(fault))
}

pub(super) fn may_block() -> bool {
    PROGRESS.get() != Progress::Unchanged
}

#[inline(always)]
pub(in crate::value) fn note_unrecorded_change() {
    PROGRESS.set(Progress::Unrecorded);
}

#[inline(always)]
pub(crate) fn note_recorded_change() {
    PROGRESS.set(Progress::Recorded);
}

/// After an unwinding: whether the patch fails to say all that became of the value.
pub(crate) fn has_unrecorded_change() -> bool {
    PROGRESS.get() == Progress::Unrecorded
}

pub(crate) fn note_growth(bytes: usize) {
    GROWTH.set(GROWTH.get().saturating_add(bytes));
}

/// The memory that this thread has taken for nodes since it last made room for them.
#[inline(always)]
pub(crate) fn growth() -> usize {
    GROWTH.get()
}

/// The growth, if it is so much that a command or transaction must make room before it goes on. A
/// byte of it stays, so that the engine still looks afterwards.
#[inline(always)]
pub(crate) fn take_excess_growth() -> Option<usize> {
    const MAX_GROWTH_BYTES: usize = 1 << 20;
    (GROWTH.get() > MAX_GROWTH_BYTES).then(|| GROWTH.replace(1))
}

pub(crate) fn forget_growth() {
    GROWTH.set(0);
}
