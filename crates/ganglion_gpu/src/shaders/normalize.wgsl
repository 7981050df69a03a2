// A workgroup has one row. The list has the row that each reads, unless it starts with `NONE`.

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = group_of(thread);
    let input = job.input + select(listed(row), row, listed(0u) == NONE) * job.len;
    let output = job.output + row * job.len;
    var squares = 0.0;
    for (var index = thread.index; index < job.len; index += THREADS) {
        squares += load(input + index) * load(input + index);
    }
    let scale = inverseSqrt(reduce(thread, vec4(squares), true).x / f32(job.len) + job.epsilon);
    for (var index = thread.index; index < job.len; index += THREADS) {
        store(output + index, load(input + index) * scale * load_or(job.weights, index, 1.0));
    }
    storageBarrier();
    let runs = select(div_ceil(job.len, RUN), 0u, job.rounded == NONE);
    for (var run = thread.index; run < runs; run += THREADS) {
        rounded[job.rounded + row * runs + run] = round_run(output + run * RUN, min(RUN, job.len - run * RUN));
    }
}
