// A team on the GPU: up to a warp, a block, or a cluster of blocks.
#pragma once

namespace jax_ops {

constexpr int kWarp = 32;

// Shared memory is cut into planes of 16 bytes a thread. A thread touches only its own 16 bytes, so
// staging needs no barrier and has no bank conflicts.
struct Plan {
  int64_t tasks;
  int size;              // Threads in a team.
  int block;             // Threads in a block.
  int cluster = 1;       // Blocks in a team.
  int slots = 0;         // Packs that a thread stages at a time.
  int slot_bytes = 0;    // From one slot to the next.
  int plane_bytes = 0;   // From one plane to the next.
  int first_sum = -1;    // Where a slot's ColumnSums start, if they are in shared memory.
  int shared_bytes = 0;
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
      lanes_ = first_lanes(size) << (threadIdx.x % kWarp - rank);
    } else {
      rank = (blockIdx.x & (plan.cluster - 1)) * blockDim.x + threadIdx.x;
      task = blockIdx.x >> (__ffs(plan.cluster) - 1);
    }
  }

  // A block must outlive its peers' reads of its shared memory.
  INLINE ~Team() { await_peers(); }

  // Orders the team's earlier memory accesses before its later ones.
  INLINE void sync() {
    if (size <= kWarp) return __syncwarp(lanes_);
#if __CUDA_ARCH__ >= 900
    if (plan.cluster > 1) {
      await_peers();
      __cluster_barrier_arrive();
      return __cluster_barrier_wait();
    }
#endif
    __syncthreads();
  }

  // Also syncs. State() must be the identity of State::merge.
  template <class State>
  INLINE State reduce(State state) {
    // Two sets, so that a warp may start the next reduction while others still read this one.
    __shared__ __align__(16) char storage[2][kWarp / 2][sizeof(State)];
    state = reduce_lanes(state, smaller(size, kWarp));
    if (size <= kWarp) return sync(), state;

    State* by_warp = reinterpret_cast<State*>(storage[parity_ ^= 1]);
    const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
    if (lane == 0) by_warp[threadIdx.x / kWarp] = state;
    sync();  // Every warp's state is written.
#if __CUDA_ARCH__ >= 900
    if (plan.cluster > 1) {
      // kWarp / cluster lanes share out the warps of each block.
      const int peer = lane & (plan.cluster - 1), shift = __ffs(plan.cluster) - 1;
      const State* remote = static_cast<State*>(__cluster_map_shared_rank(by_warp, peer));
      state = State();
      NO_UNROLL for (int i = lane >> shift; i < warps; i += kWarp >> shift) state.merge(remote[i]);
      state = reduce_lanes(state, kWarp);
      __cluster_barrier_arrive();
      peers_pending_ = true;
      return state;
    }
#endif
    const int span = 1 << (32 - __clz(warps - 1)), warp = lane & (span - 1);
    return reduce_lanes(warp < warps ? by_warp[warp] : State(), span);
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

  template <class State>
  INLINE State reduce_lanes(State state, int span) const {
    struct Words {
      uint32_t word[sizeof(State) / 4];
    };
    NO_UNROLL for (int step = span / 2; step > 0; step /= 2) {
      Words other = bit_cast<Words>(state);
      UNROLL for (uint32_t& word : other.word) word = __shfl_xor_sync(lanes_, word, step);
      state.merge(bit_cast<State>(other));
    }
    return state;
  }

  INLINE void await_peers() {
#if __CUDA_ARCH__ >= 900
    if (peers_pending_) __cluster_barrier_wait();
    peers_pending_ = false;
#endif
  }

  LaneBits lanes_ = ~LaneBits{0};
  int parity_ = 0;
  bool peers_pending_ = false;
};

}  // namespace jax_ops
