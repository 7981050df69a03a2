//! Run a language model that is larger than the memory you can give it.
//!
//! An [`Engine`] keeps a model's weights on flash and reads the ones that each token needs, within a
//! memory budget. It runs on its own threads, and uses no CPU while idle.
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
//! In a Bevy app, add [`GanglionPlugin`] and spawn an entity with a [`Conversation`]. Trigger a
//! [`Prompt`] on it, and observe the reply as [`ReplyText`] events. No frame ever waits for the model.
//!
//! A [`Policy`], made of ordinary Bevy systems, decides which weights are cached and prefetched. You
//! can write your own, and evaluate it by [replaying](Recording::replay) a recorded run.
//!
//! The memory budget affects the speed and the maximum context length. It never changes a reply that
//! fits the context. The crate never prints, exits the process or installs global state.
//!
//! # Cargo features
//!
//! | Feature | Adds |
//! |---|---|
//! | `hub` | Downloads from the Hugging Face Hub. Without it, the crate needs no C compiler or network stack |
//! | `grammar` | Constrained decoding with a JSON schema or another [`Grammar`] |
//! | `typed` | Replies and tool calls as Rust types. Enables `grammar` |
//! | `gpu`, `onnx` | A GPU through wgpu, or an NPU through ONNX Runtime: see [`Dense`] |
//! | `figures` (default) | HTML reports of traces, and SVG plots |
//! | `asset` | Loading a model through Bevy's `AssetServer` |
//! | `diagnostic` | Speed, memory and hit rate as Bevy diagnostics |
//! | `lifecycle` | Suspending the models while the app is in the background |
//! | `reflect` | Bevy reflection for [`Conversation`] |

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
