// The GEMM for Ampere, Ada and sm_120:  C[m, n] = sum_k A[m, k] * B[n, k],  with 16-bit operands
// and float32 accumulators. C stays in registers, and an Epilogue (gemm/epilogue.cuh) says what
// becomes of it.
//
// The kernel is persistent, and its main loop is software-pipelined on two levels. All threads copy
// the operands to a circular buffer of stages with cp.async. Each warp loads the next 16-wide slice
// of K into registers with ldmatrix, while mma.sync multiplies the current one. The first stages of
// the next tile are copied during the epilogue.
#pragma once

#include "gemm/sm80/tile_store.cuh"

namespace jax_ops::gemm::sm80 {

constexpr int kThreads = 256, kTileK = Sm80Geometry::kTileK;

struct GlobalOperand {
  const uint16_t* data;
  int rows, columns, stride;

  GlobalOperand(const Operand& x)
      : data(static_cast<uint16_t*>(x.buffer.data)),
        rows(x.rows),
        columns(x.columns),
        stride(x.stride) {
    x.buffer.require(columns % 8 == 0, "must be read in whole chunks of 16 bytes");
  }
};

// One operand's share of a stage, which is kSize along M or N, and has the operand's own layout.
template <Major kMajor, int kSize>
struct SharedTile {
  static constexpr bool kIsKMajor = kMajor == kKMajor;
  static constexpr int kRows = kIsKMajor ? kSize : kTileK;
  static constexpr int kRowChunks = (kIsKMajor ? kTileK : kSize) / 8;

  // Copies the thread's chunks of consecutive tiles along K. What lies outside the operand, or
  // from `k_end` on, is 0.
  class Copier {
   public:
    INLINE Copier(const GlobalOperand& x, int mn, int k, int k_end) : x_(x) {
      const int row = (kIsKMajor ? mn : k) + thread_index() / kRowChunks;
      const int column = (kIsKMajor ? k : mn) + thread_index() % kRowChunks * 8;
      from_ = x.data + int64_t{row} * x.stride + column;
      rows_left_ = (kIsKMajor ? x.rows : smaller(x.rows, k_end)) - row;
      columns_left_ = (kIsKMajor ? smaller(x.columns, k_end) : x.columns) - column;
    }

    INLINE void copy_next(uint32_t tile) {
      constexpr int kRowsAtOnce = kThreads / kRowChunks;
      tile += swizzled<kRowChunks>(thread_index() / kRowChunks, thread_index() % kRowChunks);
      UNROLL for (int row = 0; row < kRows; row += kRowsAtOnce) {
        cp_async(tile + row * kRowChunks * 16, from_ + int64_t{row} * x_.stride,
                 row < rows_left_ && columns_left_ > 0);
      }
      from_ += kIsKMajor ? kTileK : int64_t{kTileK} * x_.stride;
      (kIsKMajor ? columns_left_ : rows_left_) -= kTileK;
    }

   private:
    const GlobalOperand& x_;
    const uint16_t* from_;
    int rows_left_, columns_left_;
  };

  // Loads one 16-wide slice of K, for the 16 * kCount entries along M or N that start at `mn`. With
  // kMNFirst, the second of each four 8 x 8 matrices lies further along M or N, and else along K.
  template <bool kMNFirst, int kCount>
  static INLINE void load_slice(uint32_t (&words)[kCount][4], uint32_t tile, int mn, int slice) {
    const int lane = thread_index() % 32, second = lane / 8 % 2, third = lane / 16;
    // These count in units of 8.
    const int mn_block = mn / 8 + (kMNFirst ? second : third), k_block = kMNFirst ? third : second;
    const uint32_t first = kIsKMajor ? swizzled<kRowChunks>(8 * mn_block + lane % 8, k_block)
                                     : swizzled<kRowChunks>(8 * k_block + lane % 8, mn_block);
    // Sixteen rows further on, the swizzle is the same. Two chunks further on, one bit differs.
    UNROLL for (int i = 0; i < kCount; ++i) {
      const int rows = 16 * (kIsKMajor ? i : slice), chunks = 2 * (kIsKMajor ? slice : i);
      ldmatrix_x4<!kIsKMajor>(words[i], tile + (first ^ 16 * chunks) + 16 * kRowChunks * rows);
    }
  }
};

template <Major kMajorA, Major kMajorB, class Epilogue>
struct Kernel : Sm80Geometry {
  static constexpr int kThreads = sm80::kThreads, kStages = 4, kSlices = kTileK / 16;
  static constexpr int kFragments = kWarpM / 16;
  static constexpr int kBytesOfA = kTileM * kTileK * 2,
                       kStageBytes = (kTileM + kTileN) * kTileK * 2;
  // The last 128 bytes leave room to align shared memory to its banks.
  static constexpr int kSharedBytes = kStages * kStageBytes + 128;
  static_assert(kSharedBytes <= 99 * 1024, "sm_86, sm_89 and sm_120 have no more shared memory");

  GlobalOperand a, b;
  Format format;
  Epilogue epilogue;
  Shape shape;

  INLINE void operator()() const {
    const int warp = warp_uniform(thread_index() / 32), lane = thread_index() % 32;
    const int warp_m = warp % 2 * kWarpM, warp_n = warp / 2 * kWarpN;
    // The last stage is free during the epilogue, and serves as its staging memory.
    const uint32_t staging = stage_address(kStages - 1) + warp * kStagingBytes;
    TileScheduler<Sm80Geometry> scheduler(shape, warp_uniform(*shape.dynamic_size));
    WorkTile next;
    for (bool has_next = start_next_tile(scheduler, next); has_next;) {
      const WorkTile tile = next;
      const auto load_state = [&](int fragment) {
        const int m = tile.m + warp_m + 16 * fragment;
        return epilogue.load({&shape, m, tile.n + warp_n, tile.split, 0, warp, lane, staging});
      };
      auto next_state = load_state(0);
      Fragment accumulators[kFragments] = {};
      dispatch_format<kMajorA, kMajorB>(format, [&](auto format) LONG_LAMBDA {
        main_loop<decltype(format)>(tile, warp_m, warp_n, accumulators);
      });
      has_next = start_next_tile(scheduler, next);
      if (tile.n + warp_n >= shape.n) continue;
      // Unrolled, this loop would spill registers and take four times as long to compile.
      NO_UNROLL for (int i = 0; i < kFragments; ++i) {
        auto state = next_state;
        if (i + 1 < kFragments) next_state = load_state(i + 1);
        epilogue.apply(state, accumulators[0]);
        UNROLL for (int j = 1; j < kFragments; ++j) {
          if (j == i + 1) accumulators[0].assign(accumulators[j]);
        }
      }
    }
  }

 private:
  static INLINE uint32_t stage_address(int stage) {
    return ((shared_memory() + 127) & ~127u) + stage * kStageBytes;
  }

  // Copies a tile's operands stage by stage, from its `first` stage of K on.
  template <class F>
  struct StageCopier {
    typename SharedTile<F::kA, kTileM>::Copier a;
    typename SharedTile<F::kB, kTileN>::Copier b;

    INLINE StageCopier(const Kernel& kernel, const WorkTile& tile, int first)
        : StageCopier(kernel, tile, (tile.first_k_tile + first) * kTileK,
                      (tile.first_k_tile + tile.k_tiles) * kTileK) {}
    INLINE StageCopier(const Kernel& kernel, const WorkTile& tile, int k, int k_end)
        : a(kernel.a, tile.m, k, k_end), b(kernel.b, tile.n, k, k_end) {}

    INLINE void copy_next(uint32_t stage) {
      a.copy_next(stage), b.copy_next(stage + kBytesOfA);
      cp_async_commit();
    }
  };

  // Advances `tile`, and starts to fill all stages but the last. Returns false if no tile is left.
  INLINE bool start_next_tile(TileScheduler<Sm80Geometry>& scheduler, WorkTile& tile) const {
    if (!scheduler.next(tile)) return false;
    dispatch_format<kMajorA, kMajorB>({format.a, format.b, false}, [&](auto format) LONG_LAMBDA {
      StageCopier<decltype(format)> copier(*this, tile, 0);
      NO_UNROLL for (int i = 0; i < kStages - 1; ++i) copier.copy_next(stage_address(i));
    });
    return true;
  }

  // This is the main loop over K. When a thread leaves it, shared memory is no longer in use.
  //
  // The loop has one barrier for each stage, just before the stage's last slice is multiplied.
  // Every warp then has that slice in registers, so the stage may be overwritten, and the next
  // stage has arrived, so its first slice may be loaded. The last iterations copy and load zeros
  // that nothing uses, because a branch would keep ptxas from interleaving the instructions.
  template <class F>
  INLINE void main_loop(const WorkTile& tile, int warp_m, int warp_n,
                        Fragment (&c)[kFragments]) const {
    uint32_t a_words[2][kFragments][4], b_words[2][kWarpN / 16][4];
    const auto load_slice = [&](uint32_t stage, int slice) {
      SharedTile<F::kA, kTileM>::template load_slice<true>(a_words[slice % 2], stage, warp_m,
                                                           slice);
      SharedTile<F::kB, kTileN>::template load_slice<false>(b_words[slice % 2], stage + kBytesOfA,
                                                            warp_n, slice);
    };
    StageCopier<F> copier(*this, tile, kStages - 1);
    uint32_t stage = stage_address(0), free_stage = stage_address(kStages - 1);
    cp_async_wait<kStages - 2>();
    sync_block();
    load_slice(stage, 0);
    NO_UNROLL for (int stages_left = tile.k_tiles; stages_left > 0; --stages_left) {
      UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        if (slice < kSlices - 1) {
          load_slice(stage, slice + 1);
        } else {
          cp_async_wait<kStages - 2>();
          sync_block();
          free_stage = stage;
          stage = stage == stage_address(kStages - 1) ? stage_address(0) : stage + kStageBytes;
          load_slice(stage, 0);
        }
        if (slice == 0) copier.copy_next(free_stage);
        multiply<typename F::Type>(a_words[slice % 2], b_words[slice % 2], c);
      }
    }
    cp_async_wait<0>();
    sync_block();
  }

  // Goes back and forth along N, so that consecutive instructions always share an operand.
  template <class T>
  static INLINE void multiply(const uint32_t (&a)[kFragments][4],
                              const uint32_t (&b)[kWarpN / 16][4], Fragment (&c)[kFragments]) {
    constexpr int kColumnBlocks = kWarpN / 8;
    UNROLL for (int m = 0; m < kFragments; ++m) {
      UNROLL for (int step = 0; step < kColumnBlocks; ++step) {
        const int n = m % 2 ? kColumnBlocks - 1 - step : step;
        mma_m16n8k16<T>(&c[m][4 * n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
};

// This has the members of sm90::Gemm.
struct Gemm : Sm80Geometry {
  using Fragment = sm80::Fragment;
  template <class T, bool kTransposed>
  using TileStore = sm80::TileStore<T, kTransposed>;

  template <Major kMajorA, Major kMajorB, class Epilogue>
  static void launch(const Call& call, const Shape& shape, const Epilogue& epilogue,
                     const Operands& operands) {
    launch_blocks(call, Kernel<kMajorA, kMajorB, Epilogue>{
                            {}, operands.a, operands.b, operands.format(), epilogue, shape});
  }
};

}  // namespace jax_ops::gemm::sm80
