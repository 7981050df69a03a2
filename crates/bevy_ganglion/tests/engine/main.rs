//! The engine as a program uses it, on the tiny models in `assets/`.

mod building;
mod generating;
mod support;
