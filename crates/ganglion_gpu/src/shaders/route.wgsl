// A workgroup has one row. An expert's rank is the number of those that beat it.

// As in the CPU's router.
const SIGMOID_SUM_FLOOR = 1e-6;

// An expert's weight before it is normalized.
fn affinity(scores: u32, expert: u32, peak: f32) -> f32 {
    let score = load(scores + expert);
    return select(exp(score - peak), score - load_or(job.choice_bias, expert, 0.0), job.is_sigmoid != 0u);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let scores = job.scores + group_of(thread) * job.experts;
    let routes = group_of(thread) * job.chosen;
    for (var expert = thread.index; expert < job.experts && job.is_sigmoid != 0u; expert += THREADS) {
        store(scores + expert, sigmoid(load(scores + expert)) + load_or(job.choice_bias, expert, 0.0));
    }
    storageBarrier();
    for (var expert = thread.index; expert < job.experts; expert += THREADS) {
        let own = load(scores + expert);
        var rank = 0u;
        for (var other = 0u; other < job.experts; other++) {
            let score = load(scores + other);
            rank += u32(score > own || (score == own && other < expert));
        }
        if rank < job.chosen {
            words[job.choices + routes + rank] = expert;
        }
    }
    storageBarrier();

    let peak = load(scores + words[job.choices + routes]);
    // Over the chosen experts, and over all.
    var sums = vec4(0.0);
    for (var index = thread.index; index < job.experts; index += THREADS) {
        if index < job.chosen {
            sums.x += affinity(scores, words[job.choices + routes + index], peak);
        }
        sums.y += affinity(scores, index, peak);
    }
    sums = reduce(thread, sums, true);
    let totals = select(sums.xy, vec2(sums.x + SIGMOID_SUM_FLOOR, 1.0), job.is_sigmoid != 0u);
    let total = select(totals.y, totals.x, job.normalizes != 0u);
    for (var rank = thread.index; rank < job.chosen; rank += THREADS) {
        let expert = words[job.choices + routes + rank];
        let scale = load_or(job.expert_scales, expert, job.scale);
        store(job.weights + routes + rank, affinity(scores, expert, peak) / total * scale);
    }
}
