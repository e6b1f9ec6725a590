// The forward matmul of a linear head, hidden @ matrix, with the loss in its epilogue. The logits
// never leave the registers. The GEMM's M is the rows, N the classes and K the features.
// jax_ops/_linear/routes/tensor_cores/kernels.py documents the buffers.
#pragma once

#include "head/exponentials.cuh"
#include "head/scores.cuh"
#include "head/statistics.cuh"

namespace jax_ops::head {

// A step does nothing if its buffers are absent. Only the soft cap has kernels of its own.
template <class Gemm>
using UncappedEpilogue =
    Epilogue<ForwardTile<typename Gemm::Fragment>, LoadRows, AddBias, MaskPadding, RowMax,
             Argmax<false>, WeightedGap, PickExtraScore, Exponentials<Gemm, false>>;
template <class Gemm>
using CappedEpilogue =
    Epilogue<ForwardTile<typename Gemm::Fragment>, LoadRows, AddBias, MaskPadding, Argmax<true>,
             SoftCap, RowMax, WeightedGap, PickExtraScore, Exponentials<Gemm, true>>;

template <class Gemm, Major kMatrixMajor>
void launch_forward(const Call& call) {
  const Matrix hidden{call.operand("hidden")}, matrix{call.operand("matrix")};
  const int rows = hidden.rows, features = hidden.columns, classes = call.integer("columns");
  Shape shape{rows, classes, features, kM, scalar_data<int32_t>(call.operand("active_rows"))};
  shape.row_block_mask = optional_data<int32_t>(call.operand("row_block_mask"),
                                                ceil_div(rows, Gemm::kClusterSize * Gemm::kTileM));
  const auto launch = [&](const auto& epilogue) {
    Gemm::template launch<kKMajor, kMatrixMajor>(call, hidden.operand(kKMajor, rows, features),
                                                 matrix.operand(kMatrixMajor, classes, features),
                                                 shape, epilogue);
  };
  const ForwardArguments arguments{call, rows, classes, Gemm::Fragment::kWidth};
  call.real("softcap") != 0 ? launch(CappedEpilogue<Gemm>(arguments))
                            : launch(UncappedEpilogue<Gemm>(arguments));
}

template <class Gemm>
Target forward_target(const char* name) {
  return {name,
          "hidden matrix active_rows row_block_mask label classes inverse_temperature bias "
          "smoothing_mass extra_id reference stored",
          "argmax max_logit weighted_gap extra_score label_score max sum_exp_minus_one "
          "exp_weighted_gap stored",
          [](const Call& call) {
            call.integer("transposed") ? launch_forward<Gemm, kKMajor>(call)
                                       : launch_forward<Gemm, kMNMajor>(call);
          }};
}

}  // namespace jax_ops::head
