// The kernel of a loss over many short rows of logits, in which each lane of a Vec holds a whole
// row. It goes from the caller's labels to the weighted losses or their sums, and to the gradient,
// and stores no statistics.
//
// A row group is a set of consecutive rows that share the loss's operands and are summed together,
// such as one instance of a vmap. The loss is a struct Loss : ShortLoss with these members:
//
//   prepare(first_index)
//     returns the values of the loss's operands for the row group whose logits start at that index.
//   run(prepared, rows)
//     calls rows.set_loss, and then rows.set_gradient if rows.wants_gradient().
#pragma once

#include "loop/tile.h"

namespace jax_ops {

using AnyLogits = Array<BFloat, float, Half>;

// The base of a loss, with defaults that the loss may hide.
struct ShortLoss : Functor {
  using Functor::Functor;
  using Logits = AnyLogits;
  Absent<float> paired;  // A loss may read another array of the logits' shape.
};

// Says which rows a thread's lanes hold: lane i holds row first + i * kStride.
template <class V>
struct RowLanes {
  static constexpr int kStride = kOnGpu ? 32 : 1;
  int64_t first;
  int count;  // The tile has this many rows from `first` on.

  INLINE bool has_row(int lane) const { return lane == 0 || lane * kStride < count; }
  template <class S, class F>
  INLINE V read(const S* per_row, S fill, F to_float) const {
    return V::generate(
        [&](int lane) { return to_float(has_row(lane) ? per_row[first + lane * kStride] : fill); });
  }
  INLINE void write(float* per_row, const V& x) const {
    UNROLL for (int lane = 0; lane < V::kSize; ++lane) {
      if (has_row(lane)) per_row[first + lane * kStride] = x[lane];
    }
  }
};

// The temperatures of a thread's rows. With ManyLanes all lanes share one, because a GPU thread has
// no registers to spare for more. A call with one temperature per row therefore takes FewLanes.
template <class V>
using Temperatures = std::conditional_t<std::is_same_v<V, FewLanes>, V, float>;

// An operand with one float per row, or one per row group.
class RowOperand {
 public:
  RowOperand(BufferAndMain x) : values_(x), per_row_(is_per_row(x)) {}

  static bool is_per_row(BufferAndMain x) {
    return x.buffer.size() == x.main.size(0, x.main.rank - 1);
  }

  // Kernels call this once per row group, and pass its result to `get` or `temperatures`.
  INLINE float group_value(int64_t first_index) const {
    return per_row_ ? 0 : values_.get<float>(first_index);
  }
  template <class V>
  INLINE V get(float group_value, const RowLanes<V>& lanes) const {
    if (!per_row_) return group_value;
    return lanes.read(static_cast<const float*>(values_.values.data), 0.f,
                      [](float x) { return x; });
  }
  template <class V>
  INLINE Temperatures<V> temperatures(float group_value, const RowLanes<V>& lanes) const {
    if constexpr (std::is_same_v<V, FewLanes>) {
      return get(group_value, lanes);
    } else {
      return group_value;
    }
  }

 private:
  Broadcast<float> values_;
  bool per_row_;
};

// The softmax of each lane's row at a temperature. The row is already in a tile, so this takes one
// loop for the maximum and one for the sum, and needs no online softmax. With drop_k = max - x_k,
//   e_k = exp(-drop_k / temperature),   sum_exp = sum_k e_k,
// and log_sum and inverse_sum are the logarithm and the reciprocal of sum_exp.
template <class V>
struct ShortSoftmax {
  V max = -kInfinity<float>, safe_max, sum_exp_minus_one, log_sum, inverse_sum;
  Temperatures<V> inverse_temperature;

  // The loop for the sum also calls visit(k, drop, e, values...) for every class, with its values
  // in the tiles `more`.
  template <class Lanes, class Visit, class... More>
  INLINE ShortSoftmax(const Lanes& x, int width, const Temperatures<V>& inverse_temperature,
                      Visit visit, const More&... more)
      : inverse_temperature(inverse_temperature) {
    for_each_column<V>(width, [&](int, const V& logit) { max = larger(max, logit); }, x);
    safe_max = at_least(max, kLowest<float>);
    // The second sum leaves out the classes at the maximum, so that their 1 rounds away no small
    // terms. It serves where there is only one such class.
    V sum_exp = 0.f, others = 0.f;
    const auto add = [&](int k, const V& logit, const auto&... values) INLINE_LAMBDA {
      const V drop = safe_max - logit, e = term(drop);
      sum_exp = sum_exp + e, others = select(drop == 0.f, others, others + e);
      visit(k, drop, e, values...);
    };
    for_each_column<V>(width, add, x, more...);
    sum_exp_minus_one = select(sum_exp < 1.5f, others, sum_exp - 1.f);
    log_sum = select(sum_exp_minus_one >= 1.f, logarithm(1.f + sum_exp_minus_one),
                     log1p_unit(sum_exp_minus_one));
    inverse_sum = reciprocal(1.f + sum_exp_minus_one);
  }
  template <class Lanes>
  INLINE ShortSoftmax(const Lanes& x, int width, const Temperatures<V>& inverse_temperature)
      : ShortSoftmax(x, width, inverse_temperature, [](int, const V&, const V&) {}) {}

  // Returns a class's e.
  INLINE V term(const V& drop) const { return exponential_of_product(drop, -inverse_temperature); }
  INLINE V log_probability(const V& x) const {
    return (x - safe_max) * inverse_temperature - log_sum;
  }
  // This form does not cancel at the argmax of a confident row.
  INLINE V one_minus_probability(const V& e) const {
    return (1.f - e + sum_exp_minus_one) * inverse_sum;
  }
  INLINE auto all_masked() const { return max == -kInfinity<float>; }
};

// The attribute group_rank counts the leading dimensions that number the row groups. A row group is
// cut into tasks, and the result "sums" has one partial sum per task, even if no sum is wanted.
template <class Loss, class V>
struct ShortRowKernel : Functor {
  using Logits = typename Loss::Logits;
  using Paired = decltype(Loss::paired);
  // The attribute `values` says how the losses are returned. _Values in short_rows.py matches this.
  enum LossOutput { kNoLosses, kPerRow, kSummed };
  // read_labels returns these in place of a label that is out of range or ignored.
  static constexpr float kOutOfRange = -1, kIgnored = -2;
  static constexpr int64_t kMaxPrefetchedRows = 2048;  // Only a symbolic shape gives a task more.
  // A thread group handles this many rows at once.
  static constexpr int kRowsPerStep = RowLanes<V>::kStride * V::kSize;

  int group_rank = call.leading_rank("group_rank", main);
  TileShape shape{int(main.dim_from_end(1))};
  int64_t row_count = main.size(0, main.rank - 1), groups = main.size(0, group_rank);
  int64_t rows_per_group = main.size(group_rank, main.rank - 1);
  Divisor tasks_per_group{call.result("sums").size() / std::max<int64_t>(groups, 1)};
  int64_t rows_per_task =
      ceil_div(ceil_div(rows_per_group, tasks_per_group.value), kRowsPerStep) * kRowsPerStep;
  Logits logits = operand("logits");
  Loss loss{call};
  // A scalar operand means that there are no labels.
  Array<int32_t, uint8_t> labels =
      call.operand("labels").rank ? decltype(labels)(call.operand("labels").require_size(row_count))
                                  : decltype(labels)();
  int32_t ignore_index = call.integer("ignore_index");
  // An attribute outside the range of int32 means that no label is ignored.
  bool has_ignore_index = ignore_index == call.integer("ignore_index");
  RowOperand weights = operand("weights"), cotangents = operand("cotangents");
  RowOperand inverse_temperature = operand("inverse_temperature");
  int loss_output = call.integer("values");
  float* losses = loss_output == kPerRow
                      ? data_of<float>(call.result("losses").require_size(row_count))
                      : nullptr;
  float* sums = data_of<float>(call.result("sums").require_size(groups * tasks_per_group.value));
  Logits gradient = call.integer("differentiate") ? Logits(result("gradient")) : Logits();

  // The inputs and outputs of a thread's rows, with one row per lane.
  struct Rows : RowLanes<V> {
    using Values = V;
    const ShortRowKernel& kernel;
    typename Tile<V, Logits>::Lanes x;
    typename Tile<V, Paired>::Lanes paired;
    Temperatures<V> inverse_temperature;
    V label_code;  // This is the label, kOutOfRange or kIgnored.
    V weight;      // This is 0 for a masked row, and otherwise NaN if the label is out of range.
    V cotangent;
    RunningSum<float>& total;

    INLINE int width() const { return kernel.shape.width; }
    INLINE V label() const { return at_least(label_code, 0.f); }
    INLINE bool wants_gradient() const { return kernel.gradient.data; }
    INLINE V zero_if_masked(const V& value) const { return select(weight == 0.f, 0.f, value); }
    INLINE void set_loss(const V& loss) const {
      const V weighted = zero_if_masked(weight * loss);
      kernel.losses ? this->write(kernel.losses, weighted) : void(total += sum(weighted));
    }
    // Returns the factor that turns dloss / d(x / temperature) into dlogits.
    INLINE V gradient_scale() const { return weight * cotangent * inverse_temperature; }
    // A row whose weight or cotangent is 0 has a gradient of 0, whatever its logits are.
    INLINE auto has_gradient() const { return weight != 0.f && cotangent != 0.f; }
    // These two overwrite the logits in the tile. dx(k, x, values...) returns a class's gradient,
    // given its logit and its values in the tiles `more`.
    template <class F, class... More>
    INLINE void set_gradient(F dx, const More&... more) const {
      const auto masked = [&](int k, const auto&... values)
                              LONG_LAMBDA { return select(has_gradient(), dx(k, values...), 0.f); };
      set_each_column<V>(width(), masked, x, more...);
    }
    INLINE void set_gradient_at_label(const V& dx) const {
      x.scatter(label(), select(has_gradient(), dx, 0.f));
    }
  };

  // Returns each lane's Rows::label_code. A lane past the end of the tile counts as ignored.
  INLINE V read_labels(const RowLanes<V>& lanes) const {
    const auto encode = [&](int32_t label) {
      return has_ignore_index && label == ignore_index ? kIgnored
             : uint32_t(label) < uint32_t(shape.width) ? float(label)
                                                       : kOutOfRange;
    };
    const V codes = labels.data
                        ? labels.visit([&](auto* data) { return lanes.read(data, {}, encode); })
                        : V(0.f);
    return V::generate([&](int lane) { return lanes.has_row(lane) ? codes[lane] : kIgnored; });
  }

  // Prefetches the rows' elements of an array into L2. A row has `width` of them.
  template <class Input>
  static INLINE void prefetch_rows(const ThreadGroup& threads, const Input& input, int width,
                                   int64_t first, int count) {
    const int row_bytes = width * input.element_bytes;
    const char* start = static_cast<const char*>(input.data) + first * row_bytes;
    NO_UNROLL for (int i = threads.thread_rank * 128; kOnGpu && input.data && i < count * row_bytes;
                   i += threads.size * 128) {
      prefetch(start + i);
    }
  }

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const int64_t group = tasks_per_group.divide(task), group_row = group * rows_per_group;
    const int64_t begin = group_row + (task - group * tasks_per_group.value) * rows_per_task;
    const int64_t end = smaller(begin + rows_per_task, group_row + rows_per_group);
    // A warp waits for its scalars, and then for each tile and its labels. With these prefetches,
    // only the first of those waits is for main memory.
    const int prefetched = clamp(end - begin, 0, kMaxPrefetchedRows);
    prefetch_rows(threads, logits, shape.width, begin, prefetched);
    prefetch_rows(threads, loss.paired, shape.width, begin, prefetched);
    prefetch_rows(threads, labels, 1, begin, prefetched);
    const int64_t first_index = group_row * shape.width;
    const auto prepared = loss.prepare(first_index);
    const float group_inverse_temperature = inverse_temperature.group_value(first_index);
    const float group_weight = weights.group_value(first_index),
                group_cotangent = cotangents.group_value(first_index);
    Sums<float, 1> total;
    NO_UNROLL for (int64_t first = begin; first < end; first += shape.rows) {
      const int count = smaller<int64_t>(shape.rows, end - first);
      Tile<V, Logits> x(threads, logits, shape, first, count);
      Tile<V, Paired> paired(threads, loss.paired, shape, first, count);
      wait_for_tiles();
      NO_UNROLL for (int i = threads.thread_rank; i < count; i += kRowsPerStep) {
        const RowLanes<V> lanes{first + i, count - i};
        const V code = read_labels(lanes), given_weight = weights.get(group_weight, lanes);
        const V weight = select(code != kIgnored && given_weight != 0.f,
                                select(code == kOutOfRange, kNaN<float>, given_weight), 0.f);
        const auto inverse = inverse_temperature.temperatures(group_inverse_temperature, lanes);
        loss.run(prepared, Rows{lanes, *this, x.lanes(i), paired.lanes(i), inverse, code, weight,
                                cotangents.get(group_cotangent, lanes), total.value[0]});
      }
      if (gradient.data) x.store(gradient);
    }
    total = threads.reduce(total);
    if (threads.thread_rank == 0) sums[task] = total.value[0];
  }

  static void run(const Call& call) {
    const Buffer& x = call.operand("logits");
    x.require(x.size() > 0 && x.dim_from_end(1) <= kMaxTileWidth,
              "is empty, or its rows are not short");
    x.require(call.integer("group_rank") < x.rank, "has no rows");
    ShortRowKernel op{call};
    x.require(!op.gradient.data || op.gradient.dtype == x.dtype,
              "differs from its gradient's dtype");
    const int64_t tasks = op.groups * op.tasks_per_group.value;
    constexpr int kRegisters = V::kSize > 1 && std::is_same_v<Logits, AnyLogits> ? 128 : 80;
    launch<kRegisters>(call, plan_tiles<V>(tasks, op.shape, op.logits, op.loss.paired), op);
  }
};

// Runs Loss with as many lanes as the call allows. `paired` names the operand of Loss::paired.
template <class Loss>
void run_short(const Call& call, const char* paired = "logits") {
  const Buffer &x = call.operand("logits"), &y = call.operand(paired);
  const auto bytes = [&](const Buffer& buffer) { return buffer.dtype == DType::kF32 ? 4 : 2; };
  const bool many_lanes =
      !RowOperand::is_per_row({call.operand("inverse_temperature"), x}) &&
      prefers_many_lanes(x.dim_from_end(1),
                         x.dim_from_end(1) * (bytes(x) + (&y != &x && y.rank ? bytes(y) : 0)));
  many_lanes ? ShortRowKernel<Loss, ManyLanes>::run(call)
             : ShortRowKernel<Loss, FewLanes>::run(call);
}

// The target short_<name>. The loss's operands and results follow those of the kernel.
struct ShortTarget : Target {
  ShortTarget(const std::string& name, const std::string& operands, const std::string& results,
              Handler handler)
      : Target("short_" + name, "logits labels weights cotangents inverse_temperature " + operands,
               ("losses sums gradient " + results).c_str(), handler) {}
};

}  // namespace jax_ops
