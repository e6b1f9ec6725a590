// This is the loop for rows so short that each lane of a Vec handles a whole row. A thread group
// holds a tile of consecutive rows, and reads and writes it by column.
//
//   plan_tiles<V>(tasks, shape, arrays...)     Sets shape.rows, the most rows that a tile may have.
//   Tile<V, A> tile(threads, array, shape, first, count)     Starts loading `count` rows.
//   wait_for_tiles()                           Must be called before the tiles are read.
//   tile.lanes(row)                            Returns a view of this thread's rows from `row` on.
//     .get(column), .set(column, values)       Access the same column in every lane.
//     .gather(columns), .scatter(columns, values)     Access a separate column in each lane.
//   for_each_column<V>(width, f, lanes...)     Calls f(column, values...) for each column.
//   set_each_column<V>(width, f, lanes, more...)     Also sets the first view to what f returns.
//   tile.store(array)                          Stores the tile. The dtype must be the loaded one.
//
// The rows in a thread's lanes are threads.size apart. Lanes past `count` rows hold garbage. V is
// FewLanes, or ManyLanes if prefers_many_lanes accepts the width and the total bytes of one row in
// all arrays.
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

namespace jax_ops {

template <bool kSets, class V, class F, class First, class... More>
INLINE void visit_columns(int width, F& f, const First& first, const More&... more) {
  int column = 0;
#ifdef __CUDACC__
  // Inside the loop, a branch on the alignment would add a third to the instructions.
  const auto visit_batches = [&](auto is_aligned) LONG_LAMBDA {
    constexpr bool kAligned = decltype(is_aligned)::value;
    NO_UNROLL for (; column + kColumnBatch <= width; column += kColumnBatch) {
      [&](auto batch, const auto&... others) LONG_LAMBDA {
        UNROLL for (int i = 0; i < kColumnBatch; ++i) {
          if constexpr (kSets) {
            batch.reg[i] = f(column + i, V(batch[i]), V(others[i])...)[0];
          } else {
            f(column + i, V(batch[i]), V(others[i])...);
          }
        }
        if (kSets) first.template set_batch<kAligned>(column, batch);
      }(first.template get_batch<kAligned>(column), more.template get_batch<kAligned>(column)...);
    }
  };
  if constexpr (V::kSize == 1)
    width % kColumnBatch ? visit_batches(std::false_type()) : visit_batches(std::true_type());
#endif
  NO_UNROLL for (; column < width; ++column) {
    if constexpr (kSets) {
      first.set(column, f(column, first.get(column), more.get(column)...));
    } else {
      f(column, first.get(column), more.get(column)...);
    }
  }
}

template <class V, class F, class... Lanes>
INLINE void for_each_column(int width, F f, const Lanes&... lanes) {
  visit_columns<false, V>(width, f, lanes...);
}

template <class V, class F, class... Lanes>
INLINE void set_each_column(int width, F f, const Lanes&... lanes) {
  visit_columns<true, V>(width, f, lanes...);
}

}  // namespace jax_ops
