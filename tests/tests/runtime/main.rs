//! The runtime as a whole, on tiny models.

mod accelerator;
mod backlog;
mod best_of;
mod cache;
mod conversations;
mod drafting;
mod lifecycle;
mod planning;
mod policies;
mod recurrent;
mod replay;
mod requests;
mod scheduling;
mod sparsity;
