//! Reporting to an observer which neurons of a sparse layer were computed, and which fired.

use std::{fmt, sync::Arc};

use bevy_ecs::prelude::*;

use crate::{
    step::{Fault, Mask, Masks, Normed, Routes},
    weights::{Models, Step},
};

/// The neuron activity of one row in one expert of a sparse layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Observation<'a> {
    /// The layer, counted from 0. Only the rows that get logits go through the last.
    pub layer: usize,
    /// The expert, which is 0 in a layer without a router.
    pub expert: usize,
    /// The row's position in its sequence.
    pub position: usize,
    /// The feed-forward network's input, after the norm.
    pub input: &'a [f32],
    /// A bit for each neuron that was computed. Without a predictor, all are.
    pub predicted: &'a [u64],
    /// A bit for each computed neuron whose activation was nonzero.
    pub fired: &'a [u64],
}

/// A callback for each [`Observation`] of the main model. If a step is abandoned and repeated, its
/// observations are repeated too.
#[derive(Clone, Resource)]
pub struct Observer(Arc<dyn Fn(Observation) + Send + Sync>);

impl Observer {
    /// Wraps `observe`, which blocks the engine while it runs.
    pub fn new(observe: impl Fn(Observation) + Send + Sync + 'static) -> Self {
        Self(Arc::new(observe))
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").finish_non_exhaustive()
    }
}

pub(super) fn observe(
    observer: If<Res<Observer>>,
    step: Step,
    models: Res<Models>,
    fault: Res<Fault>,
    (routes, masks, normed): (Res<Routes>, Res<Masks>, Res<Normed>),
    mut words: Local<[Vec<u64>; 2]>,
) -> Result {
    if step.layer()?.bundle.is_none() || step.batch.model != models.main || fault.is_raised() {
        return Ok(());
    }
    let hidden = step.model()?.architecture.hidden;
    for (expert, own) in routes.by_expert().enumerate() {
        for route in own {
            for (words, mask) in words.iter_mut().zip([Mask::Predicted, Mask::Fired]) {
                words.clear();
                words.extend(masks.words(mask, route..route + 1));
            }
            let row = routes.rows[route] as usize;
            observer.0.0(Observation {
                layer: step.batch.layer,
                expert,
                position: step.batch.rows[row].position as usize,
                input: normed.0.values.row(row, hidden),
                predicted: &words[0],
                fired: &words[1],
            });
        }
    }
    Ok(())
}
