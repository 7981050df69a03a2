//! Downloading new keys and values to the CPU's pages while the GPU keeps working.
//!
//! Each layer appends its keys and values to a buffer, the journal. When that is full it is downloaded, and
//! the CPU stores the download while the GPU refills the journal.

use std::mem;

use bevy_ecs::prelude::*;
use ganglion_gpu::{Channel, Gpu};

use super::GpuLayer;
use crate::{kv::KvCache, layers::attend::store_rows};

#[derive(Default, Resource)]
pub(super) struct Journal {
    /// The layers whose keys and values it has, and how many words those are.
    written: Vec<usize>,
    words: usize,
    /// The layers of the download that is under way.
    sent: Vec<usize>,
}

impl Journal {
    /// Drops whatever an abandoned step has left.
    pub fn restart(&mut self, gpu: &mut Gpu) {
        if !self.sent.is_empty() {
            _ = gpu.finish();
        }
        *self = Self::default();
    }

    /// Where the current layer is to put its `words` of keys and then values.
    pub fn reserve(
        &mut self,
        words: usize,
        layer: &mut GpuLayer,
        caches: &mut Query<&mut KvCache>,
    ) -> Result<usize> {
        if self.words + words
            > layer.offload.activations.sizes.downloads[Channel::Background as usize]
        {
            self.send(layer, caches)?;
            layer.offload.gpu.submit();
        }
        self.written.push(layer.index);
        self.words += words;
        Ok(layer.offload.activations.journal + self.words - words)
    }

    /// Records a download of what has been written, once the one before it has been stored.
    pub fn send(&mut self, layer: &mut GpuLayer, caches: &mut Query<&mut KvCache>) -> Result {
        self.receive(layer, caches)?;
        let start = layer.offload.activations.journal;
        layer
            .offload
            .gpu
            .download(Channel::Background, Some(start..start + mem::take(&mut self.words)));
        mem::swap(&mut self.written, &mut self.sent);
        Ok(())
    }

    /// Waits for the download that is under way, if one is, and stores it.
    pub fn receive(&mut self, layer: &mut GpuLayer, caches: &mut Query<&mut KvCache>) -> Result {
        let (&mut GpuLayer { compute, model, batch, .. }, mut outcome) = (&mut *layer, Ok(()));
        if self.sent.is_empty() {
            return Ok(());
        }
        _ = compute.pool.stall(|| layer.offload.gpu.wait_for(Channel::Background));
        _ = layer.offload.gpu.receive(Channel::Background, |mut all| {
            outcome = self.sent.iter().try_for_each(|&index| {
                let attention =
                    model.layers[index].attention().ok_or("a layer without attention has keys")?;
                let len = batch.rows() * attention.kv_heads * attention.head_dim;
                let rows = [(); 2].map(|()| all.split_off(..len).unwrap_or_default());
                store_rows(compute, (model, index), batch, rows, caches)
            });
        });
        self.sent.clear();
        outcome
    }
}
