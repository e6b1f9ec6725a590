// The CUDA intrinsics that the GEMMs and their epilogues use on every architecture. They are
// wrapped so that tests/emulated/ can replace this file and run the kernels on a CPU.
#pragma once

#include "simd/pack.h"

namespace jax_ops::gemm {

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }

// Returns the address of dynamic shared memory. All addresses of type uint32_t are in shared
// memory.
INLINE uint32_t shared_memory() {
  extern __shared__ char bytes[];
  return __cvta_generic_to_shared(bytes);
}

// Tells the compiler that all lanes of the warp have this value, so it can use a uniform register.
INLINE int warp_uniform(int x) { return __shfl_sync(~0u, x, 0); }
template <class T>
INLINE T shuffle_xor(T x, int lane_mask) {
  return __shfl_xor_sync(~0u, x, lane_mask);
}
INLINE void sync_warp() { __syncwarp(); }

INLINE uint32_t pack_bfloat16(float low, float high) { return round_pair<BFloat>(low, high); }
INLINE void prefetch_into_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace jax_ops::gemm
