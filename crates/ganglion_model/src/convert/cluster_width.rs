//! How many neurons a cluster has: enough for flash to read it at full speed, and few enough for
//! threads to share a layer.

use ganglion_kernels::{Format, PANEL_ROWS};

use crate::{Bundle, Cluster, Ffn};

const IDEAL_BYTES: f64 = Cluster::IDEAL_BYTES as f64;

/// The minimum number of clusters in a dense layer, if the blocks of its down matrix allow. It also applies
/// to a sparse expert, so that its hot neurons can be cached separately from its cold ones.
const MIN_CLUSTERS: usize = 6;

/// As [`Cluster::UNEQUAL_PENALTY`], for an odd number in a dense layer, which leaves one of two threads waiting.
const ODD_PENALTY: f64 = 1.25;

/// The width of all of an expert's clusters but the last, which has what remains. It is no less
/// than `least`, unless the expert is.
pub(super) fn cluster_width(
    ffn: Ffn,
    hidden: usize,
    least: usize,
    [gate, up, down]: [Format; 3],
) -> usize {
    let bundle = ffn.activation.is_sparse().then(|| Bundle::new([gate, up, down], hidden));
    let step = if bundle.is_some() { PANEL_ROWS } else { down.block_len().max(PANEL_ROWS) };
    let is_dense = ffn.routing.is_none();
    let widest = if is_dense || bundle.is_some() {
        ffn.neurons / MIN_CLUSTERS
    } else {
        ffn.neurons.next_multiple_of(step)
    };
    let cost = |width: usize| {
        let width = width.min(ffn.neurons);
        let bytes = match bundle {
            Some(bundle) => width as f64 * bundle.bytes() as f64,
            None => {
                let gate = if ffn.activation.is_gated() { gate.row_bytes(hidden) } else { 0 };
                width as f64 * (gate + up.row_bytes(hidden)) as f64
                    + hidden as f64 * down.row_bytes(width) as f64
            }
        };
        let mut cost = (bytes / IDEAL_BYTES).max(IDEAL_BYTES / bytes);
        if !ffn.neurons.is_multiple_of(width) {
            cost *= Cluster::UNEQUAL_PENALTY;
        }
        if is_dense && ffn.neurons.div_ceil(width) % 2 == 1 {
            cost *= ODD_PENALTY;
        }
        cost
    };
    let narrowest = least.max(1).next_multiple_of(step);
    let widths = (narrowest..=widest).step_by(step);
    widths.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(narrowest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Routing};

    fn width(hidden: usize, neurons: usize, experts: usize, format: Format) -> usize {
        let routing = (experts > 1).then_some(Routing::new(experts, 1));
        let ffn =
            Ffn { neurons, activation: Activation::Silu, routing, predictor: None, shared: None };
        cluster_width(ffn, hidden, 0, [format; 3])
    }

    #[test]
    fn a_small_expert_is_one_cluster_and_a_large_one_several() {
        assert_eq!(width(1024, 512, 32, Format::Q4_0), 512);
        assert_eq!(width(1024, 512, 32, Format::F16), 128);
        assert_eq!(width(4096, 14336, 8, Format::Q4_0), 128);
    }

    #[test]
    fn a_dense_layer_has_at_least_six_equal_clusters() {
        assert_eq!(width(2048, 8192, 1, Format::Q4_0), 256);
        assert_eq!(width(576, 1536, 1, Format::Q4_0), 256);
        assert_eq!(width(64, 256, 1, Format::F32), 32);
    }

    #[test]
    fn a_sparse_expert_has_at_least_six_clusters_of_about_896_kib() {
        let width = |hidden, neurons| {
            let routing = Some(Routing::new(8, 2));
            let ffn = Ffn {
                neurons,
                activation: Activation::Relu,
                routing,
                predictor: None,
                shared: None,
            };
            cluster_width(ffn, hidden, 0, [Format::Q4_0; 3])
        };
        assert_eq!([width(4096, 14336), width(4096, 11008), width(64, 96)], [128, 128, 16]);
    }

    /// The shape is Qwen3-235B-A22B's, which has 94 such layers.
    #[test]
    fn a_huge_model_has_wider_clusters() {
        let routing = Some(Routing::new(128, 8));
        let ffn = Ffn {
            neurons: 1536,
            activation: Activation::Silu,
            routing,
            predictor: None,
            shared: None,
        };
        let width = |least| cluster_width(ffn, 4096, least, [Format::Q8_0; 3]);
        assert_eq!([width(0), width(141)], [64, 192]);
    }

    #[test]
    fn no_cluster_splits_a_block() {
        assert_eq!(width(8192, 28672, 1, Format::Q6K), 256);
        assert_eq!(width(256, 512, 1, Format::Q4K), 256);
        for &format in Format::ALL {
            for width in [width(2048, 768, 128, format), width(5120, 17408, 1, format)] {
                assert!(width.is_multiple_of(format.block_len()), "{width} of {format}");
            }
        }
    }
}
