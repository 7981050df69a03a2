//! Which neurons of the current layer each route needs: a bit for each.

use std::{
    iter,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bevy_ecs::prelude::*;
use ganglion_plan::Widths;

use super::Routes;
use crate::compute::Allocator;

/// Each is a subset of the one before.
#[derive(Clone, Copy)]
pub(crate) enum Mask {
    /// The neurons that are computed. Without a predictor, all are.
    Predicted,
    /// Those whose gate was not zero.
    Open,
    /// Those whose activation was not zero.
    Fired,
}

/// Threads only set bits, through a shared reference, and the pool orders that before any reading.
#[derive(Resource)]
pub(crate) struct Masks {
    routes: usize,
    /// The number of words in one mask. It is zero in a layer without bundles.
    words: usize,
    /// `[routes][words]`, for each [`Mask`].
    bits: [Vec<AtomicU64>; 3],
    /// `[experts][words]`: what any of an expert's routes needs.
    wanted: Vec<u64>,
}

impl Masks {
    pub fn declare(alloc: &mut Allocator, widths: &Widths, rows: usize) -> Self {
        let bits = [(); 3].map(|()| alloc.list(rows * widths.masks));
        Self { routes: 0, words: 0, bits, wanted: alloc.list(widths.listed / 64 + widths.experts) }
    }

    /// Starts a layer whose experts have this many `neurons`, with no bit set.
    pub fn reset(&mut self, routes: usize, neurons: usize) {
        (self.routes, self.words) = (routes, neurons.div_ceil(64));
        self.wanted.clear();
        for bits in &mut self.bits {
            bits.clear();
            bits.resize_with(routes * self.words, AtomicU64::default);
        }
    }

    /// Predicts each of the `neurons` for every route.
    pub fn predict_all(&self, neurons: usize) {
        for route in 0..self.routes {
            words_of(0..neurons)
                .for_each(|(word, bits)| self.set(Mask::Predicted, route, word, bits));
        }
    }

    /// Sets the `bits` of one `word` of a route's mask.
    pub fn set(&self, mask: Mask, route: usize, word: usize, bits: u64) {
        self.bits[mask as usize][route * self.words + word].fetch_or(bits, Relaxed);
    }

    /// Sets the bits of some `neurons`.
    pub fn mark(&self, mask: Mask, route: usize, neurons: &[u32]) {
        for word in neurons.chunk_by(|a, b| a / 64 == b / 64) {
            let bits = word.iter().fold(0, |bits, neuron| bits | 1 << (neuron % 64));
            self.set(mask, route, word[0] as usize / 64, bits);
        }
    }

    /// Works out what each expert wants, from what is predicted for its routes.
    pub fn unite(&mut self, routes: &Routes) {
        for routes in routes.by_expert() {
            let start = self.wanted.len();
            self.wanted.resize(start + self.words, 0);
            let predicted = &mut self.bits[Mask::Predicted as usize];
            let masks = &mut predicted[routes.start * self.words..routes.end * self.words];
            for mask in masks.chunks_mut(self.words) {
                let pairs = self.wanted[start..].iter_mut().zip(mask);
                pairs.for_each(|(wanted, word)| *wanted |= *word.get_mut());
            }
        }
    }

    pub fn has(&self, mask: Mask, route: usize, neuron: usize) -> bool {
        let word = &self.bits[mask as usize][route * self.words + neuron / 64];
        word.load(Relaxed) >> (neuron % 64) & 1 == 1
    }

    /// Those of an expert's `neurons` that any route needs, in order.
    pub fn wanted(&self, expert: usize, neurons: Range<usize>) -> impl Iterator<Item = usize> {
        words_of(neurons).flat_map(move |(word, bits)| {
            let bits = bits & self.wanted[expert * self.words + word];
            let rests = iter::successors(Some(bits), |bits| Some(bits & bits.wrapping_sub(1)));
            let rests = rests.take_while(|&bits| bits != 0);
            rests.map(move |bits| 64 * word + bits.trailing_zeros() as usize)
        })
    }

    /// How many neurons any route needs, over all experts.
    pub fn wanted_count(&self) -> u64 {
        self.wanted.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// How many pairs of one of `routes` and one of `neurons` are predicted.
    pub fn pairs(&self, routes: Range<usize>, neurons: Range<usize>) -> usize {
        let of_route = |route: usize| {
            let mask = &self.bits[Mask::Predicted as usize][route * self.words..];
            words_of(neurons.clone()).map(move |(word, bits)| mask[word].load(Relaxed) & bits)
        };
        routes.flat_map(of_route).map(|bits| bits.count_ones() as usize).sum()
    }

    /// The words of the masks of some `routes`.
    pub fn words(&self, mask: Mask, routes: Range<usize>) -> impl Iterator<Item = u64> {
        let words = &self.bits[mask as usize][routes.start * self.words..routes.end * self.words];
        words.iter().map(|word| word.load(Relaxed))
    }

    /// How many bits could be set, for experts of this many `neurons`.
    pub fn capacity(&self, neurons: usize) -> u64 {
        (self.routes * neurons) as u64
    }

    /// How many bits are set, over all routes.
    pub fn count(&self, mask: Mask) -> u64 {
        self.words(mask, 0..self.routes).map(|word| u64::from(word.count_ones())).sum()
    }
}

/// The words that `bits` lie in, each with those of its bits that are among them.
fn words_of(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |word| {
        let (before, after) =
            (bits.start.saturating_sub(64 * word), (64 * word + 64).saturating_sub(bits.end));
        (word, u64::MAX << before & u64::MAX >> after)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::Choice;

    #[test]
    fn a_range_that_splits_words_sees_only_its_own_neurons() {
        let (alloc, widths) = (&mut Allocator::default(), &Widths::default());
        let (mut masks, mut routes) =
            (Masks::declare(alloc, widths, 0), Routes::declare(alloc, widths, 0));
        routes.choices.extend([0, 1].map(|row| Choice { row, expert: 1, weight: 1.0 }));
        routes.sort(2);
        masks.reset(2, 150);
        masks.predict_all(150);
        assert_eq!((masks.pairs(0..2, 0..150), masks.count(Mask::Predicted)), (300, 300));
        masks.reset(2, 150);
        masks.mark(Mask::Predicted, 0, &[3, 63, 64, 149]);
        masks.mark(Mask::Predicted, 1, &[63, 73]);
        masks.unite(&routes);
        assert_eq!(masks.wanted(0, 0..150).count(), 0);
        assert_eq!(masks.wanted(1, 0..150).collect::<Vec<_>>(), [3, 63, 64, 73, 149]);
        assert_eq!(masks.wanted(1, 4..73).collect::<Vec<_>>(), [63, 64]);
        assert_eq!(masks.pairs(0..2, 4..74), 4);
    }
}
