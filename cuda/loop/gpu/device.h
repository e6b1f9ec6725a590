// What the current GPU offers, and CUDA's errors in words that say what to do.
#pragma once

#include <cuda_runtime_api.h>

#include "loop/gpu/planner.h"

namespace jax_ops {

// Environment variables can lower its limits, to run a smaller GPU's plans on a larger one.
const Device& current_device();

void check(cudaError_t status);

}  // namespace jax_ops
