// Barriers in shared memory, from sm_90 on. Addresses of type uint32_t are in shared memory.
#pragma once

#include "simd/vec.h"

namespace jax_ops {

// A barrier's phase ends when all of its arrivals and expected bytes are in.
INLINE void make_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
INLINE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// The same place in another block of the cluster.
INLINE uint32_t in_block(uint32_t address, int block) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
  return remote;
}
INLINE void arrive_in_block(uint32_t barrier, int block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, block))
               : "memory");
}
// Returns once the current phase is not of this parity.
INLINE void wait_past(uint32_t barrier, int parity) {
  asm volatile(
      "{\n.reg .pred over;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
// The same, and it makes visible what the cluster's other blocks stored in shared memory.
INLINE void wait_past_in_cluster(uint32_t barrier, int parity) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // An acquire for all memory would empty the L1 cache, which costs the norm's gradient 6%.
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
