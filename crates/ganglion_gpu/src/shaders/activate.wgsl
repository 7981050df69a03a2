// A thread has one run of one row.

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let share = share_of(thread);
    let piece = piece_of(share.tile, share.piece);
    let runs = max(div_ceil(piece.len, RUN), 1u);
    let item = share.strip * 64u + thread.index;
    if piece.len == 0u || item / runs >= share.tile.count {
        return;
    }
    let route = route_of(share.tile, item / runs);
    let col = item % runs * RUN;
    let len = min(RUN, piece.len - col);
    let first = route * job.len + piece.first + col;
    for (var at = first; at < first + len && job.kind != 0u; at++) {
        store(job.values + at, apply(load(job.values + at), load(job.partners + at)));
    }
    rounded[job.rounded + route * div_ceil(job.len, RUN) + (piece.first + col) / RUN] = round_run(job.values + first, len);
}

// Propagates NaN.
fn relu(value: f32) -> f32 {
    return select(value, 0.0, value < 0.0);
}

// The numbers are those of `Function::encode`.
fn apply(value: f32, partner: f32) -> f32 {
    switch job.kind {
        case 1u: { return value * sigmoid(partner); }
        case 2u: { return value * sigmoid(value) * partner; }
        case 3u: { return value * sigmoid(1.5957691 * value * (1.0 + 0.044715 * value * value)) * partner; }
        case 4u: { return relu(value) * partner; }
        case 5u: { return relu(partner) * relu(partner); }
        default: {
            let gate = min(value, job.limit);
            return gate * sigmoid(job.slope * gate) * (clamp(partner, -job.limit, job.limit) + 1.0);
        }
    }
}
