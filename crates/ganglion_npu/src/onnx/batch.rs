//! Splits a job of any length into batches for graphs with static shapes.
//!
//! Rows whose scales are all zero are left out. The rest are gathered into batches, the last padded
//! with zeros, and each batch's outputs are added to the job's.

use half::{f16, vec::HalfFloatVecExt};
use ort::{
    session::{Session, SessionInputValue},
    value::{Tensor, TensorRef},
};

use super::{
    network::{Matrix, Network},
    proto::Element,
};
use crate::{BATCH_SIZES, Error, Job};

/// What scales are divided by for a second try, after F16 has overflowed.
const HEADROOM: f32 = 256.0;

/// The neurons of a job that one network computes.
pub struct Part<'a> {
    pub network: &'a Network,
    /// The range of each row's scales that belongs to these neurons.
    pub neurons: std::ops::Range<usize>,
}

impl Part<'_> {
    /// The rows that need any of these neurons.
    pub fn live_rows(&self, job: &Job) -> Vec<usize> {
        let live = |&row: &usize| self.scales(job, row).iter().any(|&scale| scale != 0.0);
        (0..job.rows).filter(live).collect()
    }

    /// Adds the outputs of some `rows` to the job's. `session` is for batches of `size`, and
    /// `weights` are its three matrices if it is streamed.
    pub fn add(
        &self,
        session: &mut Session,
        (size, rows): (usize, &[usize]),
        weights: &[&[f16]],
        job: &mut Job,
    ) -> Result<(), Error> {
        let Network { hidden, neurons, float, .. } = *self.network;
        let (divisors, limit): (&[f32], _) = match float {
            Element::F16 => (&[1.0, HEADROOM], f16::MAX.to_f32()),
            _ => (&[1.0], f32::INFINITY),
        };
        for divisor in divisors {
            let (mut inputs, mut scales) = (vec![0.0; size * hidden], vec![0.0; size * neurons]);
            for (at, &row) in rows.iter().enumerate() {
                inputs[at * hidden..][..hidden]
                    .copy_from_slice(&job.inputs[row * hidden..][..hidden]);
                let scales = scales[at * neurons..].iter_mut();
                scales.zip(self.scales(job, row)).for_each(|(out, scale)| *out = scale / divisor);
            }
            let outputs = self.launch(session, size, [inputs, scales], weights);
            let outputs = outputs.map_err(|error| Error::Failed(error.to_string()))?;
            if outputs.iter().all(|output| output.abs() < limit) {
                for (&row, outputs) in rows.iter().zip(outputs.chunks_exact(hidden)) {
                    let sums = job.outputs[row * hidden..].iter_mut();
                    sums.zip(outputs).for_each(|(sum, output)| *sum += output * divisor);
                }
                return Ok(());
            }
        }
        Err(Error::NotFinite)
    }

    fn launch(
        &self,
        session: &mut Session,
        size: usize,
        batch: [Vec<f32>; 2],
        weights: &[&[f16]],
    ) -> ort::Result<Vec<f32>> {
        let halves = self.network.float == Element::F16;
        let mut inputs = Vec::<SessionInputValue>::new();
        for values in batch {
            let dims = [1, size, values.len() / size];
            inputs.push(if halves {
                Tensor::from_array((dims, Vec::<f16>::from_f32_slice(&values)))?.into()
            } else {
                Tensor::from_array((dims, values))?.into()
            });
        }
        for (matrix, &weights) in Matrix::ALL.into_iter().zip(weights) {
            inputs.push(TensorRef::from_array_view((self.network.sides(matrix), weights))?.into());
        }
        let outputs = session.run(&inputs[..])?;
        Ok(if halves {
            outputs[0].try_extract_tensor::<f16>()?.1.iter().map(|half| half.to_f32()).collect()
        } else {
            outputs[0].try_extract_tensor::<f32>()?.1.to_vec()
        })
    }

    fn scales<'a>(&self, job: &Job<'a>, row: usize) -> &'a [f32] {
        &job.scales[row * (job.scales.len() / job.rows)..][self.neurons.clone()]
    }
}

/// Splits rows into batches. Each comes with the index of the largest batch size that it fills by
/// more than a quarter.
pub fn batches(mut rows: &[usize]) -> impl Iterator<Item = (usize, &[usize])> {
    std::iter::from_fn(move || {
        let index = BATCH_SIZES.iter().rposition(|&size| size < 4 * rows.len())?;
        Some((index, rows.split_off(..BATCH_SIZES[index].min(rows.len()))?))
    })
}

/// Makes sure that a job fits a block, and clears its outputs.
pub fn begin(job: &mut Job, hidden: usize, neurons: usize) -> Result<(), Error> {
    let lens = [job.inputs.len(), job.scales.len(), job.outputs.len()];
    if lens.map(Some) != [hidden, neurons, hidden].map(|width| job.rows.checked_mul(width)) {
        let [inputs, scales, outputs] = lens;
        return Err(Error::Invalid(format!(
            "{inputs} inputs, {scales} scales and {outputs} outputs for {} rows through \
             {neurons} neurons {hidden} wide",
            job.rows,
        )));
    }
    // Rounding to 8 bits would turn a NaN into a number.
    if !job.inputs.iter().chain(job.scales).fold(true, |all, value| all & value.is_finite()) {
        return Err(Error::NotFinite);
    }
    job.outputs.fill(0.0);
    Ok(())
}
