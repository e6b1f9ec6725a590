// This file wraps PTX's mbarrier instructions, for sm_90 and later. Addresses of type uint32_t are
// in shared memory.
#pragma once

#include "simd/vec.h"

namespace jax_ops {

// Initializes an mbarrier. A phase completes when `arrivals` arrivals and all expected bytes are
// in.
INLINE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
// Arrives, and makes the current phase also wait for `bytes` bytes of asynchronous writes.
INLINE void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// Returns the address of the same shared-memory location in the cluster's block of rank `block`.
INLINE uint32_t map_shared_rank(uint32_t address, int block) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
  return remote;
}
// Arrives at the mbarrier of the cluster's block of rank `block`, which may be this block.
INLINE void mbarrier_arrive_cluster(uint32_t barrier, int block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_shared_rank(barrier, block))
               : "memory");
}
// Waits until the phase of this parity has completed, so that the current phase has the other
// parity.
INLINE void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{\n.reg .pred over;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
// Waits like mbarrier_wait, and also makes visible what the cluster's other blocks stored in shared
// memory.
INLINE void mbarrier_wait_cluster(uint32_t barrier, int parity) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // The fence is restricted to shared memory. An acquire for all memory would invalidate the L1
  // cache, which slows the backward pass of dropout_add_norm by 6%.
  asm volatile(
      "{\n.reg .pred over;\nagain:\n"
      "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again;\n"
      "fence.acquire.sync_restrict::shared::cluster.cluster;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{\n.reg .pred over;\nagain:\n"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
#endif
}

}  // namespace jax_ops
