// The epilogue steps that read the scores x and write a statistic for each row. They need no
// exponential. As in the row kernels,  gap_k = (max - x_k) / temperature.
#pragma once

#include "head/forward_state.cuh"

namespace jax_ops::head {

// Finds each row's maximum in the tile, for the later steps.
struct RowMax : EpilogueStep {
  explicit RowMax(const ForwardArguments&) {}

  template <class F>
  static INLINE void apply(ForwardState<F>& state, const F& x) {
    if (state.has_max) return;
    state.has_max = true;
    // Each row has two running maxima, so that an instruction need not wait for the one before it.
    float running[F::kRows][2];
    UNROLL for (auto& pair : running) pair[0] = pair[1] = -kInfinity<float>;
    UNROLL for (int i = 0; i < F::kSize; ++i) {
      running[F::row_of(i)][i % 2] = larger(running[F::row_of(i)][i % 2], x[i]);
    }
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const float local_max = larger(running[r][0], running[r][1]);
      state.max[r] = quad_reduce(local_max, [](float a, float b) { return larger(a, b); });
    }
  }
};

// Writes the first class that has the row's largest logit, and that logit. A soft cap can round
// different logits to one score, so this step goes before it, and runs RowMax itself.
struct Argmax : EpilogueStep {
  TileStatistic<int32_t> argmax;
  TileStatistic<float> max_logit;

  explicit Argmax(const ForwardArguments& arguments)
      : argmax(arguments.statistic<int32_t>("argmax")),
        max_logit(arguments.statistic("max_logit")) {}

  template <class F>
  INLINE void apply(ForwardState<F>& state, const F& x) const {
    if (!argmax.data) return;
    RowMax::apply(state, x);
    int offset[F::kRows];
    UNROLL for (int& row_offset : offset) row_offset = F::kWidth;
    UNROLL for (int i = F::kSize - 1; i >= 0; --i) {
      if (x[i] == state.safe_max(F::row_of(i))) offset[F::row_of(i)] = F::offset_of(i);
    }
    argmax.write(state, [&](int r) {
      const int local_argmax = offset[r] < F::kWidth ? state.first_column() + offset[r] : INT32_MAX;
      return quad_reduce(local_argmax, [](int a, int b) { return smaller(a, b); });
    });
    max_logit.write(state, [&](int r) { return state.max[r]; });
  }
};

// Writes label smoothing's share of the loss,  smoothing_gap_sum = sum_k smoothing_mass_k * gap_k.
// A class with no mass adds 0 even if its gap is infinite.
struct SmoothingGapSum {
  TileStatistic<float> smoothing_gap_sum;
  const float* smoothing_mass;
  bool is_uniform;  // Every class but the padding has the same mass, so one load is enough.

  explicit SmoothingGapSum(const ForwardArguments& arguments)
      : smoothing_gap_sum(arguments.statistic("smoothing_gap_sum")),
        smoothing_mass(arguments.per_class("smoothing_mass")),
        is_uniform(arguments.call.integer("uniform_smoothing")) {}

  template <class F>
  INLINE void load(const ForwardState<F>& state) const {
    state.prefetch(smoothing_mass);
  }
  template <class F>
  INLINE void apply(const ForwardState<F>& state, const F& x) const {
    if (!smoothing_mass) return;
    const float* masses = smoothing_mass + state.first_column();
    const auto below_max = [&](int i) { return state.safe_max(F::row_of(i)) - x[i]; };
    float sums[F::kRows] = {};
    if (is_uniform && !state.has_padding) {
      if (const float mass = *masses; mass != 0) {
        UNROLL for (int i = 0; i < F::kSize; ++i) sums[F::row_of(i)] += mass * below_max(i);
      }
    } else {
      UNROLL for (int i = 0; i < F::kSize; ++i) {
        const float mass = masses[F::offset_of(i)];
        if (mass != 0) sums[F::row_of(i)] += mass * below_max(i);
      }
    }
    smoothing_gap_sum.write(
        state, [&](int r) { return quad_sum(sums[r]) * (state.log2_scale[r] * float(kLn2)); });
  }
};

// Writes the score of each row's label. Only the thread that holds that class writes, so the result
// is undefined for a row whose label is negative. Of two GEMMs, the second writes last.
struct PickLabelScore : EpilogueStep {
  float* label_score;

  explicit PickLabelScore(const ForwardArguments& arguments)
      : label_score(
            data_of<float>(arguments.call.result("label_score").require_size(arguments.rows))) {}

  template <class F>
  INLINE void apply(const ForwardState<F>& state, const F& x) const {
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const uint32_t offset = state.label[r] - state.first_column();
      if (F::has_offset(offset)) label_score[state.row(r)] = x.at(r, offset);
    }
  }
};

// Writes the scores of more classes for each row, in the same way. A row's ids are sorted, and
// `first_extra_ids` says for each tile and row where among them the tile's ids start. A row with no
// id in the tile may have any later position there. `extra_id_order` says where in its row each
// score goes. For one id per row these two operands are absent.
struct PickExtraScores {
  int count;
  const int32_t *ids, *first_positions, *order;
  float* scores;

  explicit PickExtraScores(const ForwardArguments& arguments) {
    const Buffer& buffer = arguments.call.operand("extra_ids");
    count = buffer.rank ? buffer.dim_from_end(1) : 0;
    ids = optional_data<int32_t>(buffer, int64_t{arguments.rows} * count);
    first_positions = optional_data<int32_t>(arguments.call.operand("first_extra_ids"),
                                             arguments.tiles() * arguments.rows);
    order = optional_data<int32_t>(arguments.call.operand("extra_id_order"), buffer.size());
    scores = data_of<float>(arguments.call.result("extra_scores").require_size(buffer.size()));
  }

  template <class F>
  INLINE void load(const ForwardState<F>& state) const {
    if (!ids || state.n >= state.shape->n) return;
    const int32_t* needed_first = first_positions ? first_positions + state.tile_offset() : ids;
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      if (state.has_row(r)) prefetch_into_l1(needed_first + state.row(r));
    }
  }
  template <class F>
  INLINE void apply(const ForwardState<F>& state, const F& x) const {
    if (!ids) return;
    uint32_t position[F::kRows];
    UNROLL for (int r = 0; r < F::kRows; ++r) {
      const bool is_skipped = state.label[r] == kSkipRow;
      position[r] = is_skipped ? count : 0;
      if (first_positions && !is_skipped) {
        position[r] = first_positions[state.tile_offset() + state.row(r)];
      }
    }
    // Each round takes the next id of both of the thread's rows, so that their loads overlap.
    for (bool has_more = true; has_more;) {
      int id[F::kRows], place[F::kRows];
      UNROLL for (int r = 0; r < F::kRows; ++r) {
        const int64_t index = int64_t{state.row(r)} * count + position[r];
        const bool has_id = position[r] < uint32_t(count);
        id[r] = has_id ? ids[index] : INT32_MAX, place[r] = has_id && order ? order[index] : 0;
      }
      has_more = false;
      UNROLL for (int r = 0; r < F::kRows; ++r) {
        if (id[r] >= state.n + F::kWidth) continue;
        const uint32_t offset = id[r] - state.first_column();
        if (F::has_offset(offset))
          scores[int64_t{state.row(r)} * count + place[r]] = x.at(r, offset);
        has_more |= ++position[r] < uint32_t(count);
      }
    }
  }
};

}  // namespace jax_ops::head
