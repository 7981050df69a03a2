//! A layer's clusters as the manifest stores them: the few shapes once, then a short row for each.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::{Cluster, ClusterLayout, Extent, Tensor};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    shapes: Vec<Shape>,
    rows: Vec<Row>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Shape {
    neurons: usize,
    len: u64,
    layout: ClusterLayout,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

/// Shape, expert, first neuron, offset and checksum.
type Row = (usize, usize, usize, u64, u32);

pub(crate) fn serialize<S: Serializer>(clusters: &[Cluster], to: S) -> Result<S::Ok, S::Error> {
    let mut table = Table { shapes: Vec::new(), rows: Vec::with_capacity(clusters.len()) };
    for &cluster in clusters {
        let Cluster { expert, first_neuron, neurons, extent, layout, gate, up, down, checksum } =
            cluster;
        let shape = Shape { neurons, len: extent.len, layout, gate, up, down };
        let index = table.shapes.iter().position(|known| *known == shape).unwrap_or_else(|| {
            table.shapes.push(shape);
            table.shapes.len() - 1
        });
        table.rows.push((index, expert, first_neuron, extent.offset, checksum));
    }
    table.serialize(to)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Cluster>, D::Error> {
    let Table { shapes, rows } = Table::deserialize(from)?;
    let mut clusters = Vec::with_capacity(rows.len());
    for (index, expert, first_neuron, offset, checksum) in rows {
        let Some(&Shape { neurons, len, layout, gate, up, down }) = shapes.get(index) else {
            return Err(D::Error::custom("a cluster has a shape that is not listed"));
        };
        let extent = Extent { offset, len };
        clusters.push(Cluster {
            expert,
            first_neuron,
            neurons,
            extent,
            layout,
            gate,
            up,
            down,
            checksum,
        });
    }
    Ok(clusters)
}
