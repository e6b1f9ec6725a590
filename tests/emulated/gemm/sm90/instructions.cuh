// Emulates cuda/gemm/sm90/instructions.cuh and the mbarrier instructions on a CPU.
#pragma once

#include "gemm/intrinsics.cuh"

namespace jax_ops::gemm::sm90 {

using machine::TensorMap;

inline void sync_cluster() {
  machine::meet(machine::cluster->meeting, 2 * machine::cluster->threads);
}
template <int Count>
void decrease_max_registers() {}
template <int Count>
void increase_max_registers() {}

inline void mbarrier_init(uint32_t barrier, int arrivals) {
  machine::block().at(barrier + 6) = 0;
  machine::block().barriers[barrier] = {arrivals, arrivals};
}
inline void mbarrier_arrive_cluster(uint32_t address, int block) {
  machine::Barrier& barrier = machine::cluster->blocks[block].barriers.at(address);
  machine::require(barrier.missing-- > 0, "a barrier got too many arrivals");
  barrier.settle();
}
inline void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  machine::block().barriers.at(barrier).bytes += bytes;
  mbarrier_arrive_cluster(barrier, machine::thread().rank);
}
inline void mbarrier_wait(uint32_t address, int parity) {
  const machine::Barrier& barrier = machine::block().barriers.at(address);
  machine::wait_until([&barrier, parity] { return barrier.phase % 2 != parity; });
}

inline TensorMap make_tensor_map(void* data, int value_bytes, int64_t rows, int64_t columns,
                                 int64_t stride, int box_rows, int box_columns) {
  const int halves = value_bytes / 2;
  const bool aligned = reinterpret_cast<uintptr_t>(data) % 16 == 0 && halves * stride % 8 == 0;
  machine::require(aligned && rows > 0 && columns > 0, "the driver would refuse this matrix");
  return {
      static_cast<uint16_t*>(data), value_bytes, rows, halves * columns, halves * stride, box_rows,
      halves * box_columns};
}
inline void tma_load(uint32_t to, const TensorMap& map, int row, int column, uint32_t barrier) {
  machine::load(machine::block(), to, map, row, column, barrier);
}
inline void tma_load_multicast(uint32_t to, const TensorMap& map, int row, int column,
                               uint32_t barrier) {
  for (auto& block : machine::cluster->blocks) machine::load(block, to, map, row, column, barrier);
}
inline void tma_store(uint32_t from, const TensorMap& map, int row, int column, bool) {
  machine::store(from, map, row, column, false);
}
inline void tma_reduce_add(uint32_t from, const TensorMap& map, int row, int column) {
  machine::store(from, map, row, column, true);
}
template <int Pending>
void tma_store_wait() {
  machine::finish_all_but(machine::thread().stores, Pending);
}
inline void fence_proxy_async() { machine::thread().unshown_writes = false; }

template <bool kTransposed>
void stmatrix_x4(uint32_t row_address, const uint32_t* words) {
  const auto& rows = machine::gather(row_address);
  const int lane = thread_index() % 32;
  for (int i = 0; i < 8; ++i) {
    int row = lane / 4, column = lane % 4 * 2 + i % 2;
    if (kTransposed) std::swap(row, column);
    machine::block().at(rows[i / 2 * 8 + row][0] + 2 * column) = words[i / 2] >> i % 2 * 16;
  }
  machine::thread().unshown_writes = true;
}

template <class T, bool kTransposedA, bool kTransposedB, bool kOverwrites>
void wgmma_m64n256k16(float (&accumulators)[128], uint64_t a, uint64_t b) {
  machine::thread().uncommitted.push_back([&accumulators, a, b] {
    const int warp = thread_index() / 32 % 4, lane = thread_index() % 32;
    if (kOverwrites) std::fill_n(accumulators, 128, 0);
    float rows[2][16], column[16];
    for (int r = 0; r < 2; ++r)
      machine::read_16<T>(a, kTransposedA, 16 * warp + 8 * r + lane / 4, rows[r]);
    for (int j = 0; j < 64; ++j) {
      machine::read_16<T>(b, kTransposedB, j / 2 * 8 + lane % 4 * 2 + j % 2, column);
      for (int i = 0; i < 32; ++i)
        accumulators[j / 2 * 4 + i % 2 * 2 + j % 2] += rows[i % 2][i / 2] * column[i / 2];
    }
  });
}
inline void wgmma_fence() {}
inline void wgmma_commit() { machine::commit(); }
// The lanes of a warp wait together.
inline void wgmma_wait_for_previous() {
  machine::finish_all_but(machine::thread().groups, 1), sync_warp();
}
inline void wgmma_wait_for_all(float (&)[128]) {
  machine::finish_all_but(machine::thread().groups, 0), sync_warp();
}

template <class Op>
void launch_clusters(const Call&, const Op& op) {
  machine::launch(op);
}

}  // namespace jax_ops::gemm::sm90
