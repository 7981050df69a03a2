// Preparing a product's inputs. A thread has one run of one row.

@compute @workgroup_size(32)
fn round_inputs(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < run_count() {
        round_run(row_at(id.y), id.x);
    }
}

// Turns a cluster's gate products into its neurons' values.
@compute @workgroup_size(32)
fn activate(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= run_count() {
        return;
    }
    let row = row_at(id.y);
    for (var neuron = id.x * RUN; neuron < min((id.x + 1u) * RUN, job.cols); neuron++) {
        let at = row * job.cols + neuron;
        let scale = floats[job.scales_at + row * job.scales_stride + neuron];
        floats[job.input_at + at] = scale * value_of(floats[job.input_at + at], floats[job.up_at + at]);
    }
    round_run(row, id.x);
}

// The numbers are those of `activation` in job.rs.
fn value_of(gate: f32, up: f32) -> f32 {
    switch job.activation {
        case 0u: { return gate * sigmoid(gate) * up; }
        case 1u: { return gate * sigmoid(1.5957691 * gate * (1.0 + 0.044715 * gate * gate)) * up; }
        case 2u: { return max(gate - job.threshold, 0.0) * up; }
        case 3u: { return max(gate, 0.0) * max(up, 0.0); }
        default: { return select(0.0, gate, gate >= job.threshold) * up; }
    }
}

// WGSL leaves an overflow undefined.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn round_run(row: u32, run: u32) {
    var quads: array<vec4<f32>, 8>;
    var largest = 0.0;
    for (var index = 0u; index < min(RUN, job.cols - run * RUN); index++) {
        let value = floats[job.input_at + row * job.cols + run * RUN + index];
        quads[index / 4u][index % 4u] = value;
        largest = max(largest, abs(value));
    }
    var out: Rounded;
    out.scale = largest / 127.0;
    let factor = select(0.0, 127.0 / max(largest, 1e-30), largest > 1e-30);
    for (var quad = 0u; quad < 8u; quad++) {
        let codes = round(quads[quad] * factor);
        out.codes[quad] = pack4xI8(vec4<i32>(codes));
        out.sums[quad / 4u] += dot(codes, vec4(1.0));
    }
    rounded[job.rounded_at + row * run_count() + run] = out;
}
