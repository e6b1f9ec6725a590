// Elementwise kernels that turn the 16-bit values which a forward matmul stored into the gradient
// of the logits, in place. The common losses need none, because a factor for each row is enough.
#include "gemm/matrix.cuh"
#include "head/gap_code.cuh"
#include "loop/rows.h"

namespace jax_ops::head {
namespace {

using V = VecOf<BFloat>;
using gemm::optional_data;

// Rewrites the first `row_limit` rows of "stored", which it loads as bfloat16. The new values are
// float16 if the attribute is_float16 says so, and otherwise bfloat16.
struct RewriteInPlace : Functor {
  Rows<V> rows{main, 1};  // Functor::main is the first operand.
  Array<BFloat> stored{as_16_bit_floats(call.operand("stored"), false)};
  Array<BFloat, Half> out{as_16_bit_floats(call.result("stored"), call.integer("is_float16"))};
  const int32_t* row_limit = gemm::scalar_data<int32_t>(call.operand("row_limit"));

  // Stores `rewrite(pack, values...)` for each pack of the segment.
  template <class Rewrite, class... Arrays>
  INLINE void for_each(ThreadGroup& threads, const Segment& segment, Rewrite rewrite,
                       const Arrays&... more) const {
    Range<V>(threads, segment.begin, segment.length)
        .for_each([&](const auto& pack, const auto&... x) { out.store(pack, rewrite(pack, x...)); },
                  stored, more...);
  }

  template <class T = float>
  const T* per_row(const char* name) const {
    return data_of<T>(call.operand(name).require_size(rows.count));
  }
  Buffer as_16_bit_floats(Buffer bits, bool is_float16) const {
    bits.require_size(main.size()).require(bits.dtype == DType::kU16, "has the wrong dtype");
    bits.require(rows.width % 8 == 0, "must have rows of a multiple of 16 bytes");
    return bits.dtype = is_float16 ? DType::kF16 : DType::kBF16, bits;
  }
};

template <class Op, class... Arrays>
void launch_rewrite(const Call& call, Op& op, Arrays&... more) {
  launch(call, plan_thread_groups<V>(op.rows.split().work(), op.stored, more...), op);
}

// For an entropy, whose gradient has the score as a factor. The stored exponential E gives it back:
//
//   E becomes  E * (softmax_scale + log_term_scale * log(E * rescale_to_max)),
//
// where E * rescale_to_max is exp((score - max) / temperature).
struct WithEntropy : RewriteInPlace {
  const float *softmax_scale = per_row("softmax_scale"),
              *log_term_scale = per_row("log_term_scale"),
              *rescale_to_max = per_row("rescale_to_max");

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Segment segment = rows.segment(task);
    if (segment.row >= *row_limit) return;
    const float constant = softmax_scale[segment.row], log_scale = log_term_scale[segment.row],
                to_max = rescale_to_max[segment.row];
    for_each(threads, segment, [&](const auto&, const V& e) {
      // In a confident row, the rounding error of the max's E would swamp its tiny gradient. So a
      // ratio that is 1 up to that rounding counts as 1.
      const V ratio = at_least(e * to_max, 0x1p-126f);
      return e * (constant + log_scale * select(ratio < 1 - 0x1.01p-8f, logarithm(ratio), 0.f));
    });
  }

  static void run(const Call& call) {
    WithEntropy op{{{call}}};
    launch_rewrite(call, op);
  }
};

// The base of the kernels that read gaps. A stored gap is relative to the max of its tile, and the
// operand "tile_gap" has that max's own gap, as [tiles, rows]. The score's tanh under a soft cap is
//
//   tanh = tanh_at_max - tanh_per_gap * gap,
//
// and both of these operands are 0 without a cap.
struct FromStoredGaps : RewriteInPlace {
  int log2_tile_width = __builtin_ctz(call.integer("tile_width"));
  int tiles = call.operand("tile_gap").dim_from_end(2);
  const float *tile_gap = per_tile("tile_gap"), *tanh_at_max = per_row("tanh_at_max"),
              *tanh_per_gap = per_row("tanh_per_gap");

  const float* per_tile(const char* name) const {
    return data_of<float>(call.operand(name).require_size(rows.count * tiles));
  }
  template <class Pack>
  INLINE float at_tile(const float* values, const Segment& segment, const Pack& pack) const {
    // No matmul reads the stored columns past the last tile.
    const int tile = smaller((int(segment.column) + pack.offset) >> log2_tile_width, tiles - 1);
    return values[tile * rows.count + segment.row];
  }

  // Returns the function from a pack's gaps to the soft cap's derivative, which is 0 at -inf.
  INLINE auto cap_derivative_for(int64_t row) const {
    return [at_max = tanh_at_max[row], per_gap = tanh_per_gap[row]](const V& gap) {
      const V tanh = at_max - per_gap * gap;
      return at_least(1.f - tanh * tanh, 0.f);
    };
  }
};

// For every option of a softmax loss and of log-probabilities:
//
//   dlogit = (exp(-gap) * (softmax_scale - log_term_scale * gap) - target_scale * smoothing_mass)
//            * (1 - tanh^2)
//
// If smoothing_mass is absent, it is 1 for every class.
struct SoftmaxFromGaps : FromStoredGaps {
  const float *softmax_scale = per_row("softmax_scale"),
              *log_term_scale = per_row("log_term_scale"), *target_scale = per_row("target_scale");
  const float* smoothing_mass = optional_data<float>(call.operand("smoothing_mass"), rows.width);

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Segment segment = rows.segment(task);
    if (segment.row >= *row_limit) return;
    const float constant = softmax_scale[segment.row], log_scale = log_term_scale[segment.row],
                target = target_scale[segment.row];
    const auto cap_derivative = cap_derivative_for(segment.row);
    for_each(threads, segment, [&](const auto& pack, const V& codes) {
      const V gap = decode_gaps(codes) + at_tile(tile_gap, segment, pack);
      V smoothing = target;
      if (smoothing_mass) {
        smoothing = target * load<V>(smoothing_mass + segment.column + pack.offset, pack.count);
      }
      return (exponential(-gap) * (constant - log_scale * gap) - smoothing) * cap_derivative(gap);
    });
  }

  static void run(const Call& call) {
    SoftmaxFromGaps op{{{{call}}}};
    launch_rewrite(call, op);
  }
};

// For distillation, from the two values that head/divergence.cuh describes. With the student's gap,
//
//   forward KL   dx = softmax_scale * exp(-gap) - log_term_scale * exp(-(the teacher's gap))
//   reverse KL   dx = exp(-gap) * (tile_term + log_term_scale * stored_log_ratio)
//   labels       dz = dother_classes_sum_exp * exp(-gap * temperature), or dlabel_score at the
//   label
//
//   dlogit = (dx + dz) * (1 - tanh^2)
//
// The operand "tile_term" has a value for each tile. In a forward KL it is the teacher's tile_gap.
template <bool kReverse>
struct DivergenceFromGaps : FromStoredGaps {
  Array<BFloat, Half> log_ratios{
      as_16_bit_floats(call.operand("stored_log_ratio"), call.integer("log_ratio_is_float16"))};
  const float *tile_term = per_tile("tile_term"), *softmax_scale = per_row("softmax_scale"),
              *log_term_scale = per_row("log_term_scale"), *temperature = per_row("temperature"),
              *dother_classes_sum_exp = per_row("dother_classes_sum_exp"),
              *dlabel_score = per_row("dlabel_score");
  const int32_t* label = per_row<int32_t>("label");
  bool with_labels = call.integer("with_labels");

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Segment segment = rows.segment(task);
    const int64_t row = segment.row, label_offset = label[row] - segment.column;
    if (row >= *row_limit) return;
    const float scale = softmax_scale[row], log_scale = log_term_scale[row],
                minus_temperature = -temperature[row], dothers = dother_classes_sum_exp[row];
    const auto cap_derivative = cap_derivative_for(row);
    const auto rewrite = [&](const auto& pack, const V& codes, const V& stored_log_ratio) {
      // The clamps keep infinities, and a skipped row's NaN, from meeting a factor of 0.
      const auto clamped = [](const V& x, float low, float high) {
        return -at_least(-at_least(x, low), -high);
      };
      const V stored_gap = decode_gaps(codes);
      const float term = at_tile(tile_term, segment, pack);
      V gap = stored_gap + at_tile(tile_gap, segment, pack), dlogits;
      if constexpr (kReverse) {
        const V e = exponential(-gap);
        dlogits = e * term + e * log_scale * clamped(stored_log_ratio, -0x1p100f, 0x1p100f);
      } else {
        gap = gap + clamped(stored_log_ratio, 0, kMaxGap);
        const V teacher_gap = stored_gap + term + at_least(-stored_log_ratio, 0.f);
        dlogits = unfused_multiply(exponential(-gap), scale) -
                  unfused_multiply(exponential(-teacher_gap), log_scale);
      }
      if (with_labels) {
        V dz = dothers * exponential_of_product(gap, minus_temperature);
        if (const uint64_t lane = label_offset - pack.offset; lane < uint64_t(pack.count)) {
          dz = select(V::lane_mask(1u << lane), dlabel_score[row], dz);
        }
        dlogits = dlogits + dz;
      }
      return dlogits * cap_derivative(gap);
    };
    for_each(threads, segment, rewrite, log_ratios);
  }

  static void run(const Call& call) {
    DivergenceFromGaps op{{{{call}}}};
    launch_rewrite(call, op, op.log_ratios);
  }
};

const Target with_entropy("head_dlogits_with_entropy",
                          "stored row_limit softmax_scale log_term_scale rescale_to_max", "stored",
                          WithEntropy::run);
const Target of_softmax("head_dlogits_of_softmax",
                        "stored row_limit tile_gap tanh_at_max tanh_per_gap softmax_scale "
                        "log_term_scale target_scale smoothing_mass",
                        "stored", SoftmaxFromGaps::run);
const Target of_divergence("head_dlogits_of_divergence",
                           "stored stored_log_ratio row_limit tile_gap tanh_at_max tanh_per_gap "
                           "tile_term softmax_scale log_term_scale temperature "
                           "dother_classes_sum_exp dlabel_score label",
                           "stored", [](const Call& call) {
                             call.integer("is_reverse") ? DivergenceFromGaps<true>::run(call)
                                                        : DivergenceFromGaps<false>::run(call);
                           });

}  // namespace
}  // namespace jax_ops::head
