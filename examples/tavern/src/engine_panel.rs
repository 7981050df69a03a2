//! A live view of the engine: its cache by layer and cluster, its reads, and each queue's load.
//!
//! `sample` runs on the engine's world, between two of its steps. No frame waits for it.

use std::time::{Duration, Instant};

use bevy::{
    asset::RenderAssetUsages,
    image::ImageSampler,
    prelude::*,
    render::render_resource::{Extent3d, TextureDimension, TextureFormat},
    time::common_conditions::on_timer,
};
use bevy_ganglion::lab::prelude::*;

use crate::ui::{GOLD, PARCHMENT, Panels, WOOD, heading, label};

/// A snapshot of the engine's world. Its times are cumulative.
#[derive(Clone)]
struct Sample {
    taken: Instant,
    /// Each layer's clusters.
    cache: Vec<Vec<Place>>,
    used_bytes: u64,
    flash_bytes: u64,
    time_in_flight: Duration,
    queues: Vec<(String, Duration)>,
}

/// The previous sample, for computing rates.
#[derive(Resource, Default)]
struct Earlier(Option<Sample>);

/// Marks the pending inspection, so that more do not pile up during a long step.
#[derive(Component)]
struct Pending;

#[derive(Component)]
struct CacheMap;

#[derive(Component)]
struct Figures;

pub fn plugin(app: &mut App) {
    let is_due = on_timer(Duration::from_millis(250));
    app.init_resource::<Earlier>()
        .add_systems(PostStartup, add_panel)
        .add_systems(Update, ask.run_if(model_ready).run_if(is_due))
        .add_observer(draw_cache)
        .add_observer(show_figures);
}

fn add_panel(panels: Res<Panels>, mut images: ResMut<Assets<Image>>, mut commands: Commands) {
    let map = ImageNode::new(images.add(picture(&[]))).with_mode(NodeImageMode::Stretch);
    commands.entity(panels.journal).with_children(|journal| {
        journal.spawn(Node { flex_grow: 1.0, ..default() });
        journal.spawn(heading("Cache, by layer"));
        journal.spawn((CacheMap, map, Node { width: percent(100), height: px(96), ..default() }));
        journal.spawn((Figures, label("", 12.0, PARCHMENT)));
    });
}

fn ask(waiting: Query<(), With<Pending>>, mut commands: Commands) {
    if waiting.is_empty() {
        commands.inspect::<Sample, _>(sample).insert(Pending);
    }
}

fn sample(
    clusters: Query<(&NeuronCluster, &Residency)>,
    segments: Query<&Segment>,
    requests: Query<&IoRequest>,
    queues: Query<&XpuQueue>,
    counters: Query<&Counters>,
) -> Sample {
    let mut cache = Vec::new();
    for (cluster, residency) in &clusters {
        cache.resize(cache.len().max(cluster.layer() + 1), Vec::new());
        cache[cluster.layer()].push(residency.place());
    }
    let kinds = [("dense", Placement::Dense), ("sparse", Placement::Sparse)];
    let queues = queues.iter().flat_map(|queue| {
        kinds.map(|(name, kind)| (format!("{} {name}", queue.name()), queue.busy(kind)))
    });
    Sample {
        taken: Instant::now(),
        cache,
        used_bytes: segments.iter().map(Segment::used).sum(),
        flash_bytes: counters.iter().map(|counters| counters.flash_bytes).sum(),
        time_in_flight: requests.iter().map(IoRequest::time_in_flight).sum(),
        queues: queues.collect(),
    }
}

/// A row of pixels for each layer, and a pixel for each cluster.
fn picture(cache: &[Vec<Place>]) -> Image {
    let width = cache.iter().map(Vec::len).max().unwrap_or(0).max(1) as u32;
    let size = Extent3d { width, height: cache.len().max(1) as u32, ..default() };
    let (format, usage) = (TextureFormat::Rgba8UnormSrgb, RenderAssetUsages::default());
    let mut image = Image::new_fill(size, TextureDimension::D2, &[0; 4], format, usage);
    for (y, layer) in (0..).zip(cache) {
        for (x, place) in (0..).zip(layer) {
            let colour = match place {
                Place::Flash => WOOD,
                Place::Hot => GOLD,
                _ => Color::WHITE,
            };
            _ = image.set_color_at(x, y, colour);
        }
    }
    Image { sampler: ImageSampler::nearest(), ..image }
}

fn draw_cache(
    inspected: On<Inspected<Sample>>,
    map: Single<&ImageNode, With<CacheMap>>,
    mut images: ResMut<Assets<Image>>,
) -> Result {
    Ok(images.insert(&map.image, picture(&inspected.value.cache))?)
}

fn show_figures(
    inspected: On<Inspected<Sample>>,
    mut earlier: ResMut<Earlier>,
    mut text: Single<&mut Text, With<Figures>>,
) {
    let now = &inspected.value;
    let Some(before) = earlier.0.replace(now.clone()) else { return };
    let seconds = (now.taken - before.taken).as_secs_f64();
    let share = |now: Duration, before| now.saturating_sub(before).as_secs_f64() / seconds;
    let read = now.flash_bytes.saturating_sub(before.flash_bytes) as f64 / seconds;
    let mut lines = vec![
        format!("{} MiB of weights held", now.used_bytes >> 20),
        format!("{:.1} reads in flight", share(now.time_in_flight, before.time_in_flight)),
        format!("{:.2} GB/s from flash", read / 1e9),
    ];
    for ((name, busy), (_, earlier)) in now.queues.iter().zip(&before.queues) {
        lines.push(format!("{name}: {:.0}% busy", 100.0 * share(*busy, *earlier)));
    }
    text.0 = lines.join("\n");
}
