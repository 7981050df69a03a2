// Finding a workgroup's share of a matrix that is in pieces: a tile of rows, a piece and a strip of it.
//
// The list has the number of pieces to an expert, how many of those have workgroups of their own, the
// number of strips, and then the table of pieces.

// Rows that go through the same expert.
struct Tile {
    expert: u32,
    first: u32,
    count: u32,
}

struct Share {
    tile: Tile,
    piece: u32,
    strip: u32,
}

struct Piece {
    at: u32,
    first: u32,
    len: u32,
}

fn share_of(thread: Thread) -> Share {
    let across = listed(1u);
    let strips = listed(2u);
    let group = group_of(thread);
    let index = group / strips / across;
    var tile = Tile(0u, index * job.tile_rows, min(job.tile_rows, job.count - index * job.tile_rows));
    if job.tiles != NONE {
        let at = job.tiles + job.count + 3u * index;
        tile = Tile(words[at], words[at + 1u], words[at + 2u]);
    }
    return Share(tile, group / strips % across, group % strips);
}

fn route_of(tile: Tile, index: u32) -> u32 {
    if job.tiles == NONE {
        return tile.first + index;
    }
    return words[job.tiles + tile.first + index];
}

fn piece_of(tile: Tile, index: u32) -> Piece {
    let at = 3u + 3u * (tile.expert * listed(0u) + index);
    return Piece(listed(at), listed(at + 1u), select(0u, listed(at + 2u), tile.count > 0u));
}
