// What a GEMM's main loop hands to its epilogue, and how an epilogue is composed of steps. Nothing
// here depends on the architecture.
#pragma once

#include "gemm/schedule.cuh"

namespace jax_ops::gemm {

// One thread's share of 16 x kWarpN float32 accumulators of a warp, in the layout that mma.sync and
// wgmma have in common. The thread has two rows, which are eight apart. In each of them it has two
// adjacent columns out of every eight, and the other three threads of its quad have the rest.
template <int kWarpN>
struct AccumulatorFragment {
  static constexpr int kRows = 2, kWidth = kWarpN, kSize = kWarpN / 2;

  float values[kSize];

  INLINE float& operator[](int i) { return values[i]; }
  INLINE float operator[](int i) const { return values[i]; }

  // This is an assignment for use inside a branch.
  INLINE void assign(const AccumulatorFragment& other) {
    UNROLL for (int i = 0; i < kSize; ++i) fence_value(values[i] = other[i]);
  }

  // Returns which of the thread's rows value i is in, from 0 to kRows - 1.
  static INLINE int row_of(int i) { return i / 2 % 2; }
  // Returns the column of value i, counted from the thread's first column. In an unrolled loop this
  // is a constant. Code that keeps it apart from the first column needs no register per column.
  static INLINE int offset_of(int i) { return i / 4 * 8 + i % 2; }
  // Returns whether the thread has the column at this offset from its first one.
  static INLINE bool has_offset(uint32_t offset) { return offset < kWarpN && offset % 8 < 2; }

  // Returns the value of row r at an offset that the thread has. Indexing `values` with a variable
  // would move them from registers to local memory, so this is a binary tree of selections.
  template <int kFirst = 0, int kCount = kWarpN / 4>
  INLINE float at(int r, uint32_t offset) const {
    if constexpr (kCount == 1) {
      return values[kFirst / 2 * 4 + r * 2 + kFirst % 2];
    } else {
      constexpr int kHalf = kCount / 2, kOffsetBit = kHalf == 1 ? 1 : 4 * kHalf;
      const float low = at<kFirst, kHalf>(r, offset), high = at<kFirst + kHalf, kHalf>(r, offset);
      return offset & kOffsetBit ? high : low;
    }
  }
};

// Where a fragment lies in the output, as one of its threads sees them.
struct WarpTile {
  const Shape* shape;
  int m, n, split, gemm;  // These are as in WorkTile, except that (m, n) is the fragment's corner.
  int warp, lane;
  uint32_t staging;  // The warp has this shared memory to itself, for a tile store.

  // Returns the output row of the thread's row r.
  INLINE int row(int r) const { return m + lane / 4 + 8 * r; }
  INLINE bool has_row(int r) const { return row(r) < shape->m; }
  INLINE int first_column() const { return n + lane % 4 * 2; }
  INLINE bool is_first_in_quad() const { return lane % 4 == 0; }
};

// Says how soon the L2 cache is to give up what a tile store writes.
enum Eviction { kEvictNormal, kEvictFirst };

// These 16 bytes move in one instruction.
template <class T>
struct alignas(16) Chunk {
  T values[16 / sizeof(T)];
};

// Reduces a value across the four threads that share a row, and gives all of them the result.
template <class T, class Combine>
INLINE T quad_reduce(T x, Combine combine) {
  x = combine(x, shuffle_xor(x, 1));
  return combine(x, shuffle_xor(x, 2));
}

// The base of an epilogue step. A step is constructed on the host, and has two device methods.
// `load(state)` runs before the tile's main loop, which hides the latency of its loads.
// `apply(state, fragment)` runs after the main loop, and may read, change or store the fragment.
struct EpilogueStep {
  template <class State>
  INLINE void load(State&) const {}
};

// Runs the steps in order on each tile. State derives from WarpTile, and holds the registers in
// which a step passes values from `load` to `apply`, or on to later steps. Its constant
// kHasShortK says that K is never 0, and is so short that the work between two tiles matters.
template <class State, class... Steps>
struct Epilogue : Steps... {
  static constexpr bool kHasShortK = State::kHasShortK;

  template <class Arguments>
  explicit Epilogue(const Arguments& arguments) : Steps(arguments)... {}

  INLINE State load(const WarpTile& tile) const {
    State state{tile};
    (Steps::load(state), ...);
    return state;
  }
  template <class Fragment>
  INLINE void apply(State& state, Fragment& fragment) const {
    (Steps::apply(state, fragment), ...);
  }
};

}  // namespace jax_ops::gemm
