//! A Lua 5.1 state behind a safe interface.
//!
//! This goes through mlua's bindings to the C API, because its high-level wrapper costs about
//! 600 ns for a call with three strings, several times the command that the call runs.
//!
//! # Why it is sound
//!
//! Lua reports errors with `longjmp`, which must not cross a Rust frame that owns anything.
//! - While Rust code runs, the allocator never refuses, and [`Stack`] offers only operations that
//!   cannot raise otherwise: raw table access with checked keys, and protected calls. No value has
//!   a finaliser, since scripts cannot make userdata. The memory limit keeps tables below Lua's
//!   "table overflow".
//! - A native function returns its error. The entry points in `callbacks` raise it afterwards,
//!   from a frame that holds only plain values.
//! - Bytecode is never loaded, as Lua does not verify it.
#![allow(unsafe_code)]

mod callbacks;
mod stack;

use std::{
    cell::{Cell, RefCell},
    ffi::c_int,
    ptr::NonNull,
};

use mlua::ffi;

pub(super) use stack::{Handle, Slot, Stack, Value};

use super::{Host, api::State};

/// The most that the memory limit may be: a table of this size is still one that Lua can grow.
const MAX_MEMORY_LIMIT_BYTES: usize = 1 << 30;

/// How much of its thread's stack a script may use, of the 2 MB that Rust gives a thread. Limits on
/// depth do not settle that: calls, decoders and patterns nest in each other, and frames vary by build.
const MAX_THREAD_STACK_BYTES: usize = 1280 * 1024;

/// A function written in Rust that Lua can call.
pub(crate) type Native = fn(&mut Stack) -> Result<Flow, Raise>;

/// How a native function ends.
pub(crate) enum Flow {
    /// With this many results, on top of the stack.
    Return(usize),
    /// By running the library function that it guards, on the same arguments.
    Proceed,
    /// Likewise, with the top of the stack in place of the first argument.
    ProceedWithTop,
}

/// A Lua error on its way out of a native function.
pub(crate) enum Raise {
    /// A string, which gets the caller's position in front.
    Text(String),
    /// Lua's "bad argument #n" message.
    Argument(usize, String),
    /// The value on top of the stack.
    Top,
}

impl Raise {
    pub(super) fn out_of_memory() -> Self {
        "not enough memory".into()
    }
}

impl From<&str> for Raise {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// Why a script may not go on.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// The host said so.
    Stopped,
    /// Native code panicked.
    Broken,
}

/// What callbacks can reach from a bare `lua_State`: it is the allocator's user data.
#[derive(Default)]
pub(crate) struct Context {
    used_bytes: Cell<usize>,
    limit_bytes: Cell<usize>,
    /// Lua code is running, so the allocator may refuse.
    in_lua: Cell<bool>,
    /// Set during [`Vm::enter`], and taken out while in use.
    host: Cell<Option<NonNull<dyn Host>>>,
    ending: Cell<Option<Ending>>,
    native_calls: Cell<u32>,
    /// Where the thread's stack stood when it entered the state.
    entry_address: Cell<usize>,
    /// Where the last uncaught error was raised, as `source:line`.
    error_position: Cell<Option<String>>,
    pub(super) state: RefCell<State>,
}

impl Context {
    /// Lends out the host. There is none while the state is being set up.
    #[inline]
    pub(super) fn with_host<T>(&self, work: impl FnOnce(&mut dyn Host) -> T) -> Option<T> {
        let mut host = self.host.take()?;
        // SAFETY: `Vm::enter` borrows the host for as long as the pointer is set, and taking the
        // pointer out of the cell makes this the only reference.
        let result = work(unsafe { host.as_mut() });
        self.host.set(Some(host));
        Some(result)
    }

    /// Asks the host whether the script must end. Once it must, that holds for the whole run.
    pub(super) fn must_stop(&self) -> bool {
        if self.ending().is_none() && self.with_host(|host| host.must_stop()) == Some(true) {
            self.ending.set(Some(Ending::Stopped));
        }
        self.ending().is_some()
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        self.ending.get()
    }

    pub(super) fn take_error_position(&self) -> Option<String> {
        self.error_position.take()
    }

    pub(super) fn limit_bytes(&self) -> usize {
        self.limit_bytes.get()
    }

    /// Every recursion in native code checks here.
    #[inline]
    pub(super) fn check_nesting(&self) -> Result<(), Raise> {
        let fits = self.entry_address.get().abs_diff(stack_address()) < MAX_THREAD_STACK_BYTES;
        if fits { Ok(()) } else { Err("stack overflow".into()) }
    }

    /// Counts `bytes` that native code holds outside Lua as used, while `work` runs.
    pub(super) fn holding<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        self.used_bytes.update(|used| used + bytes);
        let result = work();
        self.used_bytes.update(|used| used - bytes);
        result
    }

    /// Native code that builds something of unbounded size checks here as it goes, giving the
    /// bytes that it holds outside Lua.
    #[inline]
    pub(super) fn check_memory(&self, own_bytes: usize) -> Result<(), Raise> {
        let fits = self.used_bytes.get() + own_bytes <= self.limit_bytes.get();
        if fits { Ok(()) } else { Err(Raise::out_of_memory()) }
    }
}

#[inline]
fn stack_address() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

pub(super) struct Vm {
    raw: NonNull<ffi::lua_State>,
    /// A leaked box, since Lua holds a pointer to it too.
    context: NonNull<Context>,
}

// SAFETY: a Lua state is tied to no thread, and the context, whose host is set only within
// `enter`, is reachable through this value alone.
unsafe impl Send for Vm {}

impl Vm {
    /// The main thread keeps the error handler at the bottom of its stack.
    const ERROR_HANDLER: c_int = 1;

    /// A state with Lua's base, table, string and math libraries, not yet sandboxed.
    pub(super) fn new() -> Self {
        let context = Context { limit_bytes: MAX_MEMORY_LIMIT_BYTES.into(), ..Context::default() };
        let context = NonNull::from(Box::leak(Box::new(context)));
        // SAFETY: the context outlives the state, and opening a library fails only for lack of
        // memory, which the allocator does not report here.
        let raw = unsafe {
            let raw = ffi::lua_newstate(callbacks::allocate, context.as_ptr().cast());
            let raw = NonNull::new(raw).expect("the allocator does not refuse during set-up");
            for open in
                [ffi::luaopen_base, ffi::luaopen_table, ffi::luaopen_string, ffi::luaopen_math]
            {
                ffi::lua_pushcfunction(raw.as_ptr(), open);
                ffi::lua_call(raw.as_ptr(), 0, 0);
            }
            ffi::lua_pushcfunction(raw.as_ptr(), callbacks::note_error_position);
            callbacks::arm_hook(raw.as_ptr(), false);
            raw
        };
        Self { raw, context }
    }

    fn context(&self) -> &Context {
        // SAFETY: it lives until `drop`, and is only ever shared.
        unsafe { self.context.as_ref() }
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.context().used_bytes.get()
    }

    pub(super) fn set_memory_limit(&mut self, bytes: usize) {
        self.context().limit_bytes.set(bytes.min(MAX_MEMORY_LIMIT_BYTES));
    }

    /// An empty stack, for work that runs no client's code.
    pub(super) fn stack(&mut self) -> Stack<'_> {
        self.context().entry_address.set(stack_address());
        // SAFETY: `&mut self` excludes every other stack, and no Lua code is running.
        unsafe {
            ffi::lua_settop(self.raw.as_ptr(), Self::ERROR_HANDLER);
            Stack::new(self.raw.as_ptr(), self.context(), false)
        }
    }

    /// An empty stack, with `host` answering the calls of whatever runs on it.
    #[inline]
    pub(super) fn enter<T>(
        &mut self,
        host: &mut dyn Host,
        work: impl FnOnce(&mut Stack) -> T,
    ) -> T {
        struct Leave<'a>(&'a Context);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.host.set(None);
                self.0.ending.set(None);
            }
        }
        let mut stack = self.stack();
        let leave = Leave(stack.context);
        // SAFETY: only the lifetime changes, and `leave` removes the pointer before it ends.
        let host =
            unsafe { std::mem::transmute::<&mut dyn Host, NonNull<dyn Host + 'static>>(host) };
        leave.0.host.set(Some(host));
        work(&mut stack)
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // SAFETY: nothing uses either after this, and the state goes first.
        unsafe {
            ffi::lua_close(self.raw.as_ptr());
            drop(Box::from_raw(self.context.as_ptr()));
        }
    }
}
