// The linear head's two backward matmuls on Ampere, Ada and sm_120.
#include "gemm/sm80/mainloop.cuh"
#include "head/backward.cuh"

namespace jax_ops::head {

const Target ampere_hidden_gradient =
    hidden_gradient_target<sm80::Gemm>("head_hidden_gradient_ampere");
const Target ampere_matrix_gradient =
    matrix_gradient_target<sm80::Gemm>("head_matrix_gradient_ampere");

}  // namespace jax_ops::head
