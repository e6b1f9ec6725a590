// How the blocks of a cluster hand each other a value. The cluster's own barrier would also wait
// for a fence on all of the GPU's memory.
#pragma once

#include "loop/gpu/barrier.cuh"
#include "simd/math.h"

namespace jax_ops {

#if __CUDA_ARCH__ >= 900
// Two take turns, so that a block may send its next value while another still reads the last.
class Mailbox {
 public:
  // Every thread of the cluster calls this first.
  static INLINE void open_both() {
    if (threadIdx.x < 2) make_barrier(Mailbox(threadIdx.x).barrier_, 1);
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

  // Turns count from 0, with a barrier of the block between any two.
  INLINE explicit Mailbox(uint32_t turn) : parity_(turn / 2 % 2) {
    __shared__ uint64_t barriers[2];
    barrier_ = __cvta_generic_to_shared(barriers + turn % 2);
  }

  // Fills by_block, which is at the same place in the shared memory of each block.
  template <class T>
  INLINE void exchange(const T& own, T* by_block, uint32_t blocks) const {
    if (threadIdx.x < blocks) {
      constexpr int kWords = sizeof(T) / 4;
      static_assert(std::is_empty_v<T> || sizeof(T) % 4 == 0, "values are sent in words");
      if (threadIdx.x == 0) arrive_expecting(barrier_, blocks * 4 * kWords);
      const uint32_t place = __cvta_generic_to_shared(by_block + __clusterRelativeBlockRank());
      const uint32_t to = in_block(place, threadIdx.x), barrier = in_block(barrier_, threadIdx.x);
      UNROLL for (int i = 0; i < kWords; ++i) {
        uint32_t word;
        memcpy(&word, reinterpret_cast<const char*>(&own) + 4 * i, 4);
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                to + 4 * i),
            "r"(word), "r"(barrier)
            : "memory");
      }
    }
    wait_past_in_cluster(barrier_, parity_);
  }

 private:
  uint32_t barrier_, parity_;
};
#endif

}  // namespace jax_ops
