// Emulates cuda/gemm/sm80/instructions.cuh on a CPU.
#pragma once

#include "gemm/intrinsics.cuh"

namespace jax_ops::gemm::sm80 {

inline void sync_block() { machine::meet(machine::block().meeting, machine::cluster->threads); }

inline void cp_async(uint32_t to, const void* from, bool is_valid) {
  machine::require((to | reinterpret_cast<uintptr_t>(from)) % 16 == 0, "a copy is not aligned");
  uint16_t* destination = &machine::block().at(to + 14) - 7;
  memset(destination, 0xff, 16);
  machine::thread().uncommitted.push_back(
      [=] { is_valid ? memcpy(destination, from, 16) : memset(destination, 0, 16); });
}
inline void cp_async_commit() { machine::commit(); }
template <int Pending>
void cp_async_wait() {
  machine::finish_all_but(machine::thread().groups, Pending);
}

inline void add_to_global(float* address, float x) { *address += x; }

inline void load_shared_16_bytes(uint32_t (&words)[4], uint32_t address) {
  memcpy(words, &machine::block().at(address + 14) - 7, 16);
}

template <bool kTransposed>
void ldmatrix_x4(uint32_t (&words)[4], uint32_t row_address) {
  const auto& rows = machine::gather(row_address);
  const int lane = thread_index() % 32;
  uint16_t values[8];
  for (int i = 0; i < 8; ++i) {
    int row = lane / 4, column = lane % 4 * 2 + i % 2;
    if (kTransposed) std::swap(row, column);
    values[i] = machine::block().at(rows[i / 2 * 8 + row][0] + 2 * column);
  }
  memcpy(words, values, 16);
}

template <class T>
void mma_m16n8k16(float* accumulators, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto& lanes = machine::gather(a[0], a[1], a[2], a[3], b0, b1);
  // Returns the entry at this row and k, of the 8 x 8 matrices that are in this word of each lane.
  const auto entry = [&](int word, int row, int k) {
    return to_float(T{uint16_t(lanes[4 * row + k % 8 / 2][word] >> k % 2 * 16)});
  };
  const int lane = thread_index() % 32;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      accumulators[i] +=
          entry(k / 8 * 2 + i / 2, lane / 4, k) * entry(4 + k / 8, lane % 4 * 2 + i % 2, k);
    }
  }
}

template <class Op>
void launch_blocks(const Call&, const Op& op) {
  machine::launch(op);
}

}  // namespace jax_ops::gemm::sm80
