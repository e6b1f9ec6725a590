// Hopper's TMA, wgmma and cluster instructions, with one function for each. They are wrapped so
// that tests/emulated/ can replace this file and run the kernels on a CPU.
#pragma once

#include <cuda.h>

#include "ffi/call.h"
#include "gemm/intrinsics.cuh"
#include "loop/gpu/device.h"
#include "loop/gpu/mbarrier.cuh"

namespace jax_ops::gemm::sm90 {

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int Count>
INLINE void decrease_max_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
INLINE void increase_max_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// The Tensor Memory Accelerator (TMA) copies rectangular boxes of a 16-bit or float32 matrix. A
// box's rows have 32, 64 or 128 bytes, and are swizzled in shared memory as tile_store.cuh
// describes. Whatever lies outside the matrix loads as 0 and is not stored.
using TensorMap = CUtensorMap;

inline TensorMap make_tensor_map(void* data, uint32_t value_bytes, uint64_t rows, uint64_t columns,
                                 uint64_t stride, uint32_t box_rows, uint32_t box_columns) {
  // Asking the runtime for the function avoids linking to the driver, which a machine without a GPU
  // does not have.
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
      value_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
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

INLINE void tma_load(uint32_t to, const TensorMap& map, int row, int column, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}
// Loads a box to the same address in both blocks of the cluster, and signals the barrier in both.
INLINE void tma_load_multicast(uint32_t to, const TensorMap& map, int row, int column,
                               uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t{0b11})
      : "memory");
}
INLINE void tma_store(uint32_t from, const TensorMap& map, int row, int column, bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2}], [%3], %4;" ::"l"(&map),
      "r"(column), "r"(row), "r"(from), "l"(policy)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
INLINE void tma_reduce_add(uint32_t from, const TensorMap& map, int row, int column) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
          "l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
// Waits until all but the thread's last `Pending` TMA stores have read their shared memory.
template <int Pending>
INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
// Makes the thread's writes to shared memory visible to TMA.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores four 8 x 8 matrices of 16-bit values. Lane 8 i + r gives the address of row r of matrix i.
// Lane 4 r + w holds word w of row r of each matrix i, as words[i], before any transposition.
template <bool kTransposed>
INLINE void stmatrix_x4(uint32_t row_address, const uint32_t* words) {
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

// These are the accumulator registers of one thread of a warpgroup, as asm operands with the
// constraint c.
#define REGISTERS_4(c, i) \
  c(accumulators[i]), c(accumulators[i + 1]), c(accumulators[i + 2]), c(accumulators[i + 3])
#define REGISTERS_16(c, i) \
  REGISTERS_4(c, i), REGISTERS_4(c, i + 4), REGISTERS_4(c, i + 8), REGISTERS_4(c, i + 12)
#define REGISTERS_64(c, i) \
  REGISTERS_16(c, i), REGISTERS_16(c, i + 16), REGISTERS_16(c, i + 32), REGISTERS_16(c, i + 48)

// Starts adding the matmul of a 64 x 16 and a 256 x 16 operand of type T to a warpgroup's
// accumulators, or overwriting them with it. `a` and `b` are shared-memory descriptors, and a
// transposed operand is MN-major.
template <class T, bool kTransposedA, bool kTransposedB, bool kOverwrites>
INLINE void wgmma_m64n256k16(float (&accumulators)[128], uint64_t a, uint64_t b) {
#define WGMMA(types, c)                                                                            \
  asm volatile(                                                                                    \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." types                                         \
      " {"                                                                                         \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, " \
      "%56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, " \
      "%74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, " \
      "%92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, "   \
      "%108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, " \
      "%123, %124, %125, %126, %127"                                                               \
      "}, %128, %129, %132, 1, 1, %130, %131;"                                                     \
      : REGISTERS_64(c, 0), REGISTERS_64(c, 64)                                                    \
      : "l"(a), "l"(b), "n"(int(kTransposedA)), "n"(int(kTransposedB)), "n"(int(!kOverwrites)))
  constexpr bool kIsHalf = std::is_same_v<T, Half>;
  if constexpr (kIsHalf && kOverwrites) WGMMA("f16.f16", "=f");
  if constexpr (kIsHalf && !kOverwrites) WGMMA("f16.f16", "+f");
  if constexpr (!kIsHalf && kOverwrites) WGMMA("bf16.bf16", "=f");
  if constexpr (!kIsHalf && !kOverwrites) WGMMA("bf16.bf16", "+f");
#undef WGMMA
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for all committed groups but the last.
INLINE void wgmma_wait_for_previous() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
// Waits for all committed groups. The asm operands keep all reads of the accumulators after the
// wait.
INLINE void wgmma_wait_for_all(float (&accumulators)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : REGISTERS_64("+f", 0), REGISTERS_64("+f", 64)::"memory");
}

#undef REGISTERS_4
#undef REGISTERS_16
#undef REGISTERS_64

template <class Op>
__global__ void __cluster_dims__(Op::kClusterSize) __launch_bounds__(Op::kThreads, 1)
    cluster_kernel(const __grid_constant__ Op op) {
  op();
}

// Launches a persistent kernel, with at most one block on each multiprocessor.
template <class Op>
void launch_clusters(const Call& call, const Op& op) {
  const int blocks = op.shape.template blocks<Op>(current_device().multiprocessors);
  check(cudaFuncSetAttribute(kRegistered<cluster_kernel<Op>>,
                             cudaFuncAttributeMaxDynamicSharedMemorySize, Op::kSharedBytes));
  const auto stream = static_cast<cudaStream_t>(call.stream());
  cluster_kernel<<<blocks, Op::kThreads, Op::kSharedBytes, stream>>>(op);
  check(cudaGetLastError());
}

}  // namespace jax_ops::gemm::sm90
