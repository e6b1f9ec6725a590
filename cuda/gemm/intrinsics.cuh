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
INLINE bool any_lane(bool condition) { return __any_sync(~0u, condition); }
INLINE void sync_warp() { __syncwarp(); }

// Tells the L2 cache that the 128 bytes at this address need never be written back to memory.
INLINE void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// Makes the compiler put x in its register at this point. A branch around this stays a branch, and
// does not become a selection for each value.
INLINE void fence_value(float& x) { asm volatile("" : "+f"(x)); }

// Rounds two values to the 16-bit type T, and packs them into one word.
template <class T>
INLINE uint32_t pack(float low, float high) {
  return round_pair<T>(low, high);
}
// Clamps x to [0, 1], and turns NaN into 0. After an FMA this costs no instruction.
INLINE float saturate(float x) { return __saturatef(x); }
// Returns the upper halves of two words, packed into one word.
INLINE uint32_t upper_halves(uint32_t low, uint32_t high) { return __byte_perm(low, high, 0x7632); }

INLINE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}
INLINE void prefetch_into_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace jax_ops::gemm
