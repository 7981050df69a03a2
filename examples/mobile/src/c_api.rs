//! The functions of `include/ganglion_chat.h`, which has their contracts.
//!
//! Exporting them unmangled is sound because nothing else in a program has the prefix
//! `ganglion_chat_`, and the header declares each as it is here.

#![expect(unsafe_code, reason = "C passes pointers")]

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_void},
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
};

use bevy_ganglion::{Bytes, ModelSource};

use crate::chat::{Chat, Output};

type Listener = unsafe extern "C" fn(*mut c_void, kind: c_int, text: *const u8, len: usize);

/// # Safety
///
/// `descriptor` is negative or open, and `file` is null or a C string, throughout the call.
#[unsafe(no_mangle)]
unsafe extern "C" fn ganglion_chat_open(
    descriptor: c_int,
    offset: u64,
    len: u64,
    budget: u64,
    file: *const c_char,
) -> Option<Box<Chat>> {
    if descriptor < 0 || file.is_null() {
        return None;
    }
    // SAFETY: The caller keeps the descriptor open and the string alive during this call.
    let (descriptor, file) = unsafe { (BorrowedFd::borrow_raw(descriptor), CStr::from_ptr(file)) };
    let pack = ModelSource::embedded(descriptor.try_clone_to_owned().ok()?.into(), offset, len);
    Some(Box::new(Chat::open(pack, Bytes(budget), OsStr::from_bytes(file.to_bytes()).into())))
}

/// # Safety
///
/// `text` is null or a C string, throughout the call.
#[unsafe(no_mangle)]
unsafe extern "C" fn ganglion_chat_say(chat: Option<&mut Chat>, text: *const c_char) {
    if let Some(chat) = chat.filter(|_| !text.is_null()) {
        // SAFETY: The caller keeps the string alive during this call.
        chat.say(&unsafe { CStr::from_ptr(text) }.to_string_lossy());
    }
}

/// # Safety
///
/// `chat` is null, or open and in use on no other thread. `listener` may be called with `context`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ganglion_chat_update(
    chat: *mut Chat,
    listener: Option<Listener>,
    context: *mut c_void,
) {
    // SAFETY: The chat is open. Its borrow ends here, so the listener may call in again.
    let outputs = unsafe { chat.as_mut() }.map(Chat::update).unwrap_or_default();
    let Some(listener) = listener else { return };
    for output in &outputs {
        let (kind, text) = match output {
            Output::Text(text) => (0, text.as_str()),
            Output::Finished => (1, ""),
            Output::Error(error) => (2, error.as_str()),
        };
        // SAFETY: The caller vouches for its listener, and the text outlives the call.
        unsafe { listener(context, kind, text.as_ptr(), text.len()) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn ganglion_chat_set_memory(chat: Option<&mut Chat>, budget: u64) {
    if let Some(chat) = chat {
        chat.set_memory(Bytes(budget));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ganglion_chat_enter_background(chat: Option<&mut Chat>) {
    if let Some(chat) = chat {
        chat.enter_background();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ganglion_chat_enter_foreground(chat: Option<&mut Chat>) {
    if let Some(chat) = chat {
        chat.enter_foreground();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ganglion_chat_close(chat: Option<Box<Chat>>) {
    drop(chat);
}
