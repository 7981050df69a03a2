//! The model menu, and the figures under it.

use bevy::{
    diagnostic::DiagnosticsStore,
    prelude::*,
    ui_widgets::{Activate, observe},
};
use bevy_ganglion::{EngineBuilder, ErrorKind, GanglionDiagnosticsPlugin as Figures, prelude::*};

use crate::ui::{Panels, button, heading, paragraph};

/// The model that the game ships with, in `assets/`.
const SHIPPED: &str = "model.pack";
/// A desktop can download these.
const DOWNLOADS: &[(&str, &str)] = match cfg!(any(target_os = "android", target_os = "ios")) {
    true => &[],
    false => &[
        ("Granite 1B-A400M", "ibm-granite/granite-3.1-1b-a400m-instruct"),
        ("SmolLM2 135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
};

/// The name of what was last chosen.
#[derive(Resource, Default)]
struct Selected(&'static str);

#[derive(Component)]
struct Status;

pub fn plugin(app: &mut App) {
    app.init_resource::<Selected>()
        .add_systems(Startup, (add_menu, start))
        .add_systems(Update, show_status);
}

fn engine(model: impl Into<ModelSource>) -> EngineBuilder {
    Engine::builder(model).memory(Bytes::mib(512)).context(2048)
}

fn shipped(assets: &AssetServer) -> EngineBuilder {
    engine(ModelSource::asset(assets.load(SHIPPED)))
}

/// A script that shows the speech bubbles working without weights. It cannot take orders or give quests.
fn script() -> Script {
    Script::new().otherwise(|history| match history.last().and_then(Turn::text) {
        Some(question) if question.ends_with("one word.") => Turn::assistant("Information"),
        _ => Turn::assistant("I only know this one line, friend. Load a model, and we can talk."),
    })
}

/// Loads the shipped model or, if the game has none, the first download.
fn start(
    assets: Res<AssetServer>,
    mut ganglion: ResMut<Ganglion>,
    mut selected: ResMut<Selected>,
    mut commands: Commands,
) {
    selected.0 = SHIPPED;
    ganglion.load(shipped(&assets));
    commands.add_observer(
        |failed: On<ModelFailed>,
         mut ganglion: ResMut<Ganglion>,
         mut selected: ResMut<Selected>,
         mut commands: Commands| {
            commands.entity(failed.observer()).despawn();
            if let (SHIPPED, ErrorKind::NotFound, [(name, id), ..]) =
                (selected.0, failed.error.kind(), DOWNLOADS)
            {
                selected.0 = name;
                ganglion.load(engine(id));
            }
        },
    );
}

pub fn add_menu(panels: Res<Panels>, mut commands: Commands) {
    let mut menu = commands.entity(panels.menu);
    menu.with_child(heading("Model"));
    menu.with_child(entry(SHIPPED, |model, assets| model.load(shipped(assets))));
    for &(name, id) in DOWNLOADS {
        menu.with_child(entry(name, move |model, _| model.load(engine(id))));
    }
    menu.with_child(entry("Script", |model, _| model.load_script(script())));
    menu.with_child(entry("None", |model, _| model.unload()));
    menu.with_child((
        button("Low memory!"),
        observe(|_: On<Activate>, mut commands: Commands| commands.trigger(MemoryWarning)),
    ));
    menu.with_child((Status, paragraph(), Node { flex_grow: 1.0, ..default() }));
}

fn entry(
    name: &'static str,
    act: impl Fn(&mut LanguageModel, &AssetServer) + Send + Sync + 'static,
) -> impl Bundle {
    let select = move |_: On<Activate>,
                       assets: Res<AssetServer>,
                       mut ganglion: ResMut<Ganglion>,
                       mut selected: ResMut<Selected>| {
        selected.0 = name;
        act(&mut ganglion, &assets);
    };
    (button(name), observe(select))
}

fn show_status(
    ganglion: Res<Ganglion>,
    selected: Res<Selected>,
    diagnostics: Res<DiagnosticsStore>,
    mut status: Single<&mut Text, With<Status>>,
) {
    let figure = |path| diagnostics.get_measurement(&path).map_or(0.0, |it| it.value);
    let state = match ganglion.state() {
        ModelState::Loading(progress) => {
            format!("{:?}: {:.0}%", progress.stage, 100.0 * progress.fraction())
        }
        ModelState::Failed(error) => error.to_string(),
        ModelState::Ready if ganglion.memory().is_none() => "It needs no memory.".into(),
        ModelState::Ready => format!(
            "{:.0} tokens a second\n{:.0} of {} in use\n{:.0}% hits\n{:.0} MiB read",
            figure(Figures::TOKENS_PER_SECOND),
            figure(Figures::MEMORY),
            ganglion.memory().unwrap_or_default(),
            figure(Figures::HIT_RATE),
            figure(Figures::BYTES_READ),
        ),
        _ => "What you say will wait for a model.".into(),
    };
    status.set_if_neq(Text::new(format!("\n{}\n{state}", selected.0)));
}
