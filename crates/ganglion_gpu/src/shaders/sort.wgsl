// A counting sort in one workgroup. It leaves the routes at `job.tiles`, and then as many tiles as the
// list says, of which the last may be empty. No result depends on the order of experts or of their routes.

const MAX_EXPERTS = 1024u;

// How many routes each expert has, and later where its next one goes.
var<workgroup> counts: array<atomic<u32>, MAX_EXPERTS>;
var<workgroup> placed_routes: atomic<u32>;
var<workgroup> placed_tiles: atomic<u32>;

fn set_tile(index: u32, expert: u32, first: u32, count: u32) {
    let at = job.tiles + job.count + 3u * index;
    words[at] = expert;
    words[at + 1u] = first;
    words[at + 2u] = count;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    for (var expert = thread.index; expert < job.experts; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    atomicStore(&placed_routes, 0u);
    atomicStore(&placed_tiles, 0u);
    workgroupBarrier();
    for (var route = thread.index; route < job.count; route += THREADS) {
        let expert = words[job.choices + route];
        if expert < job.experts {
            atomicAdd(&counts[expert], 1u);
        }
    }
    workgroupBarrier();
    for (var expert = thread.index; expert < job.experts; expert += THREADS) {
        let count = atomicLoad(&counts[expert]);
        let first = atomicAdd(&placed_routes, count);
        let first_tile = atomicAdd(&placed_tiles, div_ceil(count, job.tile_rows));
        atomicStore(&counts[expert], first);
        for (var done = 0u; done < count; done += job.tile_rows) {
            set_tile(first_tile + done / job.tile_rows, expert, first + done, min(job.tile_rows, count - done));
        }
    }
    workgroupBarrier();
    for (var route = thread.index; route < job.count; route += THREADS) {
        let expert = words[job.choices + route];
        if expert < job.experts {
            words[job.tiles + atomicAdd(&counts[expert], 1u)] = route;
        }
    }
    for (var index = atomicLoad(&placed_tiles) + thread.index; index < listed(0u); index += THREADS) {
        set_tile(index, 0u, 0u, 0u);
    }
}
