//! The Rust in the manual, as doctests. They are here because a published crate has no `docs/`.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/planning.md")]
#[doc = include_str!("../docs/policies.md")]
#[doc = include_str!("../docs/structured-output.md")]
struct TheManualCompiles;
