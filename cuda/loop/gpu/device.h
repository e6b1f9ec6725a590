// What the current GPU offers, loading the kernels onto it, and CUDA's errors in words that say
// what to do.
#pragma once

#include <cuda_runtime_api.h>

#include "loop/gpu/planner.h"

namespace jax_ops {

// Environment variables can lower its limits, to run a smaller GPU's plans on a larger one.
const Device& current_device();

void check(cudaError_t status);

// Loads every registered kernel onto the current GPU, unless that has been done.
//
// CUDA would otherwise load a kernel at its first launch, which can wait for all running kernels.
// If one of those is a collective that waits for another GPU's launch, the program deadlocks.
void load_kernels();
int devices_with_kernels_loaded();

const void* register_kernel(const void* kernel);

// A kernel's address, for launching it. Naming it here registers the kernel at import.
template <auto Kernel>
inline const void* const kRegistered = register_kernel(reinterpret_cast<const void*>(Kernel));

}  // namespace jax_ops
