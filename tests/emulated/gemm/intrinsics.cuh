// Emulates cuda/gemm/intrinsics.cuh on a CPU.
#pragma once

#include "machine.h"

namespace jax_ops::gemm {

inline int thread_index() { return machine::thread().index; }
inline int block_index() { return 2 * machine::cluster->index + machine::thread().rank; }
inline int block_count() { return 2 * machine::cluster->count; }
inline uint32_t shared_memory() { return 16; }

inline int warp_uniform(int x) { return machine::gather(x)[0]; }
template <class T>
T shuffle_xor(T x, int bits) {
  return bit_cast<T>(machine::gather(bit_cast<uint32_t>(x))[thread_index() % 32 ^ bits]);
}
inline void sync_warp() { machine::gather(0); }

inline uint32_t pack_bfloat16(float low, float high) {
  return from_float<BFloat>(low).bits | uint32_t{from_float<BFloat>(high).bits} << 16;
}
inline void prefetch_into_l1(const void*) {}

}  // namespace jax_ops::gemm
