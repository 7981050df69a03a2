// A workgroup has four queries of one KV head, one in each component of its vectors. It takes `THREADS`
// positions at a time with a running softmax: first a thread scores each, and then a thread mixes each
// pair of dimensions over a share of them.

const MAX_HEAD_DIM = 512u;
const LOWEST = -1e30;

// By dimension. At the end it has each thread's mixed pair.
var<workgroup> queries: array<vec4<f32>, MAX_HEAD_DIM>;
var<workgroup> weights: array<vec4<Half>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let sharing = job.heads / job.kv_heads;
    let turn = turn_of(thread, sharing, 4u, job.kv_heads);
    let sequence = turn.sequence;
    let kv_head = turn.group % job.kv_heads;
    // The last query stands in for any that are missing.
    let items = min(turn.group / job.kv_heads * 4u + vec4(0u, 1u, 2u, 3u), vec4(sequence.rows * sharing - 1u));
    let heads = kv_head * sharing + items % sharing;
    let starts = ((sequence.first_row + items / sharing) * job.heads + heads) * job.head_dim;
    let ends = sequence.position + items / sharing + 1u;
    let firsts = ends - min(ends, vec4(job.window));

    let periods = (ends - 1u) / max(job.temperature_period, 1u);
    let scales = job.scale * (1.0 + job.temperature_rate * log(1.0 + vec4<f32>(periods)));
    for (var index = thread.index; index < job.head_dim; index += THREADS) {
        let at = job.queries + starts + index;
        queries[index] = scales * vec4(load(at.x), load(at.y), load(at.z), load(at.w));
    }
    workgroupBarrier();

    let pairs = job.head_dim / 2u;
    let parts = THREADS / pairs;
    let pair = thread.index % pairs;
    let part = thread.index / pairs;
    var peak = vec4(
        load_or(job.sinks, heads.x, LOWEST), load_or(job.sinks, heads.y, LOWEST),
        load_or(job.sinks, heads.z, LOWEST), load_or(job.sinks, heads.w, LOWEST),
    );
    var total = vec4(f32(job.sinks != NONE && thread.index == 0u));
    var mixed = array(vec4(0.0), vec4(0.0));
    for (var first = firsts.x; first < ends.w; first += THREADS) {
        let position = first + thread.index;
        let is_seen = (vec4(position) >= firsts) & (vec4(position) < ends);
        var score = vec4(0.0);
        if position < ends.w {
            let places = places_of(sequence, kv_head, position);
            for (var index = 0u; index < pairs; index++) {
                let key = unpack2x16snorm(cache[places.x + index * PAGE]);
                score += queries[2u * index] * key.x + queries[2u * index + 1u] * key.y;
            }
            score *= bitcast<f32>(cache[places.y]);
        }
        let higher = max(peak, reduce(thread, select(vec4(LOWEST), score, is_seen), false));
        let correction = exp(max(peak - higher, vec4(-100.0)));
        let weight = vec4<Half>(select(vec4(0.0), exp(score - higher), is_seen));
        peak = higher;
        total = total * correction + vec4<f32>(weight);
        weights[thread.index] = weight;
        workgroupBarrier();

        mixed = array(mixed[0] * correction, mixed[1] * correction);
        for (var index = part; index < min(THREADS, ends.w - first) && part < parts; index += parts) {
            let value = unpack2x16float(cache[places_of(sequence, kv_head, first + index).z + pair]);
            mixed[0] += vec4<f32>(weights[index]) * value.x;
            mixed[1] += vec4<f32>(weights[index]) * value.y;
        }
    }

    total = reduce(thread, total, true);
    queries[2u * thread.index] = mixed[0];
    queries[2u * thread.index + 1u] = mixed[1];
    workgroupBarrier();
    for (var index = thread.index; index < job.head_dim; index += THREADS) {
        var sum = vec4(0.0);
        for (var other = 0u; other < parts; other++) {
            sum += queries[other * job.head_dim + index];
        }
        for (var query = 0u; query < 4u; query++) {
            store(job.output + starts[query] + index, sum[query] / total[query]);
        }
    }
}
