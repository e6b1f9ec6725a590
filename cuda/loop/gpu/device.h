// This file queries the current GPU's limits, loads the kernels onto it, and turns CUDA's errors
// into exceptions that say what to do.
#pragma once

#include <cuda_runtime_api.h>

#include "loop/gpu/planner.h"

namespace jax_ops {

// Returns the current GPU's limits. JAX_OPS_MAX_SHARED_BYTES and JAX_OPS_MAX_CLUSTER_SIZE can lower
// them, to run a smaller GPU's plans on a larger one.
const Device& current_device();

// Throws unless `status` is cudaSuccess.
void check(cudaError_t status);

// Loads every registered kernel onto the current GPU, unless that has been done.
//
// CUDA would otherwise load a kernel at its first launch, which can wait for all running kernels.
// If one of those is a collective that waits for another GPU's launch, the program deadlocks.
void load_kernels();
int devices_with_kernels_loaded();

const void* register_kernel(const void* kernel);

// The address with which to launch a kernel. Using this variable registers the kernel at import.
template <auto Kernel>
inline const void* const kRegistered = register_kernel(reinterpret_cast<const void*>(Kernel));

}  // namespace jax_ops
