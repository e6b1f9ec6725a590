// The linear head's two backward matmuls on Hopper.
#include "gemm/sm90/mainloop.cuh"
#include "head/backward.cuh"

namespace jax_ops::head {

const Target hidden_gradient = hidden_gradient_target<sm90::Gemm>("head_hidden_gradient_hopper");
const Target matrix_gradient = matrix_gradient_target<sm90::Gemm>("head_matrix_gradient_hopper");

}  // namespace jax_ops::head
