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
//! The budget changes the speed and the longest context, but never an answer that fits the context.
//! Nothing here prints, exits or installs a global.
//!
//! The feature `hub` lets a model be downloaded by its Hugging Face id. Without it the crate needs
//! no C compiler and no network stack. The feature `onnx` lets an NPU take part: see [`Dense`].
//! The feature `grammar` makes replies follow a JSON schema or a [`Grammar`]. The feature
//! `figures`, the only one that is on by default, draws traces and replays. The feature `typed` gives
//! replies and tool calls as Rust values. The features `asset`, `diagnostic`, `lifecycle` and `reflect`
//! each bring in one more Bevy crate.

// From the top down: `plugin`, `loading`, `lab`, `engine`, `error`. Each imports only later ones.
mod engine;
mod error;
pub mod lab;
mod loading;
mod plugin;

#[cfg(feature = "typed")]
pub use engine::typed::Tools;
pub use engine::{
    Choice, Completion, Conversation, ConversionStage, Dense, Embedding, Engine, EngineBuilder,
    Grammar, Logits, MemoryNeeds, ModelInfo, ModelSource, PendingEmbeddings, Piece, Plan,
    PreparedEngine, Progress, Reply, ReplyStream, Request, Restored, RestoredCache, Scores,
    Sparsity, Tokenizer, Turn,
};
pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "gpu")]
pub use ganglion_gpu::{Rates as GpuRates, SharedGpu, wgpu};
pub use ganglion_kernels::KvFormat as KvCacheFormat;
pub use ganglion_model::{Quant, UnknownQuant};
pub use ganglion_plan::{Bottleneck, Budget, Bytes, Forecast, ParseSizeError};
pub use ganglion_runtime::{
    Cancel, Candidate, FinishReason, Firing, Guesses, Heat, Layer, LayerSet, Misses, NeuronCache,
    NeuronCluster, Pass, Placement, Policy, PolicyApp, Prediction, Priority, Reading, Routing,
    Split, Stage, Stats, Sticky, Token, TokenSet, UnknownPolicy, Usage, wait_for_reads,
};
#[doc(hidden)]
pub use ganglion_runtime::{Observation, Observer};
pub use ganglion_text::{
    Chat, EncodedChat, Logprobs, Message, Pooling, Sampling, ToolCall, ToolChoice,
};
pub use lab::{Device, MemoryUse, PlanReport, Recording, Replay, Trace};
pub use plugin::*;

/// What most programs need.
///
/// It can be used beside Bevy's preludes: the few names that it shares with them are Bevy's own,
/// for writing a policy. That is why a [`Message`] is spelt [`Turn`].
pub mod prelude {
    pub use bevy_app::App;
    pub use bevy_ecs::prelude::{Entity, Local, Query, Res, ResMut, Single};

    pub use crate::{
        AskExt, Budget, BudgetChanged, Bytes, Chat, Chosen, Conversation, ConversationRestored,
        ConversationSaved, Device, Embedded, Embedding, Engine, FinishReason, Ganglion,
        GanglionPlugin, GanglionSystems, Grammar, Guesses, Heat, LanguageModel, MemoryWarning,
        Misses, ModelFailed, ModelLoaded, ModelSource, ModelState, ModelUnloaded, NeuronCache,
        NeuronCluster, Pass, Placement, Policy, PolicyApp, Prediction, Priority, Prompt, Recording,
        Replay, ReplyFailed, ReplyFinished, ReplyState, ReplyText, ReplyThinking, Request,
        RestoreConversation, Routing, Sampling, SaveConversation, Script, Stage, StopReply,
        ToolCall, ToolCalled, ToolChoice, Turn, UsesModel, model_failed, model_loading,
        model_ready, model_unloaded,
    };
    #[cfg(feature = "typed")]
    pub use crate::{GanglionAppExt, Replied, ToolCaller, Tools};
}
