// A layer's KV cache. A slot holds one page, and has for each head, in words:
//
// keys    [head_dim / 2][PAGE]  Pairs of 16-bit codes. A thread scores a position, so those are neighbours.
// scales  [PAGE]                What each key's codes are multiplied by.
// values  [PAGE][head_dim / 2]  Pairs of F16. A thread mixes a pair, so those are neighbours.
//
// The list has the number of sequences, a `Sequence` for each, and then their pages' slots.

const PAGE = 32u;

@group(1) @binding(0) var<storage, read_write> cache: array<u32>;

struct Sequence {
    first_row: u32,
    rows: u32,
    position: u32,
    // Where the slot of its page 0 would be in the list.
    slots: u32,
}

// A workgroup's sequence, and its number among that sequence's.
struct Turn {
    sequence: Sequence,
    group: u32,
}

// Each sequence has `per_row` items per row, in workgroups of `per_group`, repeated `times` times.
fn turn_of(thread: Thread, per_row: u32, per_group: u32, times: u32) -> Turn {
    var group = group_of(thread);
    var at = 1u;
    for (var index = 1u; index < listed(0u); index++) {
        let groups = div_ceil(listed(at + 1u) * per_row, per_group) * times;
        if group < groups {
            break;
        }
        group -= groups;
        at += 4u;
    }
    return Turn(Sequence(listed(at), listed(at + 1u), listed(at + 2u), listed(at + 3u)), group);
}

// Where a position's first pair of keys, its scale and its first pair of values are.
fn places_of(sequence: Sequence, head: u32, position: u32) -> vec3<u32> {
    let pairs = job.head_dim / 2u;
    let start = (listed(sequence.slots + position / PAGE) * job.kv_heads + head) * PAGE * (job.head_dim + 1u);
    let at = position % PAGE;
    return start + vec3(at, PAGE * pairs + at, PAGE * (pairs + 1u) + at * pairs);
}
