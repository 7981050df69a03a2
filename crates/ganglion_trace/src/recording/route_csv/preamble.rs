//! The `#` lines of a route trace, which give the model's shape as `key=value` words.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::recording::{ClusterShape, Geometry, LayerShape, check};

pub(super) fn geometry(comments: &[String]) -> Result<Geometry, String> {
    let about = comments.iter().find(|line| line.starts_with("model="));
    let about = about.ok_or("it lacks the line `# model=`")?;
    // The name is a path, and may hold spaces.
    let (model, shape) = about.rsplit_once(" arch=").unwrap_or((about, about));
    let model = model.trim_start_matches("model=").rsplit(['/', '\\']).next().unwrap_or_default();
    let layers: usize = value(shape, "n_layer")?;
    let (experts, active): (usize, usize) =
        (value(shape, "n_expert")?, value(shape, "n_expert_used")?);
    check::counts(layers, layers.saturating_mul(experts))?;

    let mut sizes = BTreeMap::<usize, (u64, u64)>::new();
    for line in comments.iter().filter(|line| line.starts_with("layer=")) {
        let size = (value(line, "expert_bytes")?, value(line, "dense_bytes")?);
        sizes.insert(value(line, "layer")?, size);
    }

    let mut geometry = Geometry { model: model.into(), ..Geometry::default() };
    for layer in 0..layers {
        let &(bytes, fixed_bytes) =
            sizes.get(&layer).ok_or_else(|| format!("it lacks the line `# layer={layer}`"))?;
        if bytes == 0 {
            // A dense layer, all of whose weights are fixed.
            geometry.layers.push(LayerShape { experts: 1, fixed_bytes, ..LayerShape::default() });
            continue;
        }
        geometry.layers.push(LayerShape { experts, active, fixed_bytes, ..LayerShape::default() });
        let cluster =
            |expert| ClusterShape { layer, expert, bytes, slot_bytes: bytes, class: 0, neurons: 0 };
        geometry.clusters.extend((0..experts).map(cluster));
    }
    Ok(geometry)
}

fn value<T: FromStr>(line: &str, key: &str) -> Result<T, String> {
    line.split_whitespace()
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
        .ok_or_else(|| format!("a `#` line lacks a whole number for `{key}`: {line:?}"))
}
