// sums[m, n] = sum_d a[m, d] * b[n, d] on Hopper's tensor cores, in bfloat16 with float32 sums. The
// sums stay in registers, and an Epilogue says what becomes of them. It has
//
//   wants(tile)                     whether a pair of blocks is to do this tile at all
//   start(tile, seat)               runs before the products, and returns a state
//   finish(tile, seat, state, sums)
//
// A block takes tiles of 128 x 256 sums. One thread keeps four stages of operands on their way into
// shared memory, and two groups of four warps multiply them. A pair of blocks takes two tiles side
// by side, and each block loads half of the operand that they share, for both.
#pragma once

#include "gemm/hopper.cuh"
#include "loop/work.h"
#include "simd/math.h"

namespace jax_ops::hopper {

constexpr int kTileM = 128, kTileN = 256;
constexpr int kBox = 64, kBoxBytes = kBox * kBox * 2;  // Also the depth of a stage.
// Shared memory that each multiplying warp has for its epilogue, aligned to 1024 bytes.
constexpr int kScratchBytes = 4096;

enum Dimension { kM, kN, kDepth };

struct Shape {
  int m, n, depth;
  Dimension counted;     // This one ends early,
  const int32_t* count;  // at a size that only the device knows.
  int splits = 1;        // Into how many stretches the depth is cut. Each has its own sums.
  bool pairs_along_m = true;
};

struct Tile {
  int m, n, split, first_step, steps;
};

// A block's tiles. Pairs that run together go down a band before they go across, to share the L2.
class Tiles {
 public:
  INLINE Tiles(const Shape& shape, int count) : shape_(shape) {
    const auto size = [&](Dimension which, int most) {
      return shape.counted == which ? clamp(count, 0, most) : most;
    };
    down_ = blocks_of(size(kM, shape.m), kTileM << shape.pairs_along_m);
    across_ = blocks_of(size(kN, shape.n), kTileN << !shape.pairs_along_m);
    steps_ = blocks_of(size(kDepth, shape.depth), kBox);
    share_ = blocks_of(steps_, shape.splits);
  }

  // False when there is no more. The tensor cores may be waiting, so this seldom divides.
  template <class Epilogue>
  INLINE bool next(const Epilogue& epilogue, Tile& tile) {
    while (split_ < shape_.splits) {
      const int rows = smaller(kBand, down_ - top_), rank = block_index() % 2;
      if (inside_ >= rows * across_) {
        inside_ -= rows * across_, top_ += kBand;
        if (top_ >= down_) top_ = 0, ++split_;
        continue;
      }
      int n = rows == kBand ? inside_ / kBand : inside_ / rows, m = top_ + inside_ - n * rows;
      shape_.pairs_along_m ? m = 2 * m + rank : n = 2 * n + rank;
      const int first_step = split_ * share_;
      tile = {m * kTileM, n * kTileN, split_, first_step, clamp(steps_ - first_step, 0, share_)};
      inside_ += block_count() / 2;
      if (epilogue.wants(tile)) return true;
    }
    return false;
  }

 private:
  static constexpr int kBand = 8;
  static INLINE int blocks_of(int size, int block) { return (size + block - 1) / block; }

  const Shape& shape_;
  int down_, across_, steps_, share_;
  int split_ = 0, top_ = 0;         // The band,
  int inside_ = block_index() / 2;  // and the next tile's number from its start.
};

// Which of a tile's sums a thread has: sums[i] is at row(i) and first_column() + offset(i). Code
// that keeps the constant offset apart spares the compiler a register for each column.
struct Seat {
  int warp, lane;
  uint32_t scratch;

  INLINE int row(int i) const { return 16 * warp + lane / 4 + 8 * side(i); }
  static INLINE int side(int i) { return i / 2 % 2; }
  INLINE int first_column() const { return lane % 4 * 2; }
  static INLINE int offset(int i) { return i / 4 * 8 + i % 2; }
};

// A factor is a matrix with a row for each m or n, or if it is transposed, a column.
template <bool kTransposedA, bool kTransposedB, class Epilogue>
struct Product {
  static constexpr int kStages = 4, kWarps = 8, kThreads = 128 + 32 * kWarps;
  static constexpr int kBoxesA = kTileM / kBox, kBoxesB = kTileN / kBox;
  static constexpr int kStageBytes = (kBoxesA + kBoxesB) * kBoxBytes;
  static constexpr int kBarriers = kStages * kStageBytes + kWarps * kScratchBytes;
  static constexpr int kSharedBytes = kBarriers + 16 * (kStages + 1) + 1024;
  static_assert(kSharedBytes <= 227 * 1024, "a block has no more shared memory");

  TensorMap a, b;  // With boxes of kBox rows.
  Epilogue epilogue;
  Shape shape;

  void launch(const Call& call) const {
    const int64_t tiles = ceil_div(shape.m, kTileM) * ceil_div(shape.n, kTileN) * shape.splits;
    if (tiles > INT32_MAX / 4) throw std::invalid_argument("too many tiles for one launch");
    launch_pairs(call, *this, ceil_div(tiles, 2));
  }

  INLINE void operator()() const {
    // The swizzle repeats every 1024 bytes.
    Ring ring{(shared_memory() + 1023) & ~1023u};
    const int warp = uniform(thread_index() / 32), lane = thread_index() % 32;
    if (thread_index() == 0) {
      for (Ring stage = ring; stage.turn < kStages; ++stage.turn) {
        make_barrier(stage.filled(), 1);
        make_barrier(stage.emptied(), 2 * kWarps);
      }
      make_barrier(ring.first_group_done(), kWarps / 2);
    }
    sync_pair();
    Tiles tiles(shape, uniform(*shape.count));
    if (warp < 4) {
      shrink_registers<40>();
      if (thread_index() == 0) {
        for (Tile tile; tiles.next(epilogue, tile);) load(tile, ring);
      }
      sync_warp();
    } else {
      grow_registers<232>();
      const Seat seat{warp - 4, lane,
                      ring.base + kStages * kStageBytes + (warp - 4) * kScratchBytes};
      Tile next;
      for (bool more = tiles.next(epilogue, next); more;) {
        const Tile tile = next;
        Sums sums = {};
        const auto state = epilogue.start(tile, seat);
        start_products(tile, seat, ring, sums);
        more = tiles.next(epilogue, next);
        wait_for_sums(sums);
        if (tile.steps > 0) free_last_stage(seat, ring);
        epilogue.finish(tile, seat, state, sums);
      }
      wait_for_stores<0>();
      sync_warp();
    }
    // The other block may still be arriving at this one's barriers.
    sync_pair();
  }

 private:
  struct Ring {
    uint32_t base, turn = 0, staggered_tiles = 0;

    INLINE uint32_t box(int i) const { return base + turn % kStages * kStageBytes + i * kBoxBytes; }
    INLINE uint32_t filled() const { return base + kBarriers + turn % kStages * 16; }
    INLINE uint32_t emptied() const { return filled() + 8; }
    INLINE uint32_t first_group_done() const { return base + kBarriers + kStages * 16; }
    INLINE int parity() const { return turn / kStages % 2; }
  };

  template <bool kTransposed, int kBoxes>
  static INLINE void load_factor(const TensorMap& map, int first, int depth, bool shared,
                                 uint32_t to, uint32_t barrier) {
    UNROLL for (int i = 0; i < kBoxes; ++i) {
      const int own = first + i * kBox;
      const int row = kTransposed ? depth : own, column = kTransposed ? own : depth;
      if (!shared) {
        load_box(to + i * kBoxBytes, map, row, column, barrier);
      } else if (i % 2 == block_index() % 2) {
        load_box_for_pair(to + i * kBoxBytes, map, row, column, barrier);
      }
    }
  }

  INLINE void load(const Tile& tile, Ring& ring) const {
    for (int step = 0; step < tile.steps; ++step, ++ring.turn) {
      const int depth = (tile.first_step + step) * kBox;
      const bool tall = shape.pairs_along_m;
      wait_past(ring.emptied(), !ring.parity());
      arrive_expecting(ring.filled(), kStageBytes);
      load_factor<kTransposedA, kBoxesA>(a, tile.m, depth, !tall, ring.box(0), ring.filled());
      load_factor<kTransposedB, kBoxesB>(b, tile.n, depth, tall, ring.box(kBoxesA), ring.filled());
    }
  }

  // How the tensor cores find the `slice`th 16 of a stage's depth, in the boxes from `box` on.
  // Eight rows are 1024 bytes. Only a transposed factor uses the distance to the next box.
  template <bool kTransposed>
  static INLINE uint64_t descriptor(uint32_t box, int slice) {
    constexpr uint64_t kSwizzle128 = 1, kNextBox = kTransposed ? kBoxBytes / 16 : 1;
    constexpr uint64_t kLayout = kSwizzle128 << 62 | uint64_t{1024 / 16} << 32 | kNextBox << 16;
    return (kLayout | (box & 0x3ffff) / 16) + slice * (kTransposed ? 2048 : 32) / 16;
  }

  // A stage is free once the warps of both blocks are done with it.
  static INLINE void free_last_stage(const Seat& seat, const Ring& ring) {
    if (seat.lane < 2) arrive_in_block(Ring{ring.base, ring.turn - 1}.emptied(), seat.lane);
  }

  // The second group holds its last steps back until the first has started all of its own. Each
  // group's epilogue then runs beside the other's products. With fewer steps than stages, the first
  // could get a whole tile ahead.
  INLINE void start_products(const Tile& tile, const Seat& seat, Ring& ring, Sums& sums) const {
    const bool staggered = tile.steps >= kStages, second = seat.warp >= kWarps / 2;
    const int held_back = staggered && second ? tile.steps - (kStages - 1) : -1;
    for (int step = 0; step < tile.steps; ++step, ++ring.turn) {
      if (step == held_back) wait_past(ring.first_group_done(), ring.staggered_tiles % 2);
      wait_past(ring.filled(), ring.parity());
      open_products();
      UNROLL for (int slice = 0; slice < kBox / 16; ++slice) {
        multiply<kTransposedA, kTransposedB>(sums,
                                             descriptor<kTransposedA>(ring.box(second), slice),
                                             descriptor<kTransposedB>(ring.box(kBoxesA), slice));
      }
      close_products();
      if (step == tile.steps - 1 && staggered && !second && seat.lane == 0) {
        arrive_in_block(ring.first_group_done(), block_index() % 2);
      }
      wait_for_earlier_products();
      if (step > 0) free_last_stage(seat, ring);
    }
    ring.staggered_tiles += staggered;
  }
};

}  // namespace jax_ops::hopper
