// A team on the GPU: up to a warp, a block, or a cluster of blocks.
#pragma once

namespace jax_ops {

constexpr int kWarp = 32, kBlock = 256, kMaxCluster = 8;

// Shared memory is cut into planes of 16 bytes a thread. A thread touches only its own 16 bytes, so
// staging needs no barrier and has no bank conflicts.
struct Plan {
  int64_t tasks;
  int size;               // Threads in a team.
  int block;              // Threads in a block.
  int cluster = 1;        // Blocks in a team.
  bool resident = false;  // A thread has a slot for each of its packs.
  bool allows_plain = true;
  int slot_bytes = 0;   // From one slot to the next.
  int plane_bytes = 0;  // From one plane to the next.
  int first_sum = -1;   // Where a slot's ColumnSums start, if they are in shared memory.
  int shared_bytes = 0;
};

// Reductions over each aligned group of `span` lanes. Every lane gets the same result.
template <int Span>
struct Lanes {
  int span = Span;
  LaneBits members = ~LaneBits{0};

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
  // Whether this is the group's first lane with `condition`.
  INLINE bool is_first(bool condition) const {
    const int lane = threadIdx.x % kWarp;
    const LaneBits up_to_own = first_lanes(lane + 1) & ~first_lanes(lane & -span);
    return (__ballot_sync(members, condition) & up_to_own) == 1u << lane;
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

class Team {
 public:
  const Plan& plan;
  const int size;
  int rank;
  int64_t task;

  INLINE explicit Team(const Plan& plan) : plan(plan), size(plan.size) {
    if (size <= kWarp) {
      const int shift = __ffs(size) - 1;
      rank = threadIdx.x & (size - 1);
      task = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
    } else {
      rank = (blockIdx.x & (plan.cluster - 1)) * blockDim.x + threadIdx.x;
      task = blockIdx.x >> (__ffs(plan.cluster) - 1);
    }
#if __CUDA_ARCH__ >= 900
    // A block's shared memory may be written only once the block has started.
    if (plan.cluster > 1) {
      __cluster_barrier_arrive_relaxed();
      __cluster_barrier_wait();
    }
#endif
  }

  // Orders the team's earlier memory accesses before its later ones. Not for clusters.
  INLINE void sync() const { size <= kWarp ? __syncwarp(members()) : __syncthreads(); }
  // The same with no test, for the teams of plan_blocks.
  INLINE void sync_block() const { __syncthreads(); }

  // Also syncs. State::combine(lanes) merges the lanes' states, and State() is its identity.
  template <class State>
  INLINE State reduce(State state) {
    if (size < kWarp) {
      if (size > 1) state.combine(Lanes<0>{size, members()});
      return sync(), state;
    }
    state.combine(Lanes<kWarp>());
    if (size == kWarp) return sync(), state;

    // Two sets, so that a warp may start the next reduction while others still read this one.
    constexpr int kSpan = kBlock / kWarp;
    static_assert(kMaxCluster <= kSpan);
    __shared__ __align__(16) char storage[2][2 * kSpan * sizeof(State)];
    State* by_warp = reinterpret_cast<State*>(storage[parity_ ^= 1]);
    const int entry = threadIdx.x % kSpan;
    if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = state;
    __syncthreads();  // Every warp's state is written.
    state = entry < blockDim.x / kWarp ? by_warp[entry] : State();
    state.combine(Lanes<kSpan>());
#if __CUDA_ARCH__ >= 900
    if (plan.cluster > 1) {
      State* by_block = by_warp + kSpan;
      if (threadIdx.x < plan.cluster) {
        State* own = by_block + (blockIdx.x & (plan.cluster - 1));
        *static_cast<State*>(__cluster_map_shared_rank(own, threadIdx.x)) = state;
      }
      __cluster_barrier_arrive();
      __cluster_barrier_wait();  // Every block has handed its state to every other.
      state = entry < plan.cluster ? by_block[entry] : State();
      state.combine(Lanes<kSpan>());
    }
#endif
    return state;
  }

  // Fast memory for the team, or null.
  INLINE void* scratch() const { return plan.shared_bytes ? shared() : nullptr; }

  // The shared-memory address of this thread's first slot.
  INLINE uint32_t first_slot() const {
    uint32_t address = __cvta_generic_to_shared(shared()) + threadIdx.x * 16;
    asm("" : "+r"(address));  // Or the compiler recomputes it for every pack.
    return address;
  }

 private:
  static INLINE char* shared() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
  }

  INLINE LaneBits members() const { return first_lanes(size) << (threadIdx.x % kWarp - rank); }

  int parity_ = 0;
};

}  // namespace jax_ops
