//! `redis.register_function`, which a library calls while it is being loaded.

use super::{
    api::{Alias, fail},
    header::{Flags, checked_name},
    vm::{Flow, Handle, Raise, Slot, Stack, Value},
};

pub(crate) struct Registration {
    pub(crate) name: String,
    pub(crate) description: Option<Vec<u8>>,
    pub(crate) flags: Flags,
    pub(super) callback: Handle,
}

/// What the arguments say, apart from the callback, which is left on top of the stack.
#[derive(Default)]
struct Declaration {
    name: Option<Vec<u8>>,
    description: Option<Vec<u8>>,
    flags: Flags,
}

pub(super) fn register_function(stack: &mut Stack) -> Result<Flow, Raise> {
    register(stack).map_err(|reason| {
        let function = format!("{}.register_function", Alias::of_call(stack).name());
        fail(stack, &reason.replace("{}", &function))
    })?;
    Ok(Flow::Return(0))
}

/// In an error, `{}` stands for this function's name.
fn register(stack: &mut Stack) -> Result<(), &'static str> {
    let mut state = stack.context.state.borrow_mut();
    let registrations =
        state.registrations.as_mut().ok_or("{} can only be called on FUNCTION LOAD command")?;
    let declaration = match (stack.arg_count(), stack.arg(1)) {
        (1, Value::Table) => named_arguments(stack)?,
        (1, _) => {
            return Err(
                "calling {} with a single argument is only applicable to Lua table (representing named arguments).",
            );
        }
        (2, name) => {
            let name = name.text().ok_or("first argument to {} must be a string")?;
            if stack.arg(2) != Value::Function {
                return Err("second argument to {} must be a function");
            }
            stack.push_copy(2);
            Declaration { name: Some(name.into()), ..Declaration::default() }
        }
        _ => return Err("wrong number of arguments to {}"),
    };
    let name = declaration.name.ok_or("{} must get a function name argument")?;
    if stack.top() != Value::Function {
        return Err("{} must get a callback argument");
    }
    let name = checked_name(&name)?;
    if registrations.contains_key(&name.to_ascii_lowercase()) {
        return Err("Function already exists in the library");
    }
    let description = declaration.description;
    if name.len() + description.as_ref().map_or(0, Vec::len) > MAX_LABEL_BYTES {
        return Err("the name and description given to {} are longer than 16 KB");
    }
    registrations.insert(
        name.to_ascii_lowercase(),
        Registration { name, description, flags: declaration.flags, callback: stack.keep() },
    );
    Ok(())
}

/// These are copied out of Lua, where the memory limit no longer sees them.
const MAX_LABEL_BYTES: usize = 16 * 1024;

fn named_arguments(stack: &mut Stack) -> Result<Declaration, &'static str> {
    let mut declaration = Declaration::default();
    let callback_holder = stack.push_table(1, 0);
    stack.for_each(1, |stack, key| {
        let name = stack.get(key).text().ok_or("named argument key given to {} is not a string")?;
        let value = stack.get(key + 1);
        let text = |complaint| value.text().map(|text| Some(text.into())).ok_or(complaint);
        match (&name.to_ascii_lowercase()[..], value) {
            (b"function_name", _) => {
                declaration.name = text("function_name argument given to {} must be a string")?
            }
            (b"description", _) => {
                declaration.description = text("description argument given to {} must be a string")?
            }
            (b"callback", Value::Function) => stack.set_item(callback_holder, 1),
            (b"callback", _) => return Err("callback argument given to {} must be a function"),
            (b"flags", Value::Table) => {
                declaration.flags = flags(stack, key + 1).ok_or("unknown flag given")?
            }
            (b"flags", _) => {
                return Err("flags argument to {} must be a table representing function flags");
            }
            _ => return Err("unknown argument given to {}"),
        }
        Ok(())
    })?;
    stack.push_item(callback_holder, 1);
    Ok(declaration)
}

fn flags(stack: &mut Stack, list: Slot) -> Option<Flags> {
    let mut flags = Flags::empty();
    for index in 1.. {
        match stack.push_item(list, index) {
            Value::Nil => break,
            name => flags |= Flags::named(&name.text()?)?,
        }
        stack.pop(1);
    }
    Some(flags)
}
