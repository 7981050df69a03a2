//! Allocates a recorder's tables out of its capacity. `room` is the number of bytes still available.

/// Takes up to `bytes` of `room` for as many default values as fit, and no more than `most`.
pub(crate) fn filled<T: Default>(room: &mut usize, bytes: usize, most: usize) -> Box<[T]> {
    let (len, mut values) = (most.min(bytes.min(*room) / size_of::<T>()), Vec::new());
    if values.try_reserve_exact(len).is_ok() {
        values.resize_with(len, T::default);
        *room -= len * size_of::<T>();
    }
    values.into()
}
