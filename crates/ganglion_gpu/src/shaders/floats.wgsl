// Formats whose block is one float. Each supplies `weight`.

fn load_run(place: Place, run: u32, len: u32) -> array<f32, RUN> {
    var values: array<f32, RUN>;
    for (var index = 0u; index < len; index++) {
        values[index] = weight(place, index);
    }
    return values;
}

fn dot_run(own: array<f32, RUN>, row: u32, col: u32, len: u32) -> f32 {
    var values = own;
    var sum = 0.0;
    for (var index = 0u; index < len; index++) {
        sum += values[index] * load(job.input + row * job.cols + col + index);
    }
    return sum;
}
