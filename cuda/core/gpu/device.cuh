// What the current GPU offers, and CUDA's errors in words that say what to do.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_ops {

// A block's shared memory that the driver and Team::reduce take.
constexpr int kSharedOverhead = 3072;

struct Device {
  int multiprocessors;
  int shared_bytes;  // That a block may ask for.
  int max_cluster;   // A power of two: 1 without clusters.
};

// Environment variables can lower the last two, to run a smaller GPU's plans on a larger one.
const Device& current_device();

void check(cudaError_t status);

}  // namespace jax_ops
