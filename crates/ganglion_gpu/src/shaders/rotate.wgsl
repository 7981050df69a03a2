// A thread has one pair of one head.

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let item = group_of(thread) * THREADS + thread.index;
    let head = item / job.pairs;
    let pair = item % job.pairs;
    if head < job.count * job.heads {
        let rotation = job.rotations + head / job.heads * job.stride + pair;
        let cosine = load(rotation);
        let sine = load(rotation + job.pairs);
        let at = job.values + head * job.head_dim + pair;
        let x = load(at);
        let y = load(at + job.pairs);
        store(at, x * cosine - y * sine);
        store(at + job.pairs, y * cosine + x * sine);
    }
}
