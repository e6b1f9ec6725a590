// Emulates cuda/gemm/intrinsics.cuh on a CPU.
#pragma once

#include "machine.h"

namespace jax_ops::gemm {

inline int thread_index() { return machine::thread().index; }
inline int block_index() {
  return machine::cluster->blocks.size() * machine::cluster->index + machine::thread().rank;
}
inline int block_count() { return machine::cluster->blocks.size() * machine::cluster->count; }
inline uint32_t shared_memory() { return 16; }

inline int warp_uniform(int x) { return machine::gather(x)[0][0]; }
template <class T>
T shuffle_xor(T x, int bits) {
  return bit_cast<T>(machine::gather(bit_cast<uint32_t>(x))[thread_index() % 32 ^ bits][0]);
}
inline bool any_lane(bool condition) {
  const auto& lanes = machine::gather(condition);
  return std::any_of(lanes, lanes + 32, [](const auto& words) { return words[0]; });
}
inline void sync_warp() { machine::gather(); }

inline void discard_line(const void* address) { memset(const_cast<void*>(address), 0xff, 128); }
inline void fence_value(float&) {}

template <class T>
uint32_t pack(float low, float high) {
  return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16;
}
inline float saturate(float x) { return x > 0 ? std::min(x, 1.f) : 0; }
inline uint32_t upper_halves(uint32_t low, uint32_t high) { return low >> 16 | high & 0xffff0000; }

inline void store_shared(uint32_t address, uint32_t word) {
  machine::block().at(address) = word, machine::block().at(address + 2) = word >> 16;
  machine::thread().unshown_writes = true;
}
inline void prefetch_into_l1(const void*) {}

}  // namespace jax_ops::gemm
