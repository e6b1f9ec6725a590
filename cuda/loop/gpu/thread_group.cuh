// This file implements a thread group on the GPU: part of a warp, a warp, a block or a cluster.
#pragma once

#include "loop/gpu/cluster_all_gather.cuh"
#include "loop/gpu/planner.h"

namespace jax_ops {

// Returns the lanes of the aligned set of `width` threads that this thread is in.
INLINE uint32_t member_mask_of(int width) {
  return low_bits(width) << (threadIdx.x % kWarpSize & -width);
}

// Reduces over each aligned set of `width` threads in a warp, with shuffles. Every one of those
// threads gets the result. A Width of 0 means that the width is known only at run time.
template <int Width>
struct WarpReducer {
  int width = Width;
  uint32_t member_mask = ~0u;

  template <class T, class F>
  INLINE T all_reduce(T x, F f) const {
    if constexpr (Width > 0) {
      UNROLL for (int step = Width / 2; step > 0; step /= 2) {
        x = f(x, __shfl_xor_sync(~0u, x, step));
      }
    } else {
      NO_UNROLL for (int step = width / 2; step > 0; step /= 2) {
        x = f(x, __shfl_xor_sync(member_mask, x, step));
      }
    }
    return x;
  }
  // Returns whether this thread is the first in its set for which `condition` holds.
  INLINE bool is_first(bool condition) const {
    const int lane_id = threadIdx.x % kWarpSize;
    const uint32_t up_to_this_thread = low_bits(lane_id + 1) & ~low_bits(lane_id & -width);
    return (__ballot_sync(member_mask, condition) & up_to_this_thread) == 1u << lane_id;
  }
  // Returns the first thread's x.
  template <class T>
  INLINE T first(T x) const {
    return __shfl_sync(member_mask, x, 0, width);
  }
  template <class T>
  INLINE T sum(T x) const {
    return all_reduce(x, [](T a, T b) { return a + b; });
  }
  template <class T>
  INLINE T max(T x) const {
    return all_reduce(x, [](T a, T b) { return larger(a, b); });
  }
};

// From sm_80 on, a whole warp reduces 32-bit integers in one instruction.
struct FullWarpReducer : WarpReducer<kWarpSize> {
#if __CUDA_ARCH__ >= 800
  using WarpReducer::max;
  using WarpReducer::sum;
  INLINE uint32_t sum(uint32_t x) const { return __reduce_add_sync(~0u, x); }
  INLINE uint32_t max(uint32_t x) const { return __reduce_max_sync(~0u, x); }
  INLINE int32_t max(int32_t x) const { return __reduce_max_sync(~0u, x); }
#endif
};

INLINE char* dynamic_shared() {
  // With this alignment a warp's packs fill whole 128-byte lines of shared memory, whatever static
  // storage comes before them.
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

struct Block {
  static constexpr int kThreads = kMaxBlockSize;
  const Plan& plan;
  const int size = plan.group_size, thread_rank = threadIdx.x;
  const int64_t task = blockIdx.x;  // The blocks of a cluster have consecutive tasks.

  INLINE explicit Block(const Plan& plan) : plan(plan) {}

  // Orders the block's earlier memory accesses before its later ones.
  INLINE void sync() const { __syncthreads(); }
  // Returns the block's scratch in shared memory, or null if it did not fit.
  INLINE void* scratch() const { return plan.shared_bytes ? dynamic_shared() : nullptr; }

  template <class State, class... Context>
  INLINE State reduce(const State& state, const Context&... context) const {
    return reduce_over(1, state, context...);
  }
  template <class State, class... Context>
  INLINE State cluster_reduce(const State& state, const Context&... context) const {
    return reduce_over(cluster_size(), state, context...);
  }

  template <class State, class... Context>
  INLINE State reduce_among(int threads, State state, const Context&... context) const {
    if (threads > 1) state.combine(WarpReducer<0>{threads, member_mask_of(threads)}, context...);
    return state;
  }

  INLINE uint32_t sum_before(uint32_t x) const {
    __shared__ uint32_t by_warp[kWarpSize];
    const uint32_t rank = not_hoisted(threadIdx.x), lane_id = rank % kWarpSize,
                   warp = rank / kWarpSize;
    uint32_t inclusive = x;
    UNROLL for (int step = 1; step < kWarpSize; step *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0u, inclusive, step);
      if (lane_id >= step) inclusive += earlier;
    }
    sync();  // Every thread has read the previous sums.
    if (lane_id == kWarpSize - 1) by_warp[warp] = inclusive;
    sync();
    return FullWarpReducer().sum(lane_id < warp ? by_warp[lane_id] : 0) + inclusive - x;
  }

  template <class Integer>
  static INLINE Integer atomic_add(Integer* address, NonDeduced<Integer> x) {
    return atomicAdd(address, x);
  }
  static INLINE void atomic_max(int32_t* address, int32_t x) { atomicMax(address, x); }

#if __CUDA_ARCH__ >= 900
  INLINE int cluster_size() const { return plan.cluster_size; }
#else
  static INLINE constexpr int cluster_size() { return 1; }
#endif
  INLINE int cluster_rank() const { return blockIdx.x & (cluster_size() - 1); }

  template <class T, class Merge>
  INLINE void cluster_merge(T* array, int count, Merge merge) const {
    if (cluster_size() == 1) return sync();
#if __CUDA_ARCH__ >= 900
    // Each block merges every cluster_size()-th run of entries, and then copies the other runs.
    struct alignas(16) Four : Vec<T, 4> {};
    Four* const fours = reinterpret_cast<Four*>(array);
    const auto owner = [&](int i) { return i / kWarpSize & (cluster_size() - 1); };
    cluster_sync();
    NO_UNROLL for (int i = thread_rank; i < count / 4; i += size) {
      if (owner(i) != cluster_rank()) continue;
      Four merged = fours[i];
      UNROLL for (int step = 1; step < kMaxClusterSize; ++step) {
        if (step >= cluster_size()) continue;
        const Four other = *in_block(fours + i, cluster_rank() ^ step);
        UNROLL for (int j = 0; j < 4; ++j) merged.reg[j] = merge(merged[j], other[j]);
      }
      fours[i] = merged;
    }
    cluster_sync();
    NO_UNROLL for (int i = thread_rank; i < count / 4; i += size) {
      if (owner(i) != cluster_rank()) fours[i] = *in_block(fours + i, owner(i));
    }
    cluster_sync();
#endif
  }

 private:
  // The first warp merges the warps' states, and then those of the cluster's first `blocks` blocks.
  template <class State, class... Context>
  INLINE State reduce_over(int blocks, State state, const Context&... context) const {
    require_reducible<State>();
    state.combine(FullWarpReducer(), context...);
    if (size == kWarpSize && blocks == 1) return sync(), state;
    __shared__ __align__(16) char storage[(kWarpSize + 2) * sizeof(State)];
    State *by_warp = reinterpret_cast<State*>(storage), *of_block = by_warp + kWarpSize,
          *result = of_block + 1;
    const uint32_t rank = not_hoisted(threadIdx.x);
    if (rank % kWarpSize == 0) by_warp[rank / kWarpSize] = state;
    sync();
    if (rank < kWarpSize) {
      state = rank < size / kWarpSize ? by_warp[rank] : State();
      state.combine(FullWarpReducer(), context...);
      if (rank == 0) *(blocks == 1 ? result : of_block) = state;
    }
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) {
      cluster_sync();
      if (rank < kWarpSize) {
        state = rank < blocks ? *in_block(of_block, rank) : State();
        state.combine(FullWarpReducer(), context...);
        if (rank == 0) *result = state;
      }
      cluster_sync();  // No block may overwrite its state, or exit, while another reads it.
      return *result;
    }
#endif
    return sync(), *result;
  }

#if __CUDA_ARCH__ >= 900
  // Makes each block's writes to its own shared memory visible to the cluster.
  static INLINE void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    // The barrier's own fence would wait for all of the GPU's memory.
    __syncthreads();
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    __cluster_barrier_arrive_relaxed();
#else
    __cluster_barrier_arrive();
#endif
    __cluster_barrier_wait();
  }
  template <class T>
  static INLINE T* in_block(T* address, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(address, rank));
  }
#endif
};

class ThreadGroup {
 public:
  static constexpr int kThreads = kBlockSize;
  const Plan& plan;
  const int size;
  int thread_rank;
  int64_t task;

  INLINE explicit ThreadGroup(const Plan& plan) : plan(plan), size(plan.group_size) {
    if (size <= kWarpSize) {
      const int shift = __ffs(size) - 1;
      thread_rank = threadIdx.x & (size - 1);
      task = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
    } else {
      thread_rank = threadIdx.x, task = blockIdx.x;
    }
#if __CUDA_ARCH__ >= 900
    if (plan.cluster_size > 1) {
      thread_rank += __clusterRelativeBlockRank() * blockDim.x, task = __clusterIdx().x;
      ClusterAllGather::init_barriers();
    }
#endif
  }

  template <class State, class... Context>
  INLINE State reduce(State state, const Context&... context) {
    require_reducible<State>();
    if (size < kWarpSize) {
      if (size > 1) state.combine(WarpReducer<0>{size, member_mask_of(size)}, context...);
      return sync(), state;
    }
    state.combine(WarpReducer<kWarpSize>(), context...);
    if (size == kWarpSize) return sync(), state;

    // The storage is double-buffered, so that a warp may start the next reduction while other warps
    // still read this one.
    constexpr int kWarpsPerBlock = kThreads / kWarpSize;
    static_assert(kMaxClusterSize <= kWarpsPerBlock,
                  "a cluster's blocks are merged like a block's warps");
    static_assert(2 * 2 * kWarpsPerBlock * kMaxStateBytes <= kReduceBytes,
                  "plans leave room for storage");
    __shared__ __align__(16) char storage[2][2 * kWarpsPerBlock * sizeof(State)];
    State* by_warp = reinterpret_cast<State*>(storage[++round_ % 2]);
    const int entry = threadIdx.x % kWarpsPerBlock;
    if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = state;
    __syncthreads();  // Every warp's state is written.
    state = entry < blockDim.x / kWarpSize ? by_warp[entry] : State();
    state.combine(WarpReducer<kWarpsPerBlock>(), context...);
#if __CUDA_ARCH__ >= 900
    if (plan.cluster_size > 1) {
      State* by_block = by_warp + kWarpsPerBlock;
      ClusterAllGather(round_).exchange(state, by_block, plan.cluster_size);
      state = entry < plan.cluster_size ? by_block[entry] : State();
      state.combine(WarpReducer<kWarpsPerBlock>(), context...);
    }
#endif
    return state;
  }

  // Returns the shared-memory address of this thread's first pipeline stage.
  INLINE uint32_t first_stage() const {
    uint32_t address = __cvta_generic_to_shared(dynamic_shared()) + threadIdx.x * 16;
    // The empty asm keeps the compiler from recomputing the address for every pack.
    asm("" : "+r"(address));
    return address;
  }

 private:
  INLINE void sync() const {
    size <= kWarpSize ? __syncwarp(member_mask_of(size)) : __syncthreads();
  }

  uint32_t round_ = ~0u;
};

}  // namespace jax_ops
