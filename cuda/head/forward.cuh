// The forward matmul of a linear head, hidden @ matrix, with the loss in its epilogue. The logits
// never leave the registers. The GEMM's M is the rows, N the classes and K the features.
//
// Buffers that are marked with ? may be absent, and are then scalars.
//
//   operands  hidden               bfloat16 [rows, H]
//             matrix               bfloat16 [H, classes], or [classes, H] if `transposed`
//             row_limit            int32; the blocks of rows from this row on are left unwritten
//             row_block_mask ?     int32 [blocks of rows]; so are the blocks that have a 0 here
//             label, extra_id ?    int32 [rows]
//             padding_start        int32; the classes from this one on count as -inf
//             inverse_temperature ?, estimated_max ?      float32 [rows]
//             bias ?, smoothing_mass ?                    float32 [columns, padded to whole tiles]
//             stored ?             an earlier result of that name, which is overwritten in place
//   results   label_score, extra_score ?                  float32 [rows]
//             stored ?             uint16 [rows, classes, padded to whole cache lines]
//             all others ?         float32, or int32 for argmax, [tiles of columns, rows]
//
// The attribute `columns` says how many classes to compute. A block of rows is what one cluster of
// thread blocks takes.
#pragma once

#include "head/exponentials.cuh"
#include "head/scores.cuh"
#include "head/statistics.cuh"

namespace jax_ops::head {

// A step does nothing if its buffers are absent. Only the soft cap has kernels of its own.
template <class Gemm>
using UncappedEpilogue =
    Epilogue<ForwardState<typename Gemm::Fragment>, LoadRows, AddBias, MaskPadding, RowMax,
             Argmax<kAfterRowMax>, SmoothingGapSum, PickExtraScore, Exponentials<Gemm, false>>;
template <class Gemm>
using CappedEpilogue = Epilogue<ForwardState<typename Gemm::Fragment>, LoadRows, AddBias,
                                MaskPadding, Argmax<kBeforeRowMax>, SoftCap, RowMax,
                                SmoothingGapSum, PickExtraScore, Exponentials<Gemm, true>>;

template <class Gemm, Major kMatrixMajor>
void launch_forward(const Call& call) {
  const Matrix hidden{call.operand("hidden")}, matrix{call.operand("matrix")};
  const int rows = hidden.rows, features = hidden.columns, columns = call.integer("columns");
  Shape shape{rows, columns, features, kM, scalar_data<int32_t>(call.operand("row_limit"))};
  shape.row_block_mask = optional_data<int32_t>(call.operand("row_block_mask"),
                                                ceil_div(rows, Gemm::kClusterSize * Gemm::kTileM));
  const auto launch = [&](const auto& epilogue) {
    Gemm::template launch<kKMajor, kMatrixMajor>(call, hidden.operand(kKMajor, rows, features),
                                                 matrix.operand(kMatrixMajor, columns, features),
                                                 shape, epilogue);
  };
  const ForwardArguments arguments{call, rows, columns, Gemm::Fragment::kWidth};
  call.real("softcap") != 0 ? launch(CappedEpilogue<Gemm>(arguments))
                            : launch(UncappedEpilogue<Gemm>(arguments));
}

template <class Gemm>
Target forward_target(const char* name) {
  return {name,
          "hidden matrix row_limit row_block_mask label padding_start inverse_temperature bias "
          "smoothing_mass extra_id estimated_max stored",
          "argmax max_logit smoothing_gap_sum extra_score label_score max sum_exp_minus_one "
          "entropy_sum stored",
          [](const Call& call) {
            call.integer("transposed") ? launch_forward<Gemm, kKMajor>(call)
                                       : launch_forward<Gemm, kMNMajor>(call);
          }};
}

}  // namespace jax_ops::head
