// This is the loop for rows so short that each lane of a Vec handles a whole row. A thread group
// holds a tile of consecutive rows, and reads and writes it by column.
//
//   plan_tiles<V>(tasks, shape, arrays...)     Sets shape.rows, the most rows that a tile may have.
//   Tile<V, A> tile(threads, array, shape, first, count)     Starts loading `count` rows.
//   wait_for_tiles()                           Must be called before the tiles are read.
//   tile.lanes(row)                            Returns a view of this thread's rows from `row` on.
//     .get(column), .set(column, values)       Access the same column in every lane.
//     .gather(columns), .scatter(columns, values)     Access a separate column in each lane.
//   tile.store(array)                          Stores the tile. The dtype must be the loaded one.
//
// The rows in a thread's lanes are threads.size apart. Lanes past `count` rows hold garbage. V is
// FewLanes, or ManyLanes if has_room_for_many_lanes accepts the total bytes of one row in all
// arrays.
#pragma once

#include "loop/thread_group.h"

namespace jax_ops {

constexpr int kMaxTileWidth = 512;

struct TileShape {
  int width, rows;
};

}  // namespace jax_ops

#ifdef __CUDACC__
#include "loop/gpu/tile.cuh"
#else
#include "loop/cpu/tile.h"
#endif
