// The kernel of a loss over many short rows of logits, with a row in each lane. It goes from the
// caller's labels to weighted losses or their sums, and to the gradient, and stores no statistics.
// The loss is a struct Loss : ShortLoss, which has
//
//   start(first)           its operands' values for the group of rows that has that logit
//   run(started, rows)     calls rows.give, and if rows.differentiates() then rows.put
#pragma once

#include "loop/tile.h"

namespace jax_ops {

using AnyLogits = Array<float, BFloat, Half>;

struct ShortLoss : Functor {
  using Functor::Functor;
  using Logits = AnyLogits;
  static constexpr int kRegisters = 80;  // For a GPU thread.
  Absent<float> second;                  // An array of the logits' shape.
};

// The rows in a thread's lanes.
template <class V>
struct RowLanes {
  static constexpr int kStep = kOnGpu ? 32 : 1;
  int64_t first;
  int count;  // Of the tile's rows from the first on.

  INLINE bool has(int lane) const { return lane == 0 || lane * kStep < count; }
  template <class S, class F>
  INLINE V read(const S* by_row, S fill, F converted) const {
    return V::generate(
        [&](int lane) { return converted(has(lane) ? by_row[first + lane * kStep] : fill); });
  }
  INLINE void write(float* by_row, const V& x) const {
    UNROLL for (int lane = 0; lane < V::kSize; ++lane) {
      if (has(lane)) by_row[first + lane * kStep] = x[lane];
    }
  }
};

// A temperature of a thread's rows. Several lanes share one, because a GPU thread has no registers
// to spare for more, so a call with a temperature for each row takes the kernel with few lanes.
template <class V>
using Temperatures = std::conditional_t<std::is_same_v<V, FewLanes>, V, float>;

// A float for each row, or one for each group of rows.
class ByRow {
 public:
  ByRow(Beside x) : values_(x), dense_(is_dense(x)) {}

  static bool is_dense(Beside x) { return x.buffer.size() == x.main.size(0, x.main.rank - 1); }

  INLINE float of_group(int64_t first) const { return dense_ ? 0 : values_.get<float>(first); }
  template <class V>
  INLINE V get(float of_group, const RowLanes<V>& lanes) const {
    if (!dense_) return of_group;
    return lanes.read(static_cast<const float*>(values_.values.data), 0.f,
                      [](float x) { return x; });
  }
  template <class V>
  INLINE Temperatures<V> temperatures(float of_group, const RowLanes<V>& lanes) const {
    if constexpr (std::is_same_v<V, FewLanes>) {
      return get(of_group, lanes);
    } else {
      return of_group;
    }
  }

 private:
  Broadcast<float> values_;
  bool dense_;
};

template <class V, class F>
INLINE void each_column(int width, F f) {
  if constexpr (V::kSize == 1) {
    UNROLL_BY_4 for (int k = 0; k < width; ++k) f(k);
  } else {
    NO_UNROLL for (int k = 0; k < width; ++k) f(k);
  }
}

// The softmax of `factor` times a row. Of its sum of exponentials, `rest` leaves out the top's 1.
template <class V>
struct ShortSoftmax {
  V max = -kInfinity<float>, reference, sum_exp_minus_one = 0.f, log_sum, share;
  Temperatures<V> factor;

  // also(k, gap, e) sees every class.
  template <class Lanes, class Also>
  INLINE ShortSoftmax(const Lanes& x, int width, const Temperatures<V>& factor, Also also)
      : factor(factor) {
    each_column<V>(width, [&](int k) { max = larger(max, x.get(k)); });
    reference = at_least(max, kLowest<float>);
    V tops = 0.f;
    each_column<V>(width, [&](int k) {
      const V gap = reference - x.get(k), e = decay(gap);
      tops = select(gap == 0.f, tops + e, tops),
      sum_exp_minus_one = select(gap == 0.f, sum_exp_minus_one, sum_exp_minus_one + e);
      also(k, gap, e);
    });
    sum_exp_minus_one = sum_exp_minus_one + select(tops == 0.f, 0.f, tops - 1.f);
    log_sum = select(sum_exp_minus_one >= 1.f, logarithm(1.f + sum_exp_minus_one),
                     log1p_unit(sum_exp_minus_one));
    share = reciprocal(1.f + sum_exp_minus_one);
  }
  template <class Lanes>
  INLINE ShortSoftmax(const Lanes& x, int width, const Temperatures<V>& factor)
      : ShortSoftmax(x, width, factor, [](int, const V&, const V&) {}) {}

  INLINE V decay(const V& gap) const { return exponential_of_product(gap, -factor); }
  INLINE V log_probability(const V& x) const { return (x - reference) * factor - log_sum; }
  // 1 - probability, in which nothing cancels.
  INLINE V remainder(const V& e) const { return (1.f - e + sum_exp_minus_one) * share; }
  INLINE auto is_masked() const { return max == -kInfinity<float>; }
};

// The attribute group_rank counts the leading dimensions whose rows share the loss's operands and
// their partial sums. The result "sums" has an entry for each task, also if it is not wanted.
template <class Loss, class V>
struct ShortRowKernel : Functor {
  using Logits = typename Loss::Logits;
  using Second = decltype(Loss::second);
  enum Values { kNoValues, kByRow, kSummed };  // _Values in short_rows.py
  // As for classify().
  static constexpr float kBad = -1, kIgnored = -2;

  static constexpr int kRound = RowLanes<V>::kStep * V::kSize;

  int group_rank = call.leading_rank("group_rank", main);
  TileShape shape{int(main.extent(1))};
  int64_t row_count = main.size(0, main.rank - 1), groups = main.size(0, group_rank);
  int64_t rows_per_group = main.size(group_rank, main.rank - 1);
  Divisor parts{call.result("sums").size() / std::max<int64_t>(groups, 1)};
  int64_t rows_per_part = ceil_div(ceil_div(rows_per_group, parts.value), kRound) * kRound;
  Logits logits = operand("logits");
  Loss loss{call};
  // A scalar stands for none.
  Array<int32_t, uint8_t> labels = call.operand("labels").rank
                                       ? decltype(labels)(call.operand("labels").sized(row_count))
                                       : decltype(labels)();
  int32_t ignore_index = call.integer("ignore_index");
  bool ignores = ignore_index == call.integer("ignore_index");
  ByRow weights = operand("weights"), cotangents = operand("cotangents");
  ByRow inverse_temperature = operand("inverse_temperature");
  int values = call.integer("values");
  float* losses =
      values == kByRow ? data_of<float>(call.result("losses").sized(row_count)) : nullptr;
  float* sums = data_of<float>(call.result("sums").sized(groups * parts.value));
  Logits gradient = call.integer("differentiate") ? Logits(result("gradient")) : Logits();

  // One row a lane.
  struct Rows : RowLanes<V> {
    using Values = V;
    const ShortRowKernel& kernel;
    typename Tile<V, Logits>::Lanes x;
    typename Tile<V, Second>::Lanes second;
    Temperatures<V> factor;  // The inverse temperature.
    V kind;                  // The label, kBad or kIgnored.
    V weight;                // 0 for a masked row, and NaN for a bad one.
    V cotangent;
    Total<float>& total;

    INLINE int width() const { return kernel.shape.width; }
    INLINE V label() const { return at_least(kind, 0.f); }
    INLINE bool differentiates() const { return kernel.gradient.data; }
    INLINE V masked(const V& value) const { return select(weight == 0.f, 0.f, value); }
    INLINE void give(const V& loss) const {
      const V weighted = masked(weight * loss);
      kernel.losses ? this->write(kernel.losses, weighted) : void(total += sum(weighted));
    }
    // What multiplies the loss's gradient for the scores.
    INLINE V target_scale() const { return weight * cotangent * factor; }
    // A row without a weight or a cotangent has a gradient of 0, whatever it holds.
    INLINE auto has_gradient() const { return weight != 0.f && cotangent != 0.f; }
    // These overwrite the logits.
    INLINE void put(int k, const V& dx) const { x.set(k, select(has_gradient(), dx, 0.f)); }
    INLINE void put_at_label(const V& dx) const {
      x.place(label(), select(has_gradient(), dx, 0.f));
    }
  };

  INLINE V classify(const RowLanes<V>& lanes) const {
    const auto kind = [&](int32_t label) {
      return ignores && label == ignore_index          ? kIgnored
             : uint32_t(label) < uint32_t(shape.width) ? float(label)
                                                       : kBad;
    };
    const V kinds = labels.data
                        ? labels.visit([&](auto* given) { return lanes.read(given, {}, kind); })
                        : V(0.f);
    return V::generate([&](int lane) { return lanes.has(lane) ? kinds[lane] : kIgnored; });
  }

  // Otherwise each round would wait for memory.
  INLINE void prefetch_by_row(const Team& team, int64_t first, int count) const {
    if (const int row = team.thread * 32; labels.data && row < count) {
      prefetch(static_cast<char*>(labels.data) + (first + row) * labels.element_bytes);
    }
  }

  INLINE void operator()(Team& team, int64_t task) const {
    const int64_t group = parts.divide(task), group_row = group * rows_per_group;
    const int64_t begin = group_row + (task - group * parts.value) * rows_per_part;
    const int64_t end = smaller(begin + rows_per_part, group_row + rows_per_group);
    const int64_t group_begin = group_row * shape.width;
    const auto started = loss.start(group_begin);
    const float group_factor = inverse_temperature.of_group(group_begin);
    const float group_weight = weights.of_group(group_begin),
                group_cotangent = cotangents.of_group(group_begin);
    Sums<float, 1> total;
    NO_UNROLL for (int64_t first = begin; first < end; first += shape.rows) {
      const int count = smaller<int64_t>(shape.rows, end - first);
      Tile<V, Logits> x(team, logits, shape, first, count);
      Tile<V, Second> second(team, loss.second, shape, first, count);
      prefetch_by_row(team, first, count);
      await_tiles();
      NO_UNROLL for (int i = team.thread; i < count; i += kRound) {
        const RowLanes<V> lanes{first + i, count - i};
        const V kind = classify(lanes), given = weights.get(group_weight, lanes);
        const V weight =
            select(kind != kIgnored && given != 0.f, select(kind == kBad, kNaN<float>, given), 0.f);
        const auto factor = inverse_temperature.temperatures(group_factor, lanes);
        loss.run(started, Rows{lanes, *this, x.lanes(i), second.lanes(i), factor, kind, weight,
                               cotangents.get(group_cotangent, lanes), total.value[0]});
      }
      if (gradient.data) x.store(gradient);
    }
    total = team.reduce(total);
    if (team.thread == 0) sums[task] = total.value[0];
  }

  static void run(const Call& call) {
    const Buffer& x = call.operand("logits");
    x.require(x.size() > 0 && x.extent(1) <= kMaxTileWidth, "is empty, or its rows are not short");
    x.require(call.integer("group_rank") < x.rank, "has no rows");
    ShortRowKernel op{call};
    x.require(!op.gradient.data || op.gradient.dtype == x.dtype,
              "differs from its gradient's dtype");
    const int64_t tasks = op.groups * op.parts.value;
    launch<Budget<Loss::kRegisters>>(call,
                                     plan_tiles<V>(tasks, op.shape, op.logits, op.loss.second), op);
  }
};

// `second` names the operand that the loss streams beside the logits.
template <class Loss>
void run_short(const Call& call, const char* second = "logits") {
  const Buffer &x = call.operand("logits"), &y = call.operand(second);
  const auto bytes = [&](const Buffer& buffer) { return buffer.dtype == DType::kF32 ? 4 : 2; };
  const bool many =
      !ByRow::is_dense({call.operand("inverse_temperature"), x}) &&
      has_room_for_many(x.extent(1) * (bytes(x) + (&y != &x && y.rank ? bytes(y) : 0)));
  many ? ShortRowKernel<Loss, ManyLanes>::run(call) : ShortRowKernel<Loss, FewLanes>::run(call);
}

// The target short_<name>, with the loss's own operands and results last.
struct ShortTarget : Target {
  ShortTarget(const std::string& name, const std::string& operands, const std::string& results,
              Handler handler)
      : Target("short_" + name, "logits labels weights cotangents inverse_temperature " + operands,
               ("losses sums gradient " + results).c_str(), handler) {}
};

}  // namespace jax_ops
