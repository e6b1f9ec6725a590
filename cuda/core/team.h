// The loop that every operator runs in. Work is cut into tasks, and a team of threads does each:
// one thread on the CPU; part of a warp, a block or a cluster of blocks on the GPU.
//
//   plan_teams<V>(work, arrays...)     sizes the teams that will read `arrays`
//   launch(call, plan, op)             runs op(team, task) for every task
//   team.rank, team.size, team.sync()
//   team.reduce(state)                 merges the threads' states in a fixed order, for all of them
//   Range<V> range(team, begin, length, plain)
//   range.each(f, arrays...)           f(pack, values...), each pack on one thread of the team
//   range.again(f, arrays...)          the same, from shared memory if the range fitted there
//
// f is compiled twice. If the operator calls its range `plain`, whole packs go to a copy where
// pack.kPlain is true, which may leave out its rare options. Everything else goes to the other.
#pragma once

#include <algorithm>

#include "core/array.h"

namespace jax_ops {

// How many packs a GPU thread has in flight.
constexpr int kUsualDepth = 4;

struct Work {
  int64_t tasks;
  int64_t length;             // Elements in a range, at most.
  bool aligned;               // Every range starts at a multiple of the pack size.
  bool revisited = false;     // Ranges are read twice.
  int column_sums = 0;        // How many ColumnSums a team keeps.
  int64_t side_items = 0;     // Things besides packs that a team shares out.
  int depth = kUsualDepth;    // That of the Range.
  int packs_per_thread = 16;  // At most, if the range is read once and a block has threads enough.
  int threads_to_fill =
      1024;  // How many the kernel's registers leave room for on a multiprocessor.
};

// What a kernel may use on the GPU: registers a thread, and threads a block.
template <int Registers, int Threads = 256>
struct Budget {
  static constexpr int kRegisters = Registers, kThreads = Threads;
};

// Offsets within a range are 32-bit.
constexpr int64_t kMaxRangeLength = (int64_t{1} << 31) - (1 << 20);

template <class A, int Count>
struct Sums {
  Total<A> value[Count] = {};

  template <class Lanes>
  INLINE void combine(const Lanes& lanes) {
    UNROLL for (int i = 0; i < Count; ++i) value[i] = lanes.sum(value[i]);
  }
};

}  // namespace jax_ops

#ifdef __CUDACC__
#include "core/gpu/launch.cuh"
#include "core/gpu/range.cuh"
#else
#include "core/cpu/team.h"
#endif
