//! Run a language model that is larger than the memory you can give it.
//!
//! An [`Engine`] keeps a model's weights on flash and reads the ones that each token needs, inside a
//! memory budget. It works on threads of its own, and uses no CPU while it has nothing to do.
//!
//! ```no_run
//! use bevy_ganglion::prelude::*;
//!
//! let engine = Engine::builder("granite.pack").memory(Bytes::mib(384)).build()?;
//! for piece in engine.generate(Request::user("Why is the sky blue?"))? {
//!     print!("{}", piece?.text());
//! }
//! # Ok::<(), bevy_ganglion::Error>(())
//! ```
//!
//! In a Bevy app, add [`GanglionPlugin`]. Each [`Conversation`] is then an entity, which takes
//! [`Prompt`]s and gives [`ReplyText`]s without ever blocking a frame.
//!
//! What is kept in memory and read ahead is up to a [`Policy`] of ordinary systems, which you can
//! replace, and [replay](Recording::replay) over a recorded run.
//!
//! The budget changes the speed, never the answer. Nothing here prints, exits or installs a global.
//!
//! The feature `hub` lets a model be downloaded by its Hugging Face id. Without it the crate needs
//! no C compiler and no network stack. The feature `onnx` lets an NPU take part: see [`Dense`].
//! The feature `grammar` makes replies follow a JSON schema or a [`Grammar`].

mod budget;
mod builder;
mod calibration;
mod cancel;
mod candidate;
mod compiler;
mod conversation;
mod demand;
mod dense;
mod device;
mod engine;
mod error;
mod grammar;
mod info;
mod laboratory;
mod lifecycle;
mod pace;
mod packing;
mod planning;
mod plugin;
mod prepared;
mod progress;
mod prompt_bytes;
mod replay;
mod reply;
mod request;
mod saved;
mod scores;
mod source;
mod stream;
mod thread;
mod tokenizer;
mod trace;
mod trial;
mod tuning;
mod updates;
mod usage;

pub use builder::{EngineBuilder, KvCacheFormat};
pub use cancel::Cancel;
pub use candidate::Candidate;
pub use conversation::{Conversation, Turn};
pub use dense::Dense;
pub use device::Device;
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use ganglion_model::{Quant, UnknownQuant};
pub use ganglion_plan::{Bottleneck, Budget, Bytes, Forecast, ParseSizeError};
pub use ganglion_runtime::{
    Firing, Guesses, Heat, Layer, LayerSet, Misses, NeuronCluster, Pass, Placement, Policy,
    PolicyApp, Prediction, Reading, Split, Stage, Token, TokenSet, UnknownPolicy,
};
#[doc(hidden)]
pub use ganglion_runtime::{Observation, Observer};
pub use ganglion_text::{Chat, Logprobs, Message, Sampling, ToolCall, ToolChoice};
pub use grammar::Grammar;
pub use info::{MemoryNeeds, ModelInfo, Sparsity};
pub use pace::Priority;
pub use planning::{MemoryUse, Plan, PlanReport};
pub use plugin::*;
pub use prepared::PreparedEngine;
pub use progress::{ConversionStage, Progress};
pub use replay::{Recording, Replay};
pub use reply::{Completion, FinishReason, Piece, Reply};
pub use request::Request;
pub use saved::{Restored, RestoredCache};
pub use scores::{Logits, Scores};
pub use source::ModelSource;
pub use stream::ReplyStream;
pub use tokenizer::{EncodedChat, Tokenizer};
pub use trace::Trace;
#[doc(hidden)]
pub use tuning::Tuning;
pub use usage::Usage;

/// What most programs need.
///
/// It can be used beside Bevy's preludes: the few names that it shares with them are Bevy's own,
/// for writing a policy. That is why a [`Message`] is spelt [`Turn`].
pub mod prelude {
    pub use bevy_app::App;
    pub use bevy_ecs::prelude::{Entity, Local, Query, Res, ResMut};

    pub use crate::{
        Budget, BudgetChanged, Bytes, Chat, Conversation, ConversationRestored, ConversationSaved,
        Device, Engine, FinishReason, Ganglion, GanglionPlugin, GanglionSystems, Grammar, Guesses,
        Heat, Misses, ModelFailed, ModelLoaded, ModelState, NeuronCluster, Pass, Placement, Policy,
        PolicyApp, Prediction, Priority, Prompt, Recording, Replay, ReplyFailed, ReplyFinished,
        ReplyState, ReplyText, ReplyThinking, Request, RestoreConversation, Sampling,
        SaveConversation, Stage, StopReply, ToolCall, ToolCalled, ToolChoice, Turn,
    };
}
