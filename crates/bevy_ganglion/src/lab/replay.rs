//! Trying policies on a recorded run, without the model.

use std::{path::Path, sync::Arc, time::Duration};

use ganglion_runtime::{Replayed, replay};
use ganglion_trace::recording;

use crate::{Bytes, Device, Error, ErrorKind, Policy, Result};

/// Which clusters or neurons each token of a run needed. Clones share one copy.
#[derive(Clone, Debug)]
pub struct Recording(Arc<recording::Recording>);

impl Recording {
    /// Reads what [`record`](crate::EngineBuilder::record) wrote, or a route trace in CSV.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is in neither format, or is corrupt.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let kind = if path.as_ref().exists() { ErrorKind::Damaged } else { ErrorKind::NotFound };
        let recording =
            recording::Recording::open(path).map_err(|error| Error::new(kind, error))?;
        Ok(Self(Arc::new(recording)))
    }

    /// The name of the model that was run.
    pub fn model(&self) -> &str {
        &self.0.geometry.model
    }

    /// The size of the cache that would hold every cluster.
    pub fn whole_cache(&self) -> Bytes {
        Bytes(self.0.geometry.clusters.iter().map(|cluster| cluster.slot_bytes).sum())
    }

    /// Whether it records the cache size at each step. A CSV trace does not.
    pub fn has_cache_sizes(&self) -> bool {
        self.0.steps.iter().all(|step| step.cache_bytes.is_some())
    }

    /// Replays the recording through `policy` and the engine's real cache code, without running the model.
    ///
    /// `cache` is the cache size. With `None` the recorded sizes are used, and the policy of the recorded run gets
    /// exactly that run's hits. Only late prefetches and times depend on the simulated `device`.
    ///
    /// # Errors
    ///
    /// If neither `cache` nor the recording gives a cache size, the cache cannot hold one cluster, or
    /// the policy fails. A policy that replaces [`Stage::Predict`](crate::Stage) is rejected, since it
    /// would have changed the recording.
    pub fn replay(&self, policy: &Policy, cache: Option<Bytes>, device: &Device) -> Result<Replay> {
        let result = replay(&self.0, policy, cache.map(|cache| cache.0), &device.0);
        Ok(Replay { policy: policy.name().into(), result: result.map_err(Error::runtime)? })
    }
}

/// The result of replaying a [`Recording`] with a policy. Rates run from 0 to 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Replay {
    policy: String,
    result: Replayed,
}

impl Replay {
    /// The policy's name.
    pub fn policy(&self) -> &str {
        &self.policy
    }

    /// The size of the cache, or its mean if it followed the recording.
    pub fn cache(&self) -> Bytes {
        Bytes(self.result.cache_bytes)
    }

    /// The fraction of lookups that needed no read. A prefetched cluster counts as a miss. In a model
    /// with a predictor, the lookups are of neurons.
    pub fn hit_rate(&self) -> f64 {
        self.result.all.hit_rate()
    }

    /// The [hit rate](Self::hit_rate) of decode steps only.
    pub fn decode_hit_rate(&self) -> f64 {
        self.result.decode.hit_rate()
    }

    /// The number of cache misses in decode steps.
    pub fn decode_misses(&self) -> u64 {
        let (lookups, hits) = self.result.decode.lookups_and_hits();
        lookups - hits
    }

    /// The total bytes read from flash, not counting the initial fill of the cache.
    pub fn flash_bytes(&self) -> u64 {
        self.result.all.flash_bytes
    }

    /// The bytes read from flash in decode steps.
    pub fn decode_flash_bytes(&self) -> u64 {
        self.result.decode.flash_bytes
    }

    /// The number of tokens in decode steps, including draft tokens, whether accepted or not.
    pub fn decode_tokens(&self) -> u64 {
        self.result.decode_tokens
    }

    /// How many clusters were prefetched.
    pub fn prefetches(&self) -> u64 {
        self.result.all.prefetches
    }

    /// How many prefetched clusters were needed before their reads had completed.
    pub fn late_prefetches(&self) -> u64 {
        self.result.late_prefetches
    }

    /// How many prefetched clusters were not needed by their layer.
    pub fn wasted_prefetches(&self) -> u64 {
        self.result.all.prefetches - self.result.all.useful_prefetches
    }

    /// How long decoding would wait for flash.
    pub fn decode_stall(&self) -> Duration {
        self.result.decode_stall
    }

    /// The simulated decode speed, assuming that compute is limited only by the device's memory bandwidth.
    pub fn decode_tokens_per_second(&self) -> f64 {
        let seconds = self.result.decode_time.as_secs_f64();
        if seconds > 0.0 { self.decode_tokens() as f64 / seconds } else { 0.0 }
    }

    /// Plots the decode hit rate against the cache size as SVG, with one line for each policy.
    #[cfg(feature = "figures")]
    pub fn plot(title: &str, replays: &[Self]) -> String {
        let points = replays.iter().map(|replay| {
            let mib = replay.cache().0 as f64 / f64::from(1 << 20);
            (replay.policy(), (mib, 100.0 * replay.decode_hit_rate()))
        });
        super::plot(title, ["Cache, MiB", "Hits in decoding, %"], points)
    }
}
