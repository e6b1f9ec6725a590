// Ampere's cp.async, ldmatrix and mma.sync instructions, with one function for each. They are
// wrapped so that tests/emulated/ can replace this file and run the kernels on a CPU.
#pragma once

#include "ffi/call.h"
#include "gemm/intrinsics.cuh"
#include "loop/gpu/device.h"

namespace jax_ops::gemm::sm80 {

INLINE void sync_block() { __syncthreads(); }

// Starts to copy 16 bytes from global to shared memory, or without `is_valid` to write zeros there.
INLINE void cp_async(uint32_t to, const void* from, bool is_valid) {
  asm volatile(
      "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(int(is_valid))
      : "memory");
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but the thread's last `Pending` committed groups.
template <int Pending>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Adds to a value in global memory, and unlike `+=` does not wait for the old value.
INLINE void add_to_global(float* address, float x) { atomicAdd(address, x); }

INLINE void load_shared_16_bytes(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Loads four 8 x 8 matrices of 16-bit values. Lane 8 i + r gives the address of row r of matrix i.
// Lane 4 r + w gets word w of row r of each matrix i, as words[i], after any transposition.
template <bool kTransposed>
INLINE void ldmatrix_x4(uint32_t (&words)[4], uint32_t row_address) {
#define LOAD(how)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(row_address)                                                        \
               : "memory")
  if constexpr (kTransposed) {
    LOAD(".trans");
  } else {
    LOAD("");
  }
#undef LOAD
}

// Adds the matmul of a 16 x 16 and an 8 x 16 operand of type T to the thread's four accumulators.
// The words are 8 x 8 matrices as ldmatrix gives them. Those of `a` start at (m, k) = (0, 0),
// (8, 0), (0, 8) and (8, 8), and those of `b` at k = 0 and k = 8.
template <class T>
INLINE void mma_m16n8k16(float* accumulators, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(types)                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), \
                 "+f"(accumulators[3])                                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    MMA("f16.f16");
  } else {
    MMA("bf16.bf16");
  }
#undef MMA
}

template <class Op>
__global__ void __launch_bounds__(Op::kThreads, 1) block_kernel(const __grid_constant__ Op op) {
  op();
}

// Launches a persistent kernel, with at most one block on each multiprocessor.
template <class Op>
void launch_blocks(const Call& call, const Op& op) {
  const int blocks = op.shape.template blocks<Op>(current_device().multiprocessors);
  check(cudaFuncSetAttribute(kRegistered<block_kernel<Op>>,
                             cudaFuncAttributeMaxDynamicSharedMemorySize, Op::kSharedBytes));
  const auto stream = static_cast<cudaStream_t>(call.stream());
  block_kernel<<<blocks, Op::kThreads, Op::kSharedBytes, stream>>>(op);
  check(cudaGetLastError());
}

}  // namespace jax_ops::gemm::sm80
