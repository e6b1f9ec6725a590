// The linear head's forward matmuls on Hopper.
#include "gemm/sm90/mainloop.cuh"
#include "head/forward.cuh"

namespace jax_ops::head {

const Target forward = forward_target<sm90::Gemm>("head_forward_hopper");
const Target distillation = distillation_target<sm90::Gemm>("head_distillation_hopper");

}  // namespace jax_ops::head
