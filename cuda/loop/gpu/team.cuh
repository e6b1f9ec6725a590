// A team on the GPU: up to a warp, a block, or a cluster of blocks.
#pragma once

#include "loop/gpu/mailbox.cuh"
#include "loop/gpu/planner.h"

namespace jax_ops {

// Each aligned run of `span` threads in a warp. Every one of them gets a reduction's result.
template <int Span>
struct Peers {
  int span = Span;
  uint32_t members = ~0u;

  template <class T, class F>
  INLINE T fold(T x, F f) const {
    if constexpr (Span > 0) {
      UNROLL for (int step = Span / 2; step > 0; step /= 2) x = f(x, __shfl_xor_sync(~0u, x, step));
    } else {
      NO_UNROLL for (int step = span / 2; step > 0; step /= 2) {
        x = f(x, __shfl_xor_sync(members, x, step));
      }
    }
    return x;
  }
  // Whether this is the first peer with `condition`.
  INLINE bool is_first(bool condition) const {
    const int own = threadIdx.x % kWarp;
    const uint32_t up_to_own = low_bits(own + 1) & ~low_bits(own & -span);
    return (__ballot_sync(members, condition) & up_to_own) == 1u << own;
  }
  template <class T>
  INLINE T first(T x) const {
    return __shfl_sync(members, x, 0, span);
  }
  template <class T>
  INLINE T sum(T x) const {
    return fold(x, [](T a, T b) { return a + b; });
  }
  template <class T>
  INLINE T max(T x) const {
    return fold(x, [](T a, T b) { return larger(a, b); });
  }
};

INLINE char* dynamic_shared() {
  // A warp's packs then fill whole lines of shared memory, whatever static storage comes before.
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

struct Block {
  static constexpr int kThreads = kLargestBlock;
  const Plan& plan;
  const int size = plan.size, thread = threadIdx.x;
  const int64_t task = blockIdx.x;

  INLINE explicit Block(const Plan& plan) : plan(plan) {}

  // Orders the block's earlier memory accesses before its later ones.
  INLINE void sync() const { __syncthreads(); }
  // Fast memory for the block, or null.
  INLINE void* scratch() const { return plan.shared_bytes ? dynamic_shared() : nullptr; }
};

class Team {
 public:
  static constexpr int kThreads = kBlock;
  const Plan& plan;
  const int size;
  int thread;
  int64_t task;

  INLINE explicit Team(const Plan& plan) : plan(plan), size(plan.size) {
    if (size <= kWarp) {
      const int shift = __ffs(size) - 1;
      thread = threadIdx.x & (size - 1);
      task = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
    } else {
      thread = threadIdx.x, task = blockIdx.x;
    }
#if __CUDA_ARCH__ >= 900
    if (plan.cluster > 1) {
      thread += __clusterRelativeBlockRank() * blockDim.x, task = __clusterIdx().x;
      Mailbox::open_both();
    }
#endif
  }

  template <class State, class... Context>
  INLINE State reduce(State state, const Context&... context) {
    require_reducible<State>();
    if (size < kWarp) {
      if (size > 1) state.combine(Peers<0>{size, members()}, context...);
      return sync(), state;
    }
    state.combine(Peers<kWarp>(), context...);
    if (size == kWarp) return sync(), state;

    // Two sets, so that a warp may start the next reduction while others still read this one.
    constexpr int kSpan = kThreads / kWarp;
    static_assert(kMaxCluster <= kSpan, "a cluster's blocks are merged like a block's warps");
    static_assert(2 * 2 * kSpan * kMaxStateBytes <= kReduceBytes, "plans leave room for storage");
    __shared__ __align__(16) char storage[2][2 * kSpan * sizeof(State)];
    State* by_warp = reinterpret_cast<State*>(storage[++turn_ % 2]);
    const int entry = threadIdx.x % kSpan;
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = state;
    __syncthreads();  // Every warp's state is written.
    state = entry < blockDim.x / kWarp ? by_warp[entry] : State();
    state.combine(Peers<kSpan>(), context...);
#if __CUDA_ARCH__ >= 900
    if (plan.cluster > 1) {
      State* by_block = by_warp + kSpan;
      Mailbox(turn_).exchange(state, by_block, plan.cluster);
      state = entry < plan.cluster ? by_block[entry] : State();
      state.combine(Peers<kSpan>(), context...);
    }
#endif
    return state;
  }

  // The shared-memory address of this thread's first slot.
  INLINE uint32_t first_slot() const {
    uint32_t address = __cvta_generic_to_shared(dynamic_shared()) + threadIdx.x * 16;
    asm("" : "+r"(address));  // Or the compiler recomputes it for every pack.
    return address;
  }

 private:
  INLINE uint32_t members() const { return low_bits(size) << (threadIdx.x % kWarp - thread); }
  INLINE void sync() const { size <= kWarp ? __syncwarp(members()) : __syncthreads(); }

  uint32_t turn_ = ~0u;
};

}  // namespace jax_ops
