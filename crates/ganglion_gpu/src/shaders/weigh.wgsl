// A workgroup has one row.

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = group_of(thread);
    var sum = 0.0;
    for (var index = thread.index; index < job.len; index += THREADS) {
        sum += load(job.input + row * job.len + index) * load(job.vector + index);
    }
    let product = reduce(thread, vec4(sum), true).x;
    if thread.index == 0u {
        store(job.output + row, sigmoid(product));
    }
}
