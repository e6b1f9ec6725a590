// For rows so short that each lane of a vector takes a whole one. A team holds a tile of
// consecutive rows, and reads and writes it by column.
//
//   plan_tiles<V>(tasks, shape, arrays...)   sets shape.rows, the most that a tile may have
//   Tile<V, A> tile(team, array, shape, first, count)    starts loading `count` rows
//   await_tiles()                            comes before the team's tiles are read
//   tile.lanes(row)                          that row and the next of this thread, which have
//     .get(column), .set(column, values)
//     .pick(columns), .place(columns, values)    a column of its own for each lane
//   tile.store(array)                        of the same type as the one that was loaded
//
// A thread's lanes are team.size rows apart. Those past `count` hold anything. V is FewLanes, or
// ManyLanes if has_room_for_many(bytes of a row in all the arrays).
#pragma once

#include "loop/team.h"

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
