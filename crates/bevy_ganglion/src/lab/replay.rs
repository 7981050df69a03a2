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
    /// If the file cannot be read, is neither, or is damaged.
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

    /// Whether it says how large the cache was at each step. A CSV does not.
    pub fn has_cache_sizes(&self) -> bool {
        self.0.steps.iter().all(|step| step.cache_bytes.is_some())
    }

    /// Runs a policy's own systems and the engine's own cache over the recording.
    ///
    /// Without a `cache`, its sizes are the recorded ones, and the run's policy has exactly the
    /// run's hits. Only late prefetches and times depend on the simulated `device`.
    ///
    /// # Errors
    ///
    /// If the cache has no size, or no room for a cluster; or if the policy fails. One that
    /// replaces [`Stage::Predict`](crate::Stage) is refused, since it would have changed the recording.
    pub fn replay(&self, policy: &Policy, cache: Option<Bytes>, device: &Device) -> Result<Replay> {
        let result = replay(&self.0, policy, cache.map(|cache| cache.0), &device.0);
        Ok(Replay { policy: policy.name().into(), result: result.map_err(Error::runtime)? })
    }
}

/// What a policy did with a [`Recording`]. Rates run from 0 to 1.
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

    /// The share of all lookups that took no read. A cluster that was prefetched is a miss. In a
    /// model with a predictor the lookups are of neurons.
    pub fn hit_rate(&self) -> f64 {
        self.result.all.hit_rate()
    }

    /// The same, for the steps that decode.
    pub fn decode_hit_rate(&self) -> f64 {
        self.result.decode.hit_rate()
    }

    /// How many lookups missed in the steps that decode.
    pub fn decode_misses(&self) -> u64 {
        let (lookups, hits) = self.result.decode.lookups_and_hits();
        lookups - hits
    }

    /// All that was read, but for the cache's first fill.
    pub fn flash_bytes(&self) -> u64 {
        self.result.all.flash_bytes
    }

    /// What the steps that decode read.
    pub fn decode_flash_bytes(&self) -> u64 {
        self.result.decode.flash_bytes
    }

    /// How many rows those steps had. Drafted tokens count, right or wrong.
    pub fn decode_tokens(&self) -> u64 {
        self.result.decode_tokens
    }

    /// How many clusters were prefetched.
    pub fn prefetches(&self) -> u64 {
        self.result.all.prefetches
    }

    /// How many of those were needed, and had not landed yet.
    pub fn late_prefetches(&self) -> u64 {
        self.result.late_prefetches
    }

    /// How many of them were not needed when their layer came.
    pub fn wasted_prefetches(&self) -> u64 {
        self.result.all.prefetches - self.result.all.useful_prefetches
    }

    /// How long decoding would wait for flash.
    pub fn decode_stall(&self) -> Duration {
        self.result.decode_stall
    }

    /// How fast decoding would be, if compute kept up with the device's memory.
    pub fn decode_tokens_per_second(&self) -> f64 {
        let seconds = self.result.decode_time.as_secs_f64();
        if seconds > 0.0 { self.decode_tokens() as f64 / seconds } else { 0.0 }
    }

    /// An SVG file of the hit rate in decoding against the cache's size, with a line for each policy.
    #[cfg(feature = "figures")]
    pub fn plot(title: &str, replays: &[Self]) -> String {
        let points = replays.iter().map(|replay| {
            let mib = replay.cache().0 as f64 / f64::from(1 << 20);
            (replay.policy(), (mib, 100.0 * replay.decode_hit_rate()))
        });
        super::plot(title, ["Cache, MiB", "Hits in decoding, %"], points)
    }
}
