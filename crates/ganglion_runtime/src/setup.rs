//! Builds the engine's app from its plugins, and loads the models into its world.

use std::sync::Arc;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_model::ModelFile;
use ganglion_plan::{Placement, Plan, StateShape};
use ganglion_text::TextModel;

use crate::{
    Config, Error, Routing, Token,
    accelerator::{Accelerator, WarmUp},
    baselines::mmap,
    compute::{Allocator, Compute, Workspace},
    executor::build,
    layers::{self, sticky},
    policy::census,
    queues,
    replay::{ActiveRecording, record_plugin},
    schedule::SchedulePlugin,
    sequences::{self, MemoryPressure, scoring::ScoreByToken},
    stage::{Replacements, install_stages},
    step::{self, Batch, Tracer},
    weights::{self, IoQueue, Loader, Model, Models, fixed::streaming_notice},
};

/// Adds every plugin, with the systems that these models need. Also returns the name of any predictor that
/// replaces the router, and any accelerator's remaining set-up.
pub(super) fn build_app(
    file: &dyn ModelFile,
    draft: Option<&dyn ModelFile>,
    config: &Config,
    accelerator: Option<Accelerator>,
    plan: &Plan,
    placement: &Placement,
) -> Result<(App, Option<String>, Option<WarmUp>), Error> {
    let (mut app, by_neuron) = (App::empty(), config.reads_neurons(file));
    let declare = |alloc: &mut Allocator| {
        let workspaces =
            alloc.repeat(plan.threads, |alloc| Workspace::declare(alloc, &plan.widths));
        (workspaces, queues::declare_cpu(alloc, &plan.widths))
    };
    let (workspaces, cpu) = Allocator::allocate(declare).map_err(Error::memory)?;
    let recorder = config.recorder.clone();
    let pool = config.workers.pool(placement, &recorder);
    app.add_plugins(SchedulePlugin {
        executor: config.executor,
        accelerated: matches!(accelerator, Some(Accelerator::Npu(_))),
        routes_early: file.manifest().architecture.routes_early(),
    })
    .add_plugins((step::plugin, weights::index_plugin, weights::slots_plugin, queues::plugin))
    .insert_resource(Tracer(recorder.clone()))
    .insert_resource(Compute { kernels: config.kernels, pool, recorder, workspaces })
    .insert_resource(MemoryPressure::new(config.free_memory))
    .insert_resource(config.workers.clone())
    .insert_resource(config.stats.clone())
    .insert_resource(config.interrupt.clone())
    .insert_resource(config.notices.clone());
    queues::spawn_cpu(app.world_mut(), cpu);
    if by_neuron {
        app.add_plugins((
            weights::neurons::index_plugin,
            weights::neurons::slots_plugin,
            queues::neurons::plugin,
        ));
    }
    config.policy.build(&mut app, by_neuron);
    let replaced = app.world().non_send::<Replacements>().predictor;
    let predictor = match (replaced, config.routing) {
        (None, Routing::Exact) => None,
        (Some(name), Routing::Exact) => {
            app.insert_resource(ScoreByToken);
            Some(name.to_owned())
        }
        (None, Routing::Sticky(settings)) => {
            sticky::plugin(&mut app, settings);
            Some(format!("sticky {} {}", settings.strength, settings.size))
        }
        (Some(_), Routing::Sticky(_)) => {
            return Err(Error::Routing(format!(
                "the policy {} replaces `Stage::Predict`, and so does sticky routing: choose one",
                config.policy.name()
            )));
        }
    };

    let models: Vec<_> = [file].into_iter().chain(draft).map(ModelFile::manifest).collect();
    let mut specs = models.iter().flat_map(|it| &it.architecture.layers);
    let snapshots = specs.any(|it| it.mixer.attention().is_some_and(|it| it.window.is_some()))
        || models.iter().any(|it| StateShape::all(&it.architecture).any(|shape| shape.is_some()));
    let head = models.iter().any(|it| it.architecture.draft_head.is_some());
    layers::plugin(&mut app, &models);
    sequences::plugin(
        &mut app,
        (config.kept_prompts, config.prompt_cache.is_some()),
        snapshots,
        head,
    );
    config.head_watcher.clone().into_iter().for_each(|watcher| _ = app.insert_resource(watcher));
    install_stages(&mut app, by_neuron, true);
    let warm_up = accelerator.map(|it| it.install(&mut app, file.manifest(), config));
    config.observer.clone().into_iter().for_each(|observer| _ = app.insert_resource(observer));
    config.census.clone().into_iter().for_each(|census| census::plugin(&mut app, census));
    if config.record.is_some() {
        record_plugin(&mut app);
    }
    app.world_mut().schedule_scope(Token, |world, schedule| build(schedule, world))?;
    Ok((app, predictor, warm_up))
}

/// The model that has a drafting head or is one. An assistant is pointed at the main model's cache.
fn find_head(world: &mut World, main: Entity, draft: Option<Entity>) -> Result<Option<Entity>> {
    let model = |entity| world.get::<Model>(entity).ok_or("a model has not been loaded");
    let target = model(main)?;
    let Some(assistant) =
        draft.filter(|&it| model(it).is_ok_and(|it| it.architecture.is_assistant()))
    else {
        return Ok(target.architecture.head_layer().map(|_| main));
    };
    let layers = model(assistant)?.architecture.layers_read_of(&target.architecture);
    let layers = layers
        .ok_or("the assistant was made for another model")?
        .into_iter()
        .map(|it| &target.layers[it]);
    let places: Vec<_> =
        layers.map(|it| (it.kv, it.attention().and_then(|it| it.window))).collect();
    world.get_mut::<Model>(assistant).into_iter().for_each(|mut it| it.read_cache(places.clone()));
    Ok(Some(assistant))
}

/// Loads the models, and adds a notice for anything that the user may not expect.
pub(super) fn load(
    world: &mut World,
    (file, draft): (&dyn ModelFile, Option<&dyn ModelFile>),
    text: Arc<TextModel>,
    plan: &Plan,
    config: &Config,
) -> Result {
    let Config { flash, trained_predictor, notices, on_load, .. } = config;
    let loader = Loader {
        plan,
        flash,
        trained_predictor: *trained_predictor,
        keeps_routes: config.routing != Routing::Exact,
        preload: config.preload,
        most_new_bytes: config.most_new_bytes,
        watcher: on_load.as_ref(),
        notices,
    };
    let (main, geometry) = loader.load(world, file, false)?;
    if let Some(record) = &config.record {
        world.insert_resource(ActiveRecording::create(record, &geometry, &plan.tuning)?);
    }
    let draft =
        draft.map(|file| loader.load(world, file, true)).transpose()?.map(|(model, _)| model);
    world.insert_resource(Batch::new(main));
    let head = find_head(world, main, draft)?;
    world.insert_resource(Models { main, draft, head, text });
    // What is read in loading is always checked, and never traced.
    for mut queue in world.query::<&mut IoQueue>().iter_mut(world) {
        (queue.verify, queue.recorder) = (config.verify, config.recorder.clone());
    }
    let layers = &file.manifest().layout.layers;
    config
        .recorder
        .set_grid(layers.len(), layers.iter().map(|it| it.clusters.len()).max().unwrap_or(0));

    if !plan.pins_fixed {
        notices.say(streaming_notice(plan));
    }
    let mut predictors =
        file.manifest().architecture.layers.iter().filter_map(|it| it.ffn.predictor);
    match (predictors.any(|predictor| predictor.trained), trained_predictor) {
        (true, false) => {
            notices.say("the pack's trained predictor is not used unless you enable it");
        }
        (false, true) => notices.say("the pack has no trained predictor to use"),
        _ => {}
    }
    Ok(mmap::open(world, file, flash, config.reads_neurons(file))?)
}
