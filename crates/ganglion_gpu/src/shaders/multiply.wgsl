// A matrix times a tile of up to `TILE` rows. A workgroup has `WIDTH` outputs, and `PARTS` threads share
// the runs of each. Neighbouring threads have neighbouring rows of a panel, and so read neighbouring words.
//
// A format supplies `BLOCK_LEN`, `BLOCK_BYTES` and, through its kind, `load_run` and `dot_run`.

var<workgroup> partial: array<f32, WIDTH * PARTS>;

@compute @workgroup_size(WIDTH * PARTS)
fn main(thread: Thread) {
    let share = share_of(thread);
    let tile = share.tile;
    let part = thread.index / WIDTH;
    let row = share.strip * WIDTH + thread.index % WIDTH;
    let cuts_columns = job.cuts_columns != 0u;

    var inputs: array<u32, TILE>;
    for (var index = 0u; index < TILE; index++) {
        inputs[index] = route_of(tile, select(0u, index, index < tile.count)) / max(job.fan_out, 1u);
    }

    var sums: array<f32, TILE>;
    var output = row;
    var bias = 0.0;
    // If none of the column ranges is in this buffer, the output must still be zeroed.
    var is_written = cuts_columns && job.accumulates == 0u && row < job.outputs;
    for (var index = 0u; index < select(1u, listed(0u), cuts_columns); index++) {
        let piece = piece_of(tile, share.piece + index);
        // Each is a start and a length.
        let rows = select(vec2(piece.first, piece.len), vec2(0u, job.outputs), cuts_columns);
        let cols = select(vec2(0u, job.cols), vec2(piece.first, piece.len), cuts_columns);
        if piece.len == 0u || row >= rows.y {
            continue;
        }
        is_written = true;
        output = rows.x + row;
        if cols.x == 0u {
            bias = load_or(job.bias, tile.expert * job.outputs + output, 0.0);
        }
        let panel = piece.at + row / LANES * (cols.y / BLOCK_LEN) * LANES * BLOCK_BYTES;
        for (var col = part * RUN; col < cols.y; col += PARTS * RUN) {
            let len = min(RUN, cols.y - col);
            let place = Place(panel + col / BLOCK_LEN * LANES * BLOCK_BYTES, row % LANES);
            let own = load_run(place, col % BLOCK_LEN / RUN, len);
            for (var at = 0u; at < TILE; at++) {
                if at < tile.count {
                    sums[at] += dot_run(own, inputs[at], cols.x + col, len);
                }
            }
        }
    }

    // Only a tile of one row has several parts.
    if PARTS > 1u {
        partial[thread.index] = sums[0];
        workgroupBarrier();
        for (var other = 1u; other < PARTS && part == 0u; other++) {
            sums[0] += partial[other * WIDTH + thread.index];
        }
    }
    for (var index = 0u; index < TILE; index++) {
        if index < tile.count && is_written && part == 0u {
            let at = job.output + route_of(tile, index) * job.stride + output;
            store(at, sums[index] + bias + select(0.0, load(at), job.accumulates != 0u));
        }
    }
}
