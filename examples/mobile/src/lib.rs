//! One conversation in a headless Bevy app, as a phone would hold it. `docs/platforms.md` says how to
//! build it. It has not been run on a phone.
//!
//! On Android it is a whole native activity. Elsewhere, `include/ganglion_chat.h` lets an app in
//! Swift or C drive it.

#[cfg(target_os = "android")]
mod android;
#[cfg(unix)]
mod c_api;
#[cfg(unix)]
mod chat;
