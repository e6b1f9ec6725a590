// The linear head's forward matmul on Ampere, Ada and sm_120.
#include "gemm/sm80/mainloop.cuh"
#include "head/forward.cuh"

namespace jax_ops::head {

const Target ampere_forward = forward_target<sm80::Gemm>("head_forward_ampere");

}  // namespace jax_ops::head
