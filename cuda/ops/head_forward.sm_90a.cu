// The linear head's forward matmul on Hopper.
#include "gemm/sm90/mainloop.cuh"
#include "head/forward.cuh"

namespace jax_ops::head {

const Target forward = forward_target<sm90::Gemm>("head_forward");

}  // namespace jax_ops::head
