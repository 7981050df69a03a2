//! What `measure` asks of a back end. The times themselves are not judged.

use std::time::Duration;

use ganglion_kernels::Format::Q4_0;
use ganglion_model::{Activation, ClusterLayout::Panels};
use ganglion_npu::{BATCH_SIZES, Block, Error, Graph, Provider, measure};

use crate::support::{Sample, on_cpu};

#[test]
fn every_batch_size_gets_its_rates_and_nothing_stays_loaded() {
    let Some(mut backend) = on_cpu(Provider::Cpu) else { return };
    let sample = Sample::new(Panels, 64, &[(32, [Q4_0; 3]); 4]);
    let block = Block { activation: Activation::Silu, hidden: 64, clusters: &sample.borrowed() };
    let rates = measure(&mut *backend, block, Duration::ZERO).unwrap();

    assert!(rates.batches.iter().map(|rate| rate.rows).eq(BATCH_SIZES));
    let mut speeds = rates.batches.iter().flat_map(|rate| [rate.resident, rate.streamed]);
    assert!(
        speeds.all(|speed| speed.is_normal() && speed > 0.0) && rates.launch >= 0.0,
        "{rates:?}"
    );
    for earlier in 0..backend.load(block).unwrap().0 {
        let error = sample.batch(1).through(|job| backend.run(Graph(earlier), job)).unwrap_err();
        assert!(matches!(error, Error::Invalid(what) if what.contains("not loaded")));
    }
}
