// The loop that every operator runs in. Work is cut into tasks, and a team of threads does each:
// one thread on the CPU; some of a warp, a block or a cluster of blocks on the GPU.
//
//   plan_teams<V>(work, arrays...)     sizes the teams that will read `arrays`
//   launch(call, plan, op)             runs op(team, task) for every task
//   team.thread, team.size             this thread's number in the team, and how many there are
//   team.reduce(state, context...)     merges the threads' states
//   Range<V> range(team, begin, length, plain)
//   range.each(f, arrays...)           f(pack, values...), each pack on one thread of the team
//   range.again(f, arrays...)          the same, from shared memory if the range fitted there
//
// f is compiled twice. If the operator calls its range `plain`, whole packs go to a copy where
// pack.kPlain is true, which may leave out its rare options. Everything else goes to the other.
//
// The staging contract. Breaking it gives wrong numbers on the GPU alone, so the CPU checks 1 to 4.
//   1. An array that a range reads went through plan_teams before `op` was copied, or has the
//      `plane` of one of its own type that did.
//   2. A range is no longer than Work::length, and its Lookahead is Work::lookahead.
//   3. `again` needs Work::revisited.
//   4. A ColumnSums' number is below Work::column_sums.
//   5. `again` follows `each` on the same range, with no other range read in between. It sees what
//      `each` read, or what store_and_keep put in its place.
//   6. A thread has the same packs in every pass, so passes need no barrier between them. For the
//      same reason a result may overwrite an input, pack by pack, in the last pass.
//
// The reduction contract.
//   1. Every thread of the team calls reduce, equally often. Each gets the same result, and the
//      order of merging depends on the plan alone.
//   2. State() is the identity, and State::combine(peers, context...) merges states by peers.sum,
//      .max, .first and .is_first. Every peer must make the same calls, and the context must be the
//      same for the whole team. The CPU never calls combine.
//   3. The next reduce may follow at once. Within a block, reduce is a barrier: what the team wrote
//      before it, the team can read after it. A team spans blocks only for Work::revisited, and
//      only with any ColumnSums in shared memory.
//   4. A kernel reduces one type of State, which is trivially copyable and at most kMaxStateBytes.
//
// For long tasks that are no loop over packs, plan_blocks gives op(block, task) a Block of up to
// 1024 threads. It has `thread`, `size`, sync() and scratch(), and cannot reduce.
#pragma once

#include <algorithm>

#include "ffi/array.h"
#include "loop/work.h"

namespace jax_ops {

// How many registers a thread may use on the GPU.
template <int Registers>
struct Budget {
  static constexpr int kRegisters = Registers;
};

constexpr size_t kMaxStateBytes = 64;

template <class State>
INLINE void require_reducible() {
  static_assert(std::is_trivially_copyable_v<State>, "a State is copied through shared memory");
  static_assert(sizeof(State) <= kMaxStateBytes && alignof(State) <= 16,
                "the planner leaves Team::reduce no more shared memory than this");
}

template <class A, int Count>
struct Sums {
  Total<A> value[Count] = {};

  template <class Peers>
  INLINE void combine(const Peers& peers) {
    UNROLL for (int i = 0; i < Count; ++i) value[i] = peers.sum(value[i]);
  }
};

// A State for a reduce that is wanted only as a barrier.
struct Barrier {
  template <class Peers>
  INLINE void combine(const Peers&) {}
};

}  // namespace jax_ops

#ifdef __CUDACC__
#include "loop/gpu/launch.cuh"
#include "loop/gpu/range.cuh"
#else
#include "loop/cpu/team.h"
#endif
