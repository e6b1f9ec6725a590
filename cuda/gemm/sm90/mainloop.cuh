// Hopper's GEMM:  C[m, n] = sum_k A[m, k] * B[n, k],  with 16-bit operands and float32
// accumulators. C stays in registers, and an Epilogue (gemm/epilogue.cuh) says what becomes of it.
//
// The kernel is persistent and warp-specialized. In each block, one producer thread keeps a
// pipeline of four stages filled by TMA, and two consumer warpgroups each multiply 64 of the tile's
// rows with wgmma. The two blocks of a cluster compute adjacent tiles, which have one operand in
// common. Each block loads half of that operand, and multicasts it to both.
#pragma once

#include "gemm/sm90/tile_store.cuh"

namespace jax_ops::gemm::sm90 {

struct MappedOperands {
  TensorMap a, b;
  Format format;

  MappedOperands(const Operands& operands)
      : a(tensor_map_of(operands.a, Sm90Geometry::kTileK, Sm90Geometry::kTileK)),
        b(tensor_map_of(operands.b, Sm90Geometry::kTileK, Sm90Geometry::kTileK)),
        format(operands.format()) {}
};

template <Major kMajorA, Major kMajorB, int kGemms, class Epilogue>
struct Kernel : Sm90Geometry {
  // The first warpgroup of 128 threads holds the producer.
  static constexpr int kStages = 4, kConsumerWarps = 8, kThreads = 128 + 32 * kConsumerWarps;
  // TMA loads the operands in square boxes. A box is as wide as a stage's share of K, and as high
  // as a warpgroup's share of M.
  static constexpr int kBoxSize = kTileK, kBoxBytes = kBoxSize * kBoxSize * 2;
  static constexpr int kBoxesA = kTileM / kBoxSize, kBoxesB = kTileN / kBoxSize;
  // Shared memory holds the stages, then each consumer warp's staging memory, then the barriers.
  // The last 1024 bytes leave room to align it.
  static constexpr int kStageBytes = (kBoxesA + kBoxesB) * kBoxBytes;
  static constexpr int kBarriersOffset = kStages * kStageBytes + kConsumerWarps * kStagingBytes;
  static constexpr int kSharedBytes = kBarriersOffset + 16 * (kStages + 1) + 1024;
  static_assert(kSharedBytes <= 227 * 1024, "a block has no more shared memory");

  // With a short K, the scheduler is on the critical path, and so takes the simpler arithmetic.
  using Scheduler = TileScheduler<Sm90Geometry, kGemms, !Epilogue::kHasShortK>;

  MappedOperands gemms[kGemms];
  Epilogue epilogue;
  Shape shape;

  INLINE void operator()() const {
    // The swizzle repeats every 1024 bytes.
    Pipeline pipeline{(shared_memory() + 1023) & ~1023u};
    const int warp = warp_uniform(thread_index() / 32), lane = thread_index() % 32;
    if (thread_index() == 0) {
      for (Pipeline stage = pipeline; stage.iteration < kStages; ++stage.iteration) {
        mbarrier_init(stage.full_barrier(), 1);
        mbarrier_init(stage.empty_barrier(), kClusterSize * kConsumerWarps);
      }
      mbarrier_init(pipeline.stagger_barrier(), kConsumerWarps / 2);
    }
    sync_cluster();
    Scheduler scheduler(shape, warp_uniform(*shape.dynamic_size));
    // The producer gives its registers to the consumers: 128 * (40 + 2 * 232) fit in the 65536.
    if (warp < 4) {
      decrease_max_registers<40>();
      if (thread_index() == 0) {
        for (WorkTile tile; scheduler.next(tile);) produce(tile, pipeline);
      }
    } else {
      increase_max_registers<232>();
      consume(scheduler, pipeline, warp - 4, lane);
    }
    sync_warp();
    // A block must not exit while the other one may still arrive at its barriers.
    sync_cluster();
  }

 private:
  // One thread's position in the circular buffer of stages. A stage's full barrier completes when
  // its operands have arrived, and its empty barrier when all consumers have read them.
  struct Pipeline {
    uint32_t base, iteration = 0, staggered_tiles = 0;

    INLINE uint32_t box(int i) const {
      return base + iteration % kStages * kStageBytes + i * kBoxBytes;
    }
    INLINE uint32_t full_barrier() const {
      return base + kBarriersOffset + iteration % kStages * 16;
    }
    INLINE uint32_t empty_barrier() const { return full_barrier() + 8; }
    INLINE uint32_t stagger_barrier() const { return base + kBarriersOffset + kStages * 16; }
    INLINE int parity() const { return iteration / kStages % 2; }
  };

  // Loads the operands of one output tile, as fast as stages become empty.
  INLINE void produce(const WorkTile& tile, Pipeline& pipeline) const {
    const auto& [a, b, format] = gemms[tile.gemm];
    for (int i = 0; i < tile.k_tiles; ++i, ++pipeline.iteration) {
      const int k = (tile.first_k_tile + i) * kTileK;
      const uint32_t barrier = pipeline.full_barrier();
      // A new barrier counts as having completed the phase before its first, so the first round of
      // stages does not wait.
      mbarrier_wait(pipeline.empty_barrier(), !pipeline.parity());
      mbarrier_arrive_expect_tx(barrier, kStageBytes);
      load<kBoxesA>(a, format.a, tile.m, k, tile.shares_a, pipeline.box(0), barrier);
      load<kBoxesB>(b, format.b, tile.n, k, !tile.shares_a, pipeline.box(kBoxesA), barrier);
    }
  }

  // Loads one stage of an operand, from `first` on along M or N. With `multicast`, the blocks of
  // the cluster load alternate boxes.
  template <int kBoxes>
  static INLINE void load(const TensorMap& map, Major major, int first, int k, bool multicast,
                          uint32_t destination, uint32_t barrier) {
    UNROLL for (int i = 0; i < kBoxes; ++i) {
      const int mn = first + i * kBoxSize;
      const int row = major == kKMajor ? mn : k, column = major == kKMajor ? k : mn;
      if (!multicast) {
        tma_load(destination + i * kBoxBytes, map, row, column, barrier);
      } else if (i % kClusterSize == block_index() % kClusterSize) {
        tma_load_multicast(destination + i * kBoxBytes, map, row, column, barrier);
      }
    }
  }

  // Computes each of the block's tiles and runs the epilogue on it. `warp` counts the consumers.
  INLINE void consume(Scheduler& scheduler, Pipeline& pipeline, int warp, int lane) const {
    const uint32_t staging = pipeline.base + kStages * kStageBytes + warp * kStagingBytes;
    WorkTile next;
    for (bool has_next = scheduler.next(next); has_next;) {
      const WorkTile tile = next;
      auto state = epilogue.load(
          {&shape, tile.m + kWarpM * warp, tile.n, tile.split, tile.gemm, warp, lane, staging});
      Fragment accumulators;
      if (!Epilogue::kHasShortK) accumulators = {};
      // ptxas serializes wgmmas that are still running where branches meet, so each format's branch
      // waits for its own.
      dispatch_format<kMajorA, kMajorB>(gemms[tile.gemm].format, [&](auto format) LONG_LAMBDA {
        issue_wgmmas<decltype(format)>(tile, pipeline, warp, lane, accumulators);
        // The scheduler's arithmetic overlaps the last wgmmas.
        has_next = scheduler.next(next);
        wgmma_wait_for_all(accumulators.values);
      });
      if (tile.k_tiles > 0) release_previous_stage(pipeline, lane);
      // The second of two paired columns may be past the end.
      if (tile.n < shape.n) epilogue.apply(state, accumulators);
    }
    tma_store_wait<0>();
  }

  // This is the main loop over K. It returns while the last stage's wgmmas are still running.
  //
  // The two warpgroups are staggered: the second holds back its last stages until the first has
  // issued all of its wgmmas. Each warpgroup's epilogue then overlaps the other's main loop. A tile
  // shorter than the pipeline is not staggered, because the first could get a whole tile ahead, and
  // a barrier's parity tells only two phases apart.
  template <class F>
  INLINE void issue_wgmmas(const WorkTile& tile, Pipeline& pipeline, int warp, int lane,
                           Fragment& accumulators) const {
    const int warpgroup = warp >= kConsumerWarps / 2;
    const bool staggered = tile.k_tiles >= kStages, is_second = warpgroup == 1;
    const int first_held_back = staggered && is_second ? tile.k_tiles - (kStages - 1) : -1;
    const auto issue_stage = [&](int i, auto overwrites) LONG_LAMBDA {
      if (i == first_held_back)
        mbarrier_wait(pipeline.stagger_barrier(), pipeline.staggered_tiles % 2);
      mbarrier_wait(pipeline.full_barrier(), pipeline.parity());
      wgmma_fence();
      issue_slice<F, decltype(overwrites)::value>(pipeline, warpgroup, 0, accumulators);
      UNROLL for (int slice = 1; slice < kTileK / 16; ++slice) {
        issue_slice<F, false>(pipeline, warpgroup, slice, accumulators);
      }
      wgmma_commit();
      if (i == tile.k_tiles - 1 && staggered && !is_second && lane == 0) {
        mbarrier_arrive_cluster(pipeline.stagger_barrier(), block_index() % kClusterSize);
      }
      wgmma_wait_for_previous();
      if (i > 0) release_previous_stage(pipeline, lane);
      ++pipeline.iteration;
    };
    // With a short K, the first wgmma overwrites the accumulators, which saves zeroing them.
    if constexpr (Epilogue::kHasShortK) issue_stage(0, std::true_type{});
    for (int i = Epilogue::kHasShortK; i < tile.k_tiles; ++i) issue_stage(i, std::false_type{});
    pipeline.staggered_tiles += staggered;
  }

  template <class F, bool kOverwrites>
  static INLINE void issue_slice(const Pipeline& pipeline, int warpgroup, int slice,
                                 Fragment& accumulators) {
    wgmma_m64n256k16<typename F::Type, F::kA == kMNMajor, F::kB == kMNMajor, kOverwrites>(
        accumulators.values, descriptor<F::kA>(pipeline.box(warpgroup), slice),
        descriptor<F::kB>(pipeline.box(kBoxesA), slice));
  }

  // Both producers write to each block's stage, so lane i arrives at the empty barrier of block i.
  static INLINE void release_previous_stage(const Pipeline& pipeline, int lane) {
    if (lane >= kClusterSize) return;
    mbarrier_arrive_cluster(Pipeline{pipeline.base, pipeline.iteration - 1}.empty_barrier(), lane);
  }

  // Returns wgmma's shared-memory descriptor for one 16-wide slice of K, in the boxes that start at
  // `address`. Offsets are in units of 16 bytes. The stride offset is the 1024 bytes of eight rows.
  // The leading offset is the distance to the next box, which only an MN-major operand uses.
  template <Major kMajor>
  static INLINE uint64_t descriptor(uint32_t address, int slice) {
    constexpr uint64_t kSwizzle128 = 1, kLeading = kMajor == kMNMajor ? kBoxBytes / 16 : 1;
    constexpr uint64_t kLayout = kSwizzle128 << 62 | uint64_t{1024 / 16} << 32 | kLeading << 16;
    return (kLayout | (address & 0x3ffff) / 16) + slice * (kMajor == kMNMajor ? 2048 : 32) / 16;
  }
};

// This is all that an epilogue's author sees of an architecture. Another architecture provides a
// struct with the same members.
struct Gemm : Sm90Geometry {
  using Fragment = sm90::Fragment;
  template <class T, bool kTransposed>
  using TileStore = sm90::TileStore<T, kTransposed>;

  // Each of `gemms` is an Operands. Only this architecture takes two of them.
  template <Major kMajorA, Major kMajorB, class Epilogue, class... Gemms>
  static void launch(const Call& call, const Shape& shape, const Epilogue& epilogue,
                     const Gemms&... gemms) {
    launch_clusters(call, Kernel<kMajorA, kMajorB, sizeof...(gemms), Epilogue>{
                              {}, {gemms...}, epilogue, shape});
  }
};

}  // namespace jax_ops::gemm::sm90
