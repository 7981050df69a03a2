// A sum or a maximum over a workgroup of `THREADS`, on any device.

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) group: vec3<u32>,
}

var<workgroup> shares: array<vec4<f32>, THREADS>;

fn reduce(thread: Thread, value: vec4<f32>, is_sum: bool) -> vec4<f32> {
    workgroupBarrier();
    shares[thread.index] = value;
    for (var step = THREADS / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if thread.index < step {
            let own = shares[thread.index];
            let other = shares[thread.index + step];
            shares[thread.index] = select(max(own, other), own + other, is_sum);
        }
    }
    workgroupBarrier();
    return shares[0];
}
