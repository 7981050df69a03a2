//! The systems of the [`Layer`](crate::Layer) schedule, a module for each stage.

pub(crate) mod attention;
pub(crate) mod dense_compute;
pub(crate) mod dispatch;
pub(crate) mod fetch;
pub(crate) mod lookup;
pub(crate) mod merge;
pub(crate) mod predict;
pub(crate) mod prefetch;
pub(crate) mod recurrent;
pub(crate) mod retain;
pub(crate) mod shared;
pub(crate) mod sparse_compute;
