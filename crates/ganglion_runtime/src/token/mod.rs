//! The systems of the [`Token`](crate::Token) schedule, a module for each stage.

pub(crate) mod admit;
pub(crate) mod backlog;
pub(crate) mod batch;
pub(crate) mod best_of;
pub(crate) mod draft;
pub(crate) mod embed;
pub(crate) mod grammar;
pub(crate) mod layers;
pub(crate) mod logits;
pub(crate) mod make_room;
pub(crate) mod pressure;
pub(crate) mod reserve;
pub(crate) mod reuse;
pub(crate) mod sample;
pub(crate) mod snapshots;
