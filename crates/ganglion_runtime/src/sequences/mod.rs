//! Sequences: which requests are served, how their rows are batched, and what comes of a step.
//!
//! | Entity | Components |
//! |---|---|
//! | sequence | [`Sequence`], [`KvCache`](crate::kv::KvCache), [`Ticket`]; [`Reply`] while it is live, and then [`Idle`] |
//! | best-of request | [`BestOf`] |

mod admit;
pub(crate) mod backlog;
mod batch;
mod best_of;
mod candidates;
mod draft;
mod generator;
pub(crate) mod grammar;
mod make_room;
mod on_flash;
mod pool;
mod pressure;
mod reply;
mod reserve;
mod reuse;
mod run_layers;
mod sample;
pub(crate) mod scoring;
mod sequence;
mod snapshots;
mod submit;
mod ticket;

use batch::Contention;
use bevy_app::App;
use bevy_ecs::prelude::*;
use candidates::{BestOf, Forks};
pub use draft::head::HeadWatcher;
use generator::{Generator, Grammars, SharedSampler};
pub(crate) use on_flash::{PromptCache, keep_all, keep_finished};
pub(crate) use pool::{Loan, MemoryPool};
pub use pressure::FreeMemory;
pub(crate) use pressure::MemoryPressure;
pub(crate) use reply::Reply;
use reuse::{KeptPrompts, reusable};
pub(crate) use run_layers::prepare_layers;
use sequence::Drafter;
pub(crate) use sequence::Sequence;
pub(crate) use ticket::{Admitted, Idle, Rank, Ticket};

use crate::{
    layers::head::keep_final_states,
    schedule::{ReserveSet, Token, TokenSet},
    step::{Reserved, Throttle},
    weights::Models,
};

type Scoring = (With<Reply>, Without<Generator>);

/// Adds the systems around the forward pass. Only a model with recurrent or windowed layers
/// needs those for `snapshots`, and only one with a drafting `head` those for that.
pub(crate) fn plugin(
    app: &mut App,
    (kept_prompts, has_prompt_cache): (usize, bool),
    snapshots: bool,
    head: bool,
) {
    use TokenSet::*;

    app.init_resource::<backlog::Backlog>()
        .init_resource::<Contention>()
        .init_resource::<Throttle>()
        .init_resource::<SharedSampler>()
        .init_resource::<Grammars>()
        .init_resource::<Loan>()
        .init_resource::<Reserved>()
        .insert_resource(KeptPrompts(kept_prompts));
    // A token's weights flush the CPU's caches, so even a system with nothing to do costs microseconds.
    let drafts = (
        draft::model::start_drafters.run_if(|ids: Res<Models>| ids.draft.is_some()),
        draft::lookup::look_up_drafts.run_if(any_with_component::<draft::Drafting>),
    );
    let scores_drafts_or_forks = any_match_filter::<Or<(Scoring, With<Drafter>, With<Forks>)>>;
    let admit = (
        backlog::spawn_next,
        admit::end_requests,
        admit::admit,
        grammar::reserve_grammars,
        reuse::share_prefixes,
        reuse::drop_stale,
    );
    let batch =
        (pressure::watch_memory, batch::choose_sequences, batch::choose_rows, make_room::make_room);
    let sample = (
        sample::settle,
        (scoring::send_scores, scoring::pool_states, draft::model::extend_drafts, best_of::fork)
            .chain()
            .run_if(scores_drafts_or_forks),
        sample::sample,
        best_of::choose_best.run_if(any_with_component::<BestOf>),
    );
    let systems = (
        admit.chain().run_if(admit::needs_admission).in_set(Admit),
        drafts.chain().in_set(Draft),
        batch.chain().in_set(Batch),
        reserve::size_step.in_set(ReserveSet::Size),
        (reserve::allocate_activations, reserve::allocate_kv).chain().in_set(ReserveSet::Allocate),
        run_layers::run_layers.in_set(Layers),
        sample.chain().in_set(Sample),
    );
    app.configure_sets(Token, (Embed, Layers, Logits).distributive_run_if(batch::is_viable))
        .add_systems(Token, systems);

    if has_prompt_cache {
        let look_up = on_flash::look_up.after(reuse::share_prefixes).before(reuse::drop_stale);
        match snapshots {
            true => {
                app.add_systems(Token, look_up.before(snapshots::find_divergences).in_set(Admit))
            }
            false => app.add_systems(Token, look_up.in_set(Admit)),
        };
    }
    if head {
        use draft::head::*;

        let extend = extend_head_drafts.run_if(|batch: Res<crate::step::Batch>| batch.is_head);
        let systems = (
            start_heads.after(draft::lookup::look_up_drafts).in_set(Draft),
            choose_head_rows.after(make_room::make_room).in_set(Batch),
            extend.before(sample::settle).in_set(Sample),
            keep_final_states.after(sample::sample).before(best_of::choose_best).in_set(Sample),
        );
        app.add_systems(Token, systems);
    }
    if snapshots {
        use snapshots::*;

        let systems = (
            find_divergences.in_set(Admit).after(reuse::share_prefixes).before(reuse::drop_stale),
            (take_snapshots, drop_snapshots)
                .chain()
                .after(pressure::watch_memory)
                .before(batch::choose_sequences)
                .in_set(Batch),
            recover.in_set(Sample).after(sample::settle).before(scoring::send_scores),
        );
        app.add_systems(Token, systems);
    }
}
