//! The runtime as a whole, on tiny models.

mod accelerator;
mod backlog;
mod best_of;
mod cache;
mod clients;
mod conversations;
mod crowding;
mod damage;
mod drafting;
#[cfg(target_os = "linux")]
mod faults;
mod filling;
#[cfg(feature = "grammar")]
mod grammars;
mod heads;
mod in_place;
mod lifecycle;
#[cfg(target_os = "linux")]
mod machine;
mod planning;
mod policies;
mod pressure;
mod recurrent;
mod replay;
mod requests;
mod scheduling;
mod sparsity;
mod sticky;
mod streaming;
mod support;
mod windows;
