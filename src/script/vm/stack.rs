//! Checked access to the Lua stack of one native call.
//!
//! A call's arguments cannot be popped, so strings among them may be borrowed for the whole call.
//! Any other value is borrowed only until the stack next changes. Misuse panics.

use std::{
    ffi::{CStr, c_int, c_void},
    ptr,
};

use mlua::ffi::{self, lua_State};

use super::{Context, Native, Raise, Vm, callbacks};

/// A place on the stack, counted from 1. A native function's arguments come first.
pub(crate) type Slot = usize;

/// A Lua value kept alive for Rust, until it is released.
pub(crate) struct Handle(c_int);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Value<'a> {
    Nil,
    Bool(bool),
    Number(f64),
    Bytes(&'a [u8]),
    Table,
    Function,
    /// The only userdata that scripts can get: `cjson.null`.
    Null,
    Thread,
}

pub(crate) struct Stack<'a> {
    raw: *mut lua_State,
    pub(crate) context: &'a Context,
    /// The slots up to here are the arguments.
    floor: usize,
    /// The slots up to here cannot be popped.
    pinned: usize,
    height: usize,
    /// The slots that Lua has set aside.
    capacity: usize,
    /// Otherwise this is the bottom of the main thread, where no function is running.
    is_native_call: bool,
}

impl<'a> Stack<'a> {
    /// # Safety
    /// `raw` is the running thread of the state that `context` belongs to, with `LUA_MINSTACK` free
    /// slots or one fewer. For `'a`, only this value touches its current frame.
    #[inline]
    pub(super) unsafe fn new(
        raw: *mut lua_State,
        context: &'a Context,
        is_native_call: bool,
    ) -> Self {
        // SAFETY: the caller's promise.
        let floor = unsafe { ffi::lua_gettop(raw) } as usize;
        // Some operations use a slot or two of their own.
        let capacity = floor + ffi::LUA_MINSTACK as usize - 4;
        Self { raw, context, floor, pinned: floor, height: floor, capacity, is_native_call }
    }

    /// The slot of the top value.
    #[inline]
    pub(crate) fn height(&self) -> Slot {
        self.height
    }

    #[inline]
    pub(crate) fn arg_count(&self) -> usize {
        self.floor
    }

    #[inline]
    pub(crate) fn pushed(&self) -> usize {
        self.height - self.pinned
    }

    /// Makes room for one more level of recursion, and `slots` more values. There is room for 16 from the start.
    #[inline]
    pub(crate) fn reserve(&mut self, slots: u8) -> Result<(), Raise> {
        self.context.check_nesting()?;
        if self.height + usize::from(slots) > self.capacity {
            // SAFETY: it fails by its result, or for lack of memory.
            if unsafe { ffi::lua_checkstack(self.raw, c_int::from(slots) + 4) } == 0 {
                return Err("stack overflow (too many results)".into());
            }
            self.capacity = self.height + usize::from(slots);
        }
        Ok(())
    }

    /// Accounts for an operation that is about to pop and then push values.
    #[inline]
    fn change(&mut self, pops: usize, pushes: usize) -> *mut lua_State {
        assert!(pops <= self.pushed() && self.height - pops + pushes <= self.capacity);
        self.height = self.height - pops + pushes;
        self.raw
    }

    #[inline]
    fn index(&self, slot: Slot) -> c_int {
        assert!((1..=self.height).contains(&slot));
        slot as c_int
    }

    #[inline]
    fn table_index(&self, slot: Slot) -> c_int {
        let index = self.index(slot);
        // SAFETY: the index is valid.
        assert!(unsafe { ffi::lua_type(self.raw, index) } == ffi::LUA_TTABLE);
        index
    }

    /// # Safety
    /// The value stays in its slot for `'v`.
    #[inline]
    unsafe fn read<'v>(&self, slot: Slot) -> Value<'v> {
        let index = self.index(slot);
        // SAFETY: the index is valid, each accessor matches the type, and strings never move.
        unsafe {
            match ffi::lua_type(self.raw, index) {
                ffi::LUA_TSTRING => {
                    let mut length = 0;
                    let start = ffi::lua_tolstring(self.raw, index, &mut length);
                    Value::Bytes(std::slice::from_raw_parts(start.cast(), length))
                }
                ffi::LUA_TNUMBER => Value::Number(ffi::lua_tonumber(self.raw, index)),
                ffi::LUA_TNIL => Value::Nil,
                ffi::LUA_TBOOLEAN => Value::Bool(ffi::lua_toboolean(self.raw, index) != 0),
                ffi::LUA_TTABLE => Value::Table,
                ffi::LUA_TFUNCTION => Value::Function,
                ffi::LUA_TTHREAD => Value::Thread,
                _ => Value::Null,
            }
        }
    }

    /// The argument with this number, or nil if there are fewer.
    #[inline]
    pub(crate) fn arg(&self, number: Slot) -> Value<'a> {
        // SAFETY: nothing changes a slot up to the floor.
        if number <= self.floor { unsafe { self.read(number) } } else { Value::Nil }
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> Value<'_> {
        // SAFETY: changing the stack takes `&mut self`.
        unsafe { self.read(slot) }
    }

    #[inline]
    pub(crate) fn top(&self) -> Value<'_> {
        self.get(self.height)
    }

    /// The number that Lua's arithmetic would make of a value.
    pub(crate) fn coerce_number(&self, slot: Slot) -> Option<f64> {
        let index = self.index(slot);
        // SAFETY: the index is valid, and neither call changes the value.
        unsafe {
            (ffi::lua_isnumber(self.raw, index) != 0).then(|| ffi::lua_tonumber(self.raw, index))
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self, count: usize) {
        // SAFETY: here and below, `change` has checked that the values to pop exist and that those
        // to push fit, indexes are checked, and the parent module says why nothing raises.
        unsafe { ffi::lua_settop(self.change(count, 0), self.height as c_int) }
    }

    #[inline]
    pub(crate) fn push_nil(&mut self) {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_pushnil(self.change(0, 1)) }
    }

    pub(crate) fn push_null(&mut self) {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_pushlightuserdata(self.change(0, 1), ptr::null_mut()) }
    }

    #[inline]
    pub(crate) fn push_bool(&mut self, value: bool) {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_pushboolean(self.change(0, 1), value.into()) }
    }

    #[inline]
    pub(crate) fn push_number(&mut self, value: f64) {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_pushnumber(self.change(0, 1), value) }
    }

    #[inline]
    pub(crate) fn push_bytes(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        let start = if bytes.is_empty() { c"".as_ptr() } else { bytes.as_ptr().cast() };
        // SAFETY: see `pop`. Lua copies the bytes.
        unsafe { ffi::lua_pushlstring_(self.change(0, 1), start, bytes.len()) }
    }

    /// Pushes a new table with room for `items` array elements and `fields` others.
    #[inline]
    pub(crate) fn push_table(&mut self, items: usize, fields: u8) -> Slot {
        const MAX_PREALLOCATED_ITEMS: usize = 1 << 16;
        let items = items.min(MAX_PREALLOCATED_ITEMS) as c_int;
        // SAFETY: see `pop`.
        unsafe { ffi::lua_createtable(self.change(0, 1), items, fields.into()) };
        self.height
    }

    #[inline]
    pub(crate) fn push_copy(&mut self, slot: Slot) {
        let index = self.index(slot);
        // SAFETY: see `pop`.
        unsafe { ffi::lua_pushvalue(self.change(0, 1), index) }
    }

    /// Moves the top value under the `count` values below it.
    pub(crate) fn sink_top(&mut self, count: usize) {
        // SAFETY: see `pop`.
        unsafe {
            ffi::lua_insert(self.change(count + 1, count + 1), (self.height - count) as c_int)
        }
    }

    /// Pushes `table[index]`. Like all table access here, it ignores metatables.
    #[inline]
    pub(crate) fn push_item(&mut self, table: Slot, index: usize) -> Value<'_> {
        let table = self.table_index(table);
        // SAFETY: see `pop`.
        unsafe { ffi::lua_rawgeti_(self.change(0, 1), table, index as c_int) };
        self.top()
    }

    /// Replaces the key on top with its value in `table`.
    #[inline]
    pub(crate) fn look_up(&mut self, table: Slot) -> Value<'_> {
        let table = self.table_index(table);
        // SAFETY: see `pop`.
        unsafe { ffi::lua_rawget_(self.change(1, 1), table) };
        self.top()
    }

    /// Pops a value into `table[index]`.
    #[inline]
    pub(crate) fn set_item(&mut self, table: Slot, index: usize) {
        let table = self.table_index(table);
        // SAFETY: see `pop`.
        unsafe { ffi::lua_rawseti_(self.change(1, 0), table, index as c_int) }
    }

    /// Pops a value, and the key under it, into `table`.
    #[inline]
    pub(crate) fn set_entry(&mut self, table: Slot) -> Result<(), Raise> {
        let table = self.table_index(table);
        match self.get(self.height - 1) {
            Value::Nil => return Err("table index is nil".into()),
            Value::Number(key) if key.is_nan() => return Err("table index is NaN".into()),
            // SAFETY: see `pop`. Only the two keys above make Lua raise.
            _ => unsafe { ffi::lua_rawset(self.change(2, 0), table) },
        }
        Ok(())
    }

    /// Pops a value into `table[name]`.
    #[inline]
    pub(crate) fn set_field(&mut self, table: Slot, name: &str) {
        let table = self.table_index(table);
        self.push_bytes(name);
        let raw = self.change(2, 0);
        // SAFETY: see `pop`.
        unsafe {
            ffi::lua_insert(raw, -2);
            ffi::lua_rawset(raw, table);
        }
    }

    /// Visits each entry of `table`, giving the slot of the key. The value is in the next slot.
    /// `visit` may leave values on the stack. It must not add keys to this table.
    pub(crate) fn for_each<E>(
        &mut self,
        table: Slot,
        mut visit: impl FnMut(&mut Self, Slot) -> Result<(), E>,
    ) -> Result<(), E> {
        let table = self.table_index(table);
        let (outer_pin, key) = (self.pinned, self.height + 1);
        self.push_nil();
        // SAFETY: see `pop`. `lua_next` raises only for a key that is not in the table. This one
        // came from it and was pinned since, and only adding keys makes a table forget one.
        while unsafe { ffi::lua_next(self.change(1, 2), table) } != 0 {
            self.pinned = key;
            let outcome = visit(self, key);
            self.pinned = outer_pin;
            self.pop(self.height - key + usize::from(outcome.is_err()));
            outcome?;
        }
        self.height = key - 1;
        Ok(())
    }

    /// Pushes the metatable of a value, if it has one.
    #[inline]
    pub(crate) fn push_metatable(&mut self, slot: Slot) -> bool {
        let index = self.index(slot);
        // SAFETY: see `pop`.
        let found = unsafe { ffi::lua_getmetatable(self.change(0, 1), index) } != 0;
        self.height -= usize::from(!found);
        found
    }

    /// Pops a table and makes it the metatable of `table`.
    pub(crate) fn set_metatable(&mut self, table: Slot) {
        let (table, _) = (self.table_index(table), self.table_index(self.height));
        // SAFETY: see `pop`.
        unsafe { ffi::lua_setmetatable(self.change(1, 0), table) };
    }

    /// Pops a value and keeps it alive.
    pub(crate) fn keep(&mut self) -> Handle {
        // SAFETY: see `pop`.
        Handle(unsafe { ffi::luaL_ref(self.change(1, 0), ffi::LUA_REGISTRYINDEX) })
    }

    pub(crate) fn release(&mut self, handle: Handle) {
        // SAFETY: see `pop`.
        unsafe { ffi::luaL_unref(self.raw, ffi::LUA_REGISTRYINDEX, handle.0) }
    }

    #[inline]
    pub(crate) fn push_kept(&mut self, handle: &Handle) -> Slot {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_rawgeti_(self.change(0, 1), ffi::LUA_REGISTRYINDEX, handle.0) };
        self.height
    }

    pub(crate) fn push_globals(&mut self) -> Slot {
        self.push_pseudo(ffi::LUA_GLOBALSINDEX)
    }

    /// Pushes Lua's registry, which scripts cannot reach. Its integer keys belong to `keep`.
    pub(crate) fn push_registry(&mut self) -> Slot {
        self.push_pseudo(ffi::LUA_REGISTRYINDEX)
    }

    fn push_pseudo(&mut self, index: c_int) -> Slot {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_pushvalue(self.change(0, 1), index) };
        self.height
    }

    pub(crate) fn push_native(&mut self, native: Native) {
        self.push_nil();
        self.bind_native(native);
    }

    /// Replaces the top value with a function that can get it back with `push_bound`.
    pub(crate) fn bind_native(&mut self, native: Native) {
        self.push_closure(native, None);
    }

    /// Replaces the library function on top with one that runs `guard` before it.
    pub(crate) fn guard_with(&mut self, guard: Native) {
        let guarded = self.index(self.height);
        // SAFETY: see `pop`. No function in Lua's libraries that is guarded has a second upvalue.
        let function = unsafe {
            let raw = self.change(1, 1);
            let function = ffi::lua_tocfunction(raw, guarded).expect("a library function");
            if ffi::lua_getupvalue(raw, guarded, 1).is_null() {
                ffi::lua_pushnil(raw);
            }
            ffi::lua_replace(raw, guarded);
            function
        };
        self.push_closure(guard, Some(function));
    }

    fn push_closure(&mut self, native: Native, guarded: Option<ffi::lua_CFunction>) {
        let raw = self.change(1, 1);
        // SAFETY: see `pop`. The upvalues are in the order that `callbacks` names.
        unsafe {
            ffi::lua_pushlightuserdata(raw, native as *mut c_void);
            match guarded {
                Some(function) => ffi::lua_pushcfunction(raw, function),
                None => ffi::lua_pushnil(raw),
            }
            ffi::lua_pushcclosure(raw, callbacks::enter_native, 3);
        }
    }

    /// In a native function, pushes the value that it was bound to.
    pub(crate) fn push_bound(&mut self) -> Slot {
        assert!(self.is_native_call);
        self.push_pseudo(callbacks::BOUND_VALUE)
    }

    /// Pushes the function that `source` compiles to, or else the error message.
    pub(crate) fn compile(&mut self, source: &[u8], name: &CStr) -> bool {
        if source.first() == ffi::LUA_SIGNATURE.first() {
            let name = name.to_string_lossy();
            self.push_bytes(format!("{}:1: unexpected symbol near 'char(27)'", &name[1..]));
            return false;
        }
        let raw = self.change(0, 1);
        // SAFETY: see `pop`. The parser runs protected.
        self.in_lua(|| unsafe {
            ffi::luaL_loadbuffer(raw, source.as_ptr().cast(), source.len(), name.as_ptr())
        })
    }

    /// Calls the function under `arguments` values, and leaves its first result or its error.
    pub(crate) fn call(&mut self, arguments: usize) -> bool {
        let raw = self.change(arguments + 1, 1);
        // SAFETY: see `pop`. The call is protected.
        self.in_lua(|| unsafe { ffi::lua_pcall(raw, arguments as c_int, 1, 0) })
    }

    /// Like `call`, on a stack from [`Vm::enter`], and notes where an error was raised.
    #[inline]
    pub(crate) fn call_script(&mut self, arguments: usize) -> bool {
        assert!(!self.is_native_call);
        self.context.error_position.set(None);
        let raw = self.change(arguments + 1, 1);
        // SAFETY: see `pop`. The call is protected, and the handler is in its place.
        self.in_lua(|| unsafe { ffi::lua_pcall(raw, arguments as c_int, 1, Vm::ERROR_HANDLER) })
    }

    #[inline]
    fn in_lua(&self, protected: impl FnOnce() -> c_int) -> bool {
        self.context.in_lua.set(true);
        let status = protected();
        self.context.in_lua.set(false);
        status == ffi::LUA_OK
    }

    pub(crate) fn collect_garbage(&mut self) {
        // SAFETY: see `pop`.
        unsafe { ffi::lua_gc(self.raw, ffi::LUA_GCCOLLECT, 0) };
    }
}
