// The forward matmul of a linear head, hidden @ matrix, with the loss in its epilogue. The logits
// never leave the registers. The GEMM's M is the rows, N the classes and K the features.
//
// Buffers that are marked with ? may be absent, and are then scalars.
//
//   operands  hidden               bfloat16 or float16 [rows, H]
//             matrix               the same type, [H, classes], or [classes, H] if `transposed`
//             row_limit            int32; the blocks of rows from this row on are left unwritten
//             row_block_mask ?     int32 [blocks of rows]; so are the blocks that have a 0 here
//             label                int32 [rows]
//             extra_ids ?, extra_id_order ?               int32 [rows, ids]
//             first_extra_ids ?    int32 [tiles of columns, rows]
//             padding_start        int32; the classes from this one on count as -inf
//             inverse_temperature ?, estimated_max ?      float32 [rows]
//             bias ?, smoothing_mass ?                    float32 [columns, padded to whole tiles]
//             stored ?             an earlier result of that name, which is overwritten in place
//   results   label_score          float32 [rows]
//             extra_scores ?       float32 [rows, ids]
//             stored ?             uint16 [rows, at least the columns]
//             all others ?         float32, or int32 for argmax, [tiles of columns, rows]
//
// Distillation's target also has a teacher's hidden, matrix and bias. Its result stored_log_ratio
// is like "stored", and its float32 result "scratch" has room for each thread block's outputs.
//
// The attribute `columns` says how many classes to compute. A block of rows is what one cluster of
// thread blocks takes.
#pragma once

#include "head/divergence.cuh"
#include "head/exponentials.cuh"
#include "head/scores.cuh"
#include "head/statistics.cuh"

namespace jax_ops::head {

// A step does nothing if its option is absent.
template <class Gemm>
using SoftmaxEpilogue =
    Epilogue<ForwardState<typename Gemm::Fragment>, LoadRows, AddBias, MaskPadding, Argmax, SoftCap,
             RowMax, SmoothingGapSum, PickLabelScore, PickExtraScores, Exponentials<Gemm>>;
template <class Gemm>
using DistillationEpilogue =
    Epilogue<ForwardState<typename Gemm::Fragment>, LoadRows, AddBias, MaskPadding, SoftCap, RowMax,
             PickLabelScore, Divergence<Gemm>>;

// Returns one model's operands. `prefix` starts the names of its buffers and of its attribute.
inline Operands operands_of(const Call& call, const std::string& prefix) {
  const Matrix hidden{call.operand((prefix + "hidden").c_str())};
  const Major major = call.integer((prefix + "transposed").c_str()) ? kKMajor : kMNMajor;
  return {{hidden.buffer, kKMajor, Matrix{call.operand("hidden")}.rows, hidden.columns},
          {call.operand((prefix + "matrix").c_str()), major, int(call.integer("columns")),
           hidden.columns}};
}

inline Shape forward_shape(const Call& call, const Operands& operands) {
  return {operands.a.rows, int(call.integer("columns")), operands.a.columns, kM,
          scalar_data<int32_t>(call.operand("row_limit"))};
}

template <class Gemm>
void launch_forward(const Call& call) {
  const Operands operands = operands_of(call, "");
  Shape shape = forward_shape(call, operands);
  shape.row_block_mask = optional_data<int32_t>(
      call.operand("row_block_mask"), ceil_div(shape.m, Gemm::kClusterSize * Gemm::kTileM));
  const ForwardArguments arguments{call, shape.m, shape.n, Gemm::kWarpN, false};
  Gemm::template launch<kKMajor, kEitherMajor>(call, shape, SoftmaxEpilogue<Gemm>(arguments),
                                               operands);
}

template <class Gemm>
void launch_distillation(const Call& call) {
  const Operands teacher = operands_of(call, "teacher_"), student = operands_of(call, "");
  Shape shape = forward_shape(call, teacher);
  shape.second_k = student.a.columns, shape.max_blocks = Divergence<Gemm>::max_blocks(call);
  const ForwardArguments arguments{call, shape.m, shape.n, Gemm::kWarpN, true};
  Gemm::template launch<kKMajor, kEitherMajor>(call, shape, DistillationEpilogue<Gemm>(arguments),
                                               teacher, student);
}

template <class Gemm>
Target forward_target(const char* name) {
  return {name,
          "hidden matrix row_limit row_block_mask label padding_start inverse_temperature bias "
          "smoothing_mass extra_ids extra_id_order first_extra_ids estimated_max stored",
          "argmax max_logit smoothing_gap_sum extra_scores label_score max sum_exp_minus_one "
          "entropy_sum stored",
          launch_forward<Gemm>};
}

template <class Gemm>
Target distillation_target(const char* name) {
  return {name,
          "hidden matrix teacher_hidden teacher_matrix row_limit label padding_start "
          "inverse_temperature bias teacher_bias",
          "label_score max sum_exp_minus_one teacher_max teacher_sum_exp_minus_one mean_log_ratio "
          "deficit label_sum_exp_minus_one stored stored_log_ratio scratch",
          launch_distillation<Gemm>};
}

}  // namespace jax_ops::head
