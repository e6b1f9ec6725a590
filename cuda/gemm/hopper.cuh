// Hopper's instructions for matrix products, one function each. Addresses of type uint32_t are in
// shared memory. tests/emulated/gemm/hopper.cuh has these and barrier.cuh's for a CPU.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "ffi/call.h"
#include "loop/gpu/barrier.cuh"
#include "loop/gpu/device.h"
#include "simd/pack.h"

namespace jax_ops::hopper {

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }
INLINE uint32_t shared_memory() {
  extern __shared__ char bytes[];
  return __cvta_generic_to_shared(bytes);
}

// Tells the compiler that a whole warp has this value.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
template <class T>
INLINE T from_lane_xor(T x, int bits) {
  return __shfl_xor_sync(~0u, x, bits);
}
INLINE void sync_warp() { __syncwarp(); }
INLINE void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int Count>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// The copy engine moves boxes of a matrix of bfloat16 or float values. A box's rows have 32, 64 or
// 128 bytes, which lie in shared memory as `swizzled` in outlet.cuh says. What lies outside the
// matrix loads as 0 and is not stored.
using TensorMap = CUtensorMap;

inline TensorMap tensor_map(void* data, uint32_t value_bytes, uint64_t rows, uint64_t columns,
                            uint64_t stride, uint32_t box_rows, uint32_t box_columns) {
  // Asking the runtime spares linking to the driver, which a machine without a GPU lacks.
  static const auto encode = [] {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                           cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &address, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();
  const uint64_t extents[] = {columns, rows}, stride_bytes = value_bytes * stride;
  const uint32_t box[] = {box_columns, box_rows}, steps[] = {1, 1};
  const uint32_t row_bytes = value_bytes * box_columns;
  const auto type =
      value_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const auto swizzle = row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                       : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_128B;
  TensorMap map;
  const CUresult status =
      encode(&map, type, 2, data, extents, &stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled gave error " + std::to_string(status));
  }
  return map;
}

INLINE void load_box(uint32_t to, const TensorMap& map, int row, int column, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}
// To the same place and barrier in both blocks.
INLINE void load_box_for_pair(uint32_t to, const TensorMap& map, int row, int column,
                              uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}
INLINE void store_box(uint32_t from, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
INLINE void add_box(uint32_t from, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
          "l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
// Until all but this thread's last few stores have read their boxes.
template <int Pending>
INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
INLINE void show_writes_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void store_word(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}
// Lane l gives the address of row l % 8 of matrix l / 8. Its words[i] goes to row l / 4 of matrix
// i, as that row's word l % 4, or to the mirror image of that place.
template <bool kTransposed>
INLINE void store_four_matrices(uint32_t row_address, const uint32_t* words) {
#define STORE(how)                                                        \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how                        \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),  \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) \
               : "memory")
  if constexpr (kTransposed) {
    STORE(".trans");
  } else {
    STORE("");
  }
#undef STORE
}
INLINE uint32_t bfloat_pair(float low, float high) { return round_pair<BFloat>(low, high); }
INLINE void prefetch_into_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Four warps hold 64 x 256 sums. Lane l of warp w has, as sums[4 j + 2 r + c], that of row
// 16 w + 8 r + l / 4 and column 8 j + 2 (l % 4) + c.
using Sums = float[128];

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)

// Starts adding the product of 64 x 16 and 256 x 16 bfloat16 values.
// An operand is transposed if its 16 run down its boxes, and not along their rows.
template <bool kTransposedA, bool kTransposedB>
INLINE void multiply(Sums& sums, uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, "
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "
      "%56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, "
      "%74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, "
      "%92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, "
      "%108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, "
      "%123, %124, %125, %126, %127"
      "}, %128, %129, 1, 1, 1, %130, %131;"
      : SUMS_64(0), SUMS_64(64)
      : "l"(a), "l"(b), "n"(int(kTransposedA)), "n"(int(kTransposedB)));
}
INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void wait_for_earlier_products() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
INLINE void wait_for_sums(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS_64(0), SUMS_64(64)::"memory");
}

#undef SUMS_4
#undef SUMS_16
#undef SUMS_64

template <class Op>
__global__ void __cluster_dims__(2) __launch_bounds__(Op::kThreads, 1)
    run_pairs(const __grid_constant__ Op op) {
  op();
}

// Runs op() on as many pairs of blocks as the GPU holds at once, and at most `most`.
template <class Op>
void launch_pairs(const Call& call, const Op& op, int64_t most) {
  const int pairs = std::min<int64_t>(most, current_device().multiprocessors / 2);
  check(cudaFuncSetAttribute(kRegistered<run_pairs<Op>>,
                             cudaFuncAttributeMaxDynamicSharedMemorySize, Op::kSharedBytes));
  const auto stream = static_cast<cudaStream_t>(call.stream());
  run_pairs<<<2 * pairs, Op::kThreads, Op::kSharedBytes, stream>>>(op);
  check(cudaGetLastError());
}

}  // namespace jax_ops::hopper
