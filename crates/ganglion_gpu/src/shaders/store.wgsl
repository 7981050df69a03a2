// A thread has one head of one row.

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let turn = turn_of(thread, job.kv_heads, 64u, 1u);
    let item = turn.group * 64u + thread.index;
    if item >= turn.sequence.rows * job.kv_heads {
        return;
    }
    let places = places_of(turn.sequence, item % job.kv_heads, turn.sequence.position + item / job.kv_heads);
    let source = (turn.sequence.first_row * job.kv_heads + item) * job.head_dim;
    var scale = 1e-30;
    for (var index = 0u; index < job.head_dim; index++) {
        scale = larger(scale, load(job.keys + source + index));
    }
    cache[places.y] = bitcast<u32>(scale);
    for (var pair = 0u; pair < job.head_dim / 2u; pair++) {
        let at = source + 2u * pair;
        cache[places.x + pair * PAGE] = pack2x16snorm(vec2(load(job.keys + at), load(job.keys + at + 1u)) / scale);
        cache[places.z + pair] = pack2x16float(vec2(load(job.values + at), load(job.values + at + 1u)));
    }
}
