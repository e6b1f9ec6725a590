// ClusterAllGather gives every block of a cluster one value from each block, through distributed
// shared memory. It synchronizes with mbarriers, because the cluster barrier would also wait for a
// fence on all of the GPU's memory.
#pragma once

#include "loop/gpu/mbarrier.cuh"
#include "simd/math.h"

namespace jax_ops {

#if __CUDA_ARCH__ >= 900
// Rounds alternate between two mbarriers, so that a block may send its next value while another
// block still reads the previous one.
class ClusterAllGather {
 public:
  // Every thread of the cluster must call this before the first round.
  static INLINE void init_barriers() {
    if (threadIdx.x < 2) mbarrier_init(ClusterAllGather(threadIdx.x).barrier_, 1);
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

  // Rounds count from 0, and a block must synchronize between any two of them.
  INLINE explicit ClusterAllGather(uint32_t round) : parity_(round / 2 % 2) {
    __shared__ uint64_t barriers[2];
    barrier_ = __cvta_generic_to_shared(barriers + round % 2);
  }

  // Sets by_block[b] to the `value` of block b. `by_block` must have the same shared-memory address
  // in every block. Thread b sends this block's value to block b.
  template <class T>
  INLINE void exchange(const T& value, T* by_block, uint32_t blocks) const {
    if (threadIdx.x < blocks) {
      constexpr int kWords = sizeof(T) / 4;
      static_assert(std::is_empty_v<T> || sizeof(T) % 4 == 0, "values are sent in words");
      if (threadIdx.x == 0) mbarrier_arrive_expect_tx(barrier_, blocks * 4 * kWords);
      const uint32_t entry = __cvta_generic_to_shared(by_block + __clusterRelativeBlockRank());
      const uint32_t remote_entry = map_shared_rank(entry, threadIdx.x),
                     remote_barrier = map_shared_rank(barrier_, threadIdx.x);
      UNROLL for (int i = 0; i < kWords; ++i) {
        uint32_t word;
        memcpy(&word, reinterpret_cast<const char*>(&value) + 4 * i, 4);
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                remote_entry + 4 * i),
            "r"(word), "r"(remote_barrier)
            : "memory");
      }
    }
    mbarrier_wait_cluster(barrier_, parity_);
  }

 private:
  uint32_t barrier_, parity_;
};
#endif

}  // namespace jax_ops
