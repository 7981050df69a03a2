//! Models for the Ganglion engine: architectures as data, and the files that it reads.
//!
//! A [`Source`] is a Hugging Face Hub id, a folder of safetensors, a GGUF file or a pack. It is converted
//! once, streaming, into a [`Pack`], whose [`Manifest`] says what the model computes ([`Architecture`]) and
//! where its weights are ([`Layout`]). The manifest is known before any weight is read, so a model that will
//! not fit can be rejected before it is downloaded. A [`GgufFile`] on disk has a manifest too, and runs in
//! place without conversion.
//!
//! ```no_run
//! use ganglion_model::{Cache, Conversion, Source};
//!
//! let source = Source::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let cache = Cache::from_env()?;
//! let pack = match cache.find(&source, None)? {
//!     Some(pack) => pack,
//!     None => {
//!         println!("converting to {} MiB", source.manifest(None)?.weight_bytes() >> 20);
//!         cache.convert(&source, Conversion::default())?
//!     }
//! };
//! println!("{} clusters", pack.manifest().layout.clusters().count());
//! # Ok::<(), ganglion_model::Error>(())
//! ```
//!
//! Downloading needs the cargo feature `hub`. Without it, a hub id works only for a model that
//! `huggingface_hub` has on disk.

mod architecture;
mod bundle;
mod cache;
mod checksum;
mod convert;
mod disk;
mod error;
mod family;
mod hub;
mod in_place;
mod layout;
mod manifest;
mod model_file;
mod output;
mod pack;
mod part;
mod quant;
mod source;
mod validate;
mod weights;

pub use architecture::*;
pub use bundle::{Bundle, BundleRow};
pub use cache::{Cache, CacheEntry, CacheEntryKind, SourceState};
pub use checksum::{Checksum, ScatteredChecksum, checksum, joined_checksum};
pub use convert::{CONVERSION_BYTES, Conversion, Progress, assemble};
pub use error::{Error, Result};
pub use hub::{FoundModel, HubSettings, Tool, ToolFolders};
pub use in_place::{FileMap, GgufFile};
pub use layout::*;
pub use manifest::{Manifest, TextFiles};
pub use model_file::ModelFile;
pub use output::{CONVERSATION_MAGIC, Output, check_distinct};
pub use pack::{Pack, header::PACK_VERSION};
pub use part::Part;
pub use quant::{Quant, UnknownQuant};
pub use source::{
    Source,
    allowance::{ParseLimit, TOKENIZER_FACTOR},
};
pub use weights::{MatrixId, TrainedPredictor, Weights};
