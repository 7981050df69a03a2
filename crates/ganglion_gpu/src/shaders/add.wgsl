// A thread has one value.

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let item = group_of(thread) * THREADS + thread.index;
    let row = item / job.len;
    if row >= job.count {
        return;
    }
    var sum = 0.0;
    for (var route = row * job.routes; route < (row + 1u) * job.routes; route++) {
        let weight = load_or(job.weights, route, 1.0);
        if weight != 0.0 {
            sum += weight * load(job.terms + route * job.len + item % job.len);
        }
    }
    store(job.sums + item, job.scale * sum + select(0.0, job.keep * load(job.sums + item), job.keep != 0.0));
}
