//! Binds positional and keyword arguments as Python does. `minijinja` often accepts only one of the
//! two forms.

use minijinja::value::{ArgType, Kwargs, from_args};
use minijinja::{Error, ErrorKind, Value};

/// The value of each of the parameters `names`, which is undefined if it was not given.
pub(super) fn bind<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (placed, named) = match args.split_last() {
        Some((last, placed)) if last.is_kwargs() => (placed, Kwargs::try_from(last.clone())?),
        _ => (args, no_names()),
    };
    if placed.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut values = [const { Value::UNDEFINED }; N];
    values[..placed.len()].clone_from_slice(placed);
    for (value, name) in values.iter_mut().zip(names).filter(|(_, name)| named.has(name)) {
        *value = named.get(name)?;
    }
    named.assert_all_used()?;
    Ok(values)
}

pub(super) fn no_names() -> Kwargs {
    std::iter::empty::<(&str, Value)>().collect()
}

/// An argument as a Rust type. As an `Option`, it is `None` if it is none or was not given.
pub(super) fn typed<'a, T: ArgType<'a, Output = T>>(value: &'a Value) -> Result<T, Error> {
    Ok(from_args::<(T,)>(std::slice::from_ref(value))?.0)
}
