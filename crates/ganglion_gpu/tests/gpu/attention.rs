use ganglion_gpu::kernels::{Attend, CacheShape, Sequence, Store};
use ganglion_kernels::{Attention, GridMut, HeadPage, KvFormat, PAGE_POSITIONS};

use crate::{SCALAR, assert_close, gpus, noise, read};

const KV_HEADS: usize = 2;
const SCALE: f32 = 0.7;

/// The CPU's results for the last `rows` positions.
fn on_the_cpu(
    [keys, values, queries, sinks]: [&[f32]; 4],
    rows: usize,
    attend: Attend,
) -> Vec<f32> {
    let (Attend { heads, head_dim, window, .. }, group) = (attend, attend.heads / KV_HEADS);
    let (layout, len) = (
        HeadPage { format: KvFormat::F16, head_dim, latent: None },
        keys.len() / KV_HEADS / head_dim,
    );
    let (mut out, mut scratch) =
        (vec![0.0; rows * heads * head_dim], vec![0.0; Attention::SCRATCH]);
    for (col, out) in GridMut::new(&mut out, heads * head_dim).strips(|_| group * head_dim) {
        let (head, mut pages) =
            (col / group / head_dim, vec![vec![0; layout.bytes()]; len.div_ceil(PAGE_POSITIONS)]);
        for position in 0..len {
            let at = (position * KV_HEADS + head) * head_dim;
            SCALAR.store_kv(
                layout,
                &mut pages[position / PAGE_POSITIONS],
                position,
                &keys[at..][..head_dim],
                &values[at..][..head_dim],
            );
        }
        let attention = Attention {
            layout,
            pages: &|index| &pages[index],
            queries: &queries[col..],
            stride: heads * head_dim,
            position: len - rows,
            scale: SCALE,
            window: window.unwrap_or(usize::MAX),
            sinks: attend.sinks.map_or(&[], |_| &sinks[head * group..]),
            selected: &[],
        };
        SCALAR.attend(attention, out, &mut scratch);
    }
    out
}

#[test]
fn on_a_gpu_attention_is_the_scalar_kernels_for_two_sequences_at_once() {
    const QUERIES: usize = 1 << 19;
    const OUTPUT: usize = 3 << 18;

    for mut gpu in gpus() {
        for (heads, head_dim, window, has_sinks, lens) in [
            (2, 64, None, false, [300, 1]),
            (6, 40, Some(37), true, [290, 70]),
            (16, 512, None, true, [40, 9]),
        ] {
            let (width, sinks) = (KV_HEADS * head_dim, noise(9, heads));
            let cache =
                gpu.cache_buffer(32 * CacheShape { kv_heads: KV_HEADS, head_dim }.slot_bytes());
            let sinks_at = has_sinks.then_some(OUTPUT - heads);
            let attend = Attend {
                queries: QUERIES,
                heads,
                kv_heads: KV_HEADS,
                head_dim,
                scale: SCALE,
                window,
                sinks: sinks_at,
                output: OUTPUT,
                ..Attend::default()
            };
            gpu.write(OUTPUT - heads, &sinks);
            let (mut sequences, mut expected, mut first_row) = (Vec::new(), Vec::new(), 0);
            for (index, len) in lens.into_iter().enumerate() {
                let (rows, seed) = (len.min(7), 10 * index as u64);
                let [keys, values, queries] =
                    [(1, len * width), (2, len * width), (3, rows * heads * head_dim)]
                        .map(|(own, len)| noise(seed + own, len));
                // The two sequences' slots are shuffled together.
                let slots: Vec<_> = (0..len.div_ceil(PAGE_POSITIONS))
                    .map(|page| (31 - 2 * page - index) as u32)
                    .collect();
                gpu.write(0, &[&keys[..], &values].concat());
                let whole = Sequence { rows: 0..len, position: 0, first_page: 0, slots };
                gpu.store(
                    cache,
                    std::slice::from_ref(&whole),
                    Store { keys: 0, values: keys.len(), kv_heads: KV_HEADS, head_dim },
                );
                gpu.write(QUERIES + first_row * heads * head_dim, &queries);
                let first_page =
                    (len - rows + 1).saturating_sub(window.unwrap_or(len)) / PAGE_POSITIONS;
                sequences.push(Sequence {
                    rows: first_row..first_row + rows,
                    position: len - rows,
                    first_page,
                    slots: whole.slots[first_page..].to_vec(),
                });
                expected.extend(on_the_cpu([&keys, &values, &queries, &sinks], rows, attend));
                first_row += rows;
            }
            gpu.attend(cache, &sequences, attend);
            // Both keep keys and values in sixteen bits.
            assert_close(
                &read(&mut gpu, OUTPUT, expected.len()),
                &expected,
                3e-3,
                (heads, head_dim),
            );
        }
    }
}
