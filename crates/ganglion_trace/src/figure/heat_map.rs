//! The cache by layer and cluster: where it hit, where it read, and each layer's share of both.

use std::fmt::{self, Write};

use super::svg::{Scale, Setting, Svg, WIDTH};
use super::text::Percent;
use crate::grid::Grid;
use crate::summary::Phase;

const TOP: f64 = 30.0;
const MAP_WIDTH: f64 = 416.0;
const LEVELS: u64 = 5;

/// One of the two maps.
struct Map {
    left: f64,
    class: &'static str,
    title: &'static str,
    count: fn([u64; 3]) -> u64,
}

const MAPS: [Map; 2] = [
    Map { left: 64.0, class: "hit", title: "Found in the cache", count: |[hits, ..]| hits },
    Map { left: 500.0, class: "miss", title: "Read from flash", count: |[_, a, b]| a + b },
];

pub(crate) fn draw(out: &mut dyn Write, grid: &Grid, phase: Phase) -> fmt::Result {
    let row = (400.0 / grid.layers as f64).floor().clamp(3.0, 16.0);
    let bottom = TOP + row * grid.layers as f64;
    let mut svg = Svg::open(out, Setting::InPage, (WIDTH, bottom + 62.0), "Cache heat map")?;
    let layers = Scale { values: 0.0..grid.layers as f64, places: TOP..bottom };
    svg.text("soft end", (56.0, 14.0), "layer")?;
    for (y, label) in layers.ticks(grid.layers.min(12)).filter(|&(y, _)| y < bottom - 1.0) {
        svg.text("soft end", (56.0, y + row / 2.0), label)?;
    }
    for map in &MAPS {
        draw_map(&mut svg, map, grid, phase, &layers)?;
    }

    let shares = |whole: u64| Scale { values: 0.0..whole as f64, places: 936.0..WIDTH - 24.0 };
    svg.text("heading", (936.0, 14.0), "Share of uses")?;
    for layer in 0..grid.layers {
        let (total, y) = (grid.total(layer..layer + 1, phase), layers.at(layer as f64));
        let (whole, mut before) = (total.iter().sum(), 0);
        let parts = [("hit", "hit"), ("prefetch", "prefetched"), ("miss", "missed")];
        for ((class, name), count) in parts.into_iter().zip(total).filter(|it| it.1 > 0) {
            let x = shares(whole).at(before as f64)..shares(whole).at((before + count) as f64);
            let tip = format_args!("layer {layer}: {} {name}", Percent(count, whole));
            svg.bar(format_args!("{class} cell"), x, y..y + row - 1.0, tip)?;
            before += count;
        }
    }
    for (y, entry) in
        [(12.0, ("hit", "hit")), (29.0, ("prefetch", "prefetched")), (46.0, ("miss", "missed"))]
    {
        svg.legend((936.0, bottom + y), [entry])?;
    }
    svg.close()
}

fn draw_map(svg: &mut Svg, map: &Map, grid: &Grid, phase: Phase, layers: &Scale) -> fmt::Result {
    let &Map { left, class, title, count } = map;
    let (bottom, width) = (layers.places.end, grid.clusters_per_cell);
    let clusters = Scale { values: 0.0..grid.clusters as f64, places: left..left + MAP_WIDTH };
    svg.text("heading", (left, 14.0), title)?;
    svg.rect("lane", clusters.places.clone(), layers.places.clone())?;
    let half_cluster = MAP_WIDTH / grid.clusters as f64 / 2.0;
    let ticks = clusters.ticks(grid.clusters.min(8));
    for (x, label) in ticks.filter(|&(x, _)| x < left + MAP_WIDTH - 0.5) {
        svg.text("soft middle", (x + half_cluster, bottom + 12.0), label)?;
    }
    svg.text("soft end", (left + MAP_WIDTH, bottom + 29.0), "cluster →")?;

    // Counts are skewed, so the shades follow their square root.
    let most = (0..grid.layers).flat_map(|it| grid.row(it, phase)).map(count).max().unwrap_or(0);
    let top_of = |level: u64| (most * level * level).div_ceil(LEVELS * LEVELS);
    for layer in 0..grid.layers {
        let y = layers.at(layer as f64)..layers.at(layer as f64 + 1.0);
        for (column, cell) in grid.row(layer, phase).enumerate().filter(|it| count(it.1) > 0) {
            let (first, end) = (column * width, (column * width + width).min(grid.clusters));
            let level = (1..LEVELS).find(|&level| count(cell) <= top_of(level)).unwrap_or(LEVELS);
            let tip = fmt::from_fn(|f| match end - first {
                1 => write!(f, "layer {layer}, cluster {first}: {}", count(cell)),
                _ => write!(f, "layer {layer}, clusters {first}–{}: {}", end - 1, count(cell)),
            });
            let x = clusters.at(first as f64)..clusters.at(end as f64);
            svg.bar(format_args!("{class} cell level{level}"), x, y.clone(), tip)?;
        }
    }

    if most == 0 {
        return svg.text("soft middle", (left + MAP_WIDTH / 2.0, TOP.midpoint(bottom)), "none");
    }
    let shades = (1..=LEVELS)
        .filter(|&level| top_of(level) > top_of(level - 1))
        .map(|level| (format!("{class} level{level}"), format!("≤ {}", top_of(level))));
    let shades: Vec<_> = shades.collect();
    svg.legend((left, bottom + 46.0), shades.iter().map(|(class, name)| (&**class, &**name)))
}
