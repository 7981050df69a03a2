// A sum or a maximum over a workgroup of `THREADS`, on a device that has subgroups.

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(num_subgroups) subgroups: u32,
}

var<workgroup> shares: array<vec4<f32>, THREADS / 4u>;

fn reduce(thread: Thread, value: vec4<f32>, is_sum: bool) -> vec4<f32> {
    let share = select(subgroupMax(value), subgroupAdd(value), is_sum);
    workgroupBarrier();
    if thread.lane == 0u {
        shares[thread.subgroup] = share;
    }
    workgroupBarrier();
    var all = shares[0];
    for (var index = 1u; index < thread.subgroups; index++) {
        all = select(max(all, shares[index]), all + shares[index], is_sum);
    }
    return all;
}
