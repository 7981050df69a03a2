//! Dividing the GPU's memory: activations first, then the KV cache, the fixed weights, and clusters.

use ganglion_gpu::{Info, has_shader};
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::{Bytes, PageKind, Plan, SlicedTensor};

use super::{Activations, Support};
use crate::{compute::BAND_ROWS, weights::Model};

/// The maximum sizes of a staging buffer and of the streaming window.
const STAGING_BYTES: usize = 16 << 20;
const WINDOW_BYTES: usize = 64 << 20;

#[derive(Debug, PartialEq)]
pub(super) struct Allotment {
    pub activations: Activations,
    /// The size of the buffer that weights stream through.
    pub window: usize,
    /// How many pages of the KV cache it holds, by [`PageKind`].
    pub pages: [usize; 2],
    /// How many of the first layers have their matrices resident, and whether the output matrix is.
    pub layers: usize,
    pub has_output: bool,
    /// How many of each layer's clusters are resident.
    pub clusters: Vec<usize>,
    /// What all that takes on the device, and of the budget.
    pub device_bytes: usize,
    pub budget_bytes: usize,
}

impl Allotment {
    /// The best division of the memory that `plan` allows, or `None` if that is too little. A GPU that
    /// `is_slow` at decoding gets no copies of weights that would count against the budget.
    pub fn fit(
        model: &Model,
        support: &[Support],
        plan: &Plan,
        (info, is_slow): (&Info, bool),
    ) -> Option<Self> {
        let dense = plan.dense?;
        let card = info.own_memory.map(|safe| dense.asked.map_or(safe, Bytes::to_usize));
        let (budget, device) =
            (dense.allowance, card.unwrap_or(dense.allowance.min(info.shared_memory)));
        let slices = support
            .iter()
            .flat_map(|it| &it.matrices)
            .chain([&model.output])
            .map(|it| it.slice_bytes(0));
        let largest = slices.chain(support.iter().map(Support::slot_bytes)).max()?;
        let window = [device / 16, WINDOW_BYTES, info.largest_buffer, model.footprint.whole() / 4]
            .into_iter()
            .min()?
            .max(largest);
        let staging =
            (budget / 16).min(STAGING_BYTES).min(model.footprint.whole()).next_multiple_of(1 << 16);

        // Up to half goes to the activations, unless even a step that decodes needs more.
        let most_rows = plan.tuning.prefill_chunk.min(plan.context).max(BAND_ROWS);
        let choices = std::iter::successors(Some(most_rows), |&rows| {
            (rows > BAND_ROWS).then(|| (rows / 2).max(BAND_ROWS))
        });
        let (activations, scratch, host) = choices.into_iter().find_map(|rows| {
            let mut activations = Activations::new(model, support, &plan.widths, rows);
            activations.sizes.staging = staging;
            let buffers = activations.sizes.device_bytes();
            // A group that is being loaded has a slot of its own.
            let (scratch, host) = (
                window + buffers.iter().sum::<usize>(),
                activations.sizes.host_bytes() + 2 * largest,
            );
            let taken = scratch + if card.is_some() { 0 } else { host };
            let fits =
                taken <= if rows > BAND_ROWS { device / 2 } else { device } && host <= budget;
            (fits && buffers.into_iter().chain([window]).all(|it| it <= info.largest_buffer))
                .then_some((activations, scratch, host))
        })?;
        let room = device - scratch - if card.is_some() { 0 } else { host };

        let keeps_weights = card.is_some() || !is_slow;
        let fixed: Vec<_> = support.iter().map(|it| size_of_all(&it.matrices)).collect();
        let output = has_shader(model.output.tensor.format).then(|| size_of_all(&[model.output]));
        let all_clusters: usize =
            support.iter().map(|it| it.clusters.len() * it.slot_bytes()).sum();
        let weights = fixed.iter().sum::<usize>() + output.unwrap_or(0) + all_clusters;
        let for_cache = if keeps_weights { room.saturating_sub(weights) } else { 0 }.max(room / 4);
        let (pages, cache) = fit_pages(
            model,
            support,
            (plan.context, activations.rows),
            (for_cache, info.largest_buffer),
        );

        let mut left = room - cache;
        let mut afford = |bytes: usize| {
            keeps_weights && left.checked_sub(bytes).map(|rest| left = rest).is_some()
        };
        let layers = fixed.iter().take_while(|&&bytes| afford(bytes)).count();
        let has_output = output.is_some_and(&mut afford);
        // The same share of every layer, so that the CPU has some of each.
        let share = if keeps_weights { left.min(all_clusters) } else { 0 } as u128;
        let mut clusters = Vec::new();
        for layer in support {
            let count =
                (layer.clusters.len() as u128 * share / all_clusters.max(1) as u128) as usize;
            left -= count * layer.slot_bytes();
            clusters.push(count);
        }
        let device_bytes = scratch + room - left;
        let budget_bytes = host + if card.is_some() { 0 } else { device_bytes };
        Some(Self {
            activations,
            window,
            pages,
            layers,
            has_output,
            clusters,
            device_bytes,
            budget_bytes,
        })
    }
}

fn size_of_all(matrices: &[SlicedTensor]) -> usize {
    matrices.iter().map(|it| it.tensor.bytes() as usize).sum()
}

/// How many pages of each kind fit in some `room`, and what they take. Two sequences' are enough.
fn fit_pages(
    model: &Model,
    support: &[Support],
    (context, rows): (usize, usize),
    (room, largest_buffer): (usize, usize),
) -> ([usize; 2], usize) {
    let (mut bytes, mut most) = ([0; 2], 2 * context.div_ceil(PAGE_POSITIONS));
    for (layer, support) in model.layers.iter().zip(support) {
        if let Some(shape) = support.cache(layer) {
            bytes[layer.kv.kind as usize] += shape.slot_bytes();
            most = most.min(largest_buffer / shape.slot_bytes());
        }
    }
    let [global, windowed] = bytes;
    let window =
        model.footprint.window.map_or(0, |it| 2 * it.most_pages() + rows.div_ceil(PAGE_POSITIONS));
    let window = window.min(most).min(room / (global + windowed).max(1));
    let mut pages = [0; 2];
    pages[PageKind::Window as usize] = window;
    pages[PageKind::Global as usize] = most.min((room - window * windowed) / global.max(1));
    (pages, pages[0] * bytes[0] + pages[1] * bytes[1])
}
