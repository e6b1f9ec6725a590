// Two elementwise kernels that turn the 16-bit values which head_forward stored into the gradient
// of the logits, in place. Most losses need neither, because a factor for each row is enough.
#include "head/exponentials.cuh"
#include "loop/rows.h"

namespace jax_ops::head {
namespace {

using V = VecOf<BFloat>;

// Rewrites the first `row_limit` rows of "stored", from Stored values to bfloat16. For a segment
// of a row, Op::for_segment returns the function that maps a pack of values to their replacements.
template <class Op, class Stored>
struct RewriteInPlace : Functor {
  Rows<V> rows{main, 1};  // Functor::main is the first operand.
  Array<Stored> stored{reinterpreted<Stored>(call.operand("stored"))};
  Array<BFloat> out{reinterpreted<BFloat>(call.result("stored").require_size(main.size()))};
  const int32_t* row_limit = scalar_data<int32_t>(call.operand("row_limit"));

  INLINE void operator()(ThreadGroup& threads, int64_t task) const {
    const Segment segment = rows.segment(task);
    if (segment.row >= *row_limit) return;
    const auto rewrite = static_cast<const Op*>(this)->for_segment(segment);
    const auto step = [&](const auto& pack, const V& x) { out.store(pack, rewrite(pack, x)); };
    Range<V>(threads, segment.begin, segment.length).for_each(step, stored);
  }

  const float* per_row(const char* name) const {
    return data_of<float>(call.operand(name).require_size(rows.count));
  }
  template <class T>
  static Buffer reinterpreted(Buffer bits) {
    bits.require(bits.dtype == DType::kU16, "has the wrong dtype");
    return bits.dtype = kDType<T>, bits;
  }
  static void run(const Call& call) {
    Op op{{{call}}};
    op.main.require(op.rows.width % 64 == 0, "must have rows of whole cache lines");
    launch(call, plan_thread_groups<V>(op.rows.split().work(), op.stored), op);
  }
};

// For a soft cap with label smoothing. The stored value is tanh = score / softcap, and
//
//   dlogit = (softmax_scale * exp(score - max) - target_scale * smoothing_mass) * (1 - tanh^2).
//
// There is no temperature. The label's entry becomes label_dlogit. A stored 0 stands for a score of
// -inf or NaN. It gives 0 * softmax_scale, which is NaN if the row's loss is.
struct FromTanh : RewriteInPlace<FromTanh, uint16_t> {
  const int32_t* label = data_of<int32_t>(call.operand("label").require_size(rows.count));
  const float *max = per_row("max"), *softmax_scale = per_row("softmax_scale"),
              *target_scale = per_row("target_scale"), *label_dlogit = per_row("label_dlogit");
  const float* smoothing_mass =
      data_of<float>(call.operand("smoothing_mass").require_size(rows.width));
  float softcap = call.real("softcap");

  INLINE auto for_segment(const Segment& segment) const {
    const float row_max = max[segment.row], row_softmax_scale = softmax_scale[segment.row],
                row_target_scale = target_scale[segment.row];
    const int64_t label_offset = label[segment.row] - segment.column;
    return [=](const auto& pack, const V& fixed_point) {
      const V tanh = (fixed_point - kTanhScale) * (1 / kTanhScale), gap = row_max - softcap * tanh;
      const V e = exponential(select(gap < 0.f, 0.f, -gap));
      const V masses = load<V>(smoothing_mass + segment.column + pack.offset, pack.count);
      V dlogits = select(fixed_point == 0.f, 0.f * row_softmax_scale,
                         (row_softmax_scale * e - row_target_scale * masses) * (1.f - tanh * tanh));
      if (const uint64_t lane = label_offset - pack.offset; lane < uint64_t(pack.count)) {
        dlogits = select(V::lane_mask(1u << lane), label_dlogit[segment.row], dlogits);
      }
      return dlogits;
    };
  }
};

// For an entropy, whose gradient has the score as a factor. The stored exponential E gives it back:
//
//   E becomes  E * (softmax_scale + log_term_scale * log(E * rescale_to_max)),
//
// where E * rescale_to_max is exp((score - max) / temperature).
struct WithEntropy : RewriteInPlace<WithEntropy, BFloat> {
  const float *softmax_scale = per_row("softmax_scale"),
              *log_term_scale = per_row("log_term_scale"),
              *rescale_to_max = per_row("rescale_to_max");

  INLINE auto for_segment(const Segment& segment) const {
    const float constant = softmax_scale[segment.row], log_scale = log_term_scale[segment.row],
                to_max = rescale_to_max[segment.row];
    return [=](const auto&, const V& e) {
      return e * (constant + log_scale * logarithm(at_least(e * to_max, 0x1p-126f)));
    };
  }
};

const Target from_tanh(
    "head_dlogits_from_tanh",
    "stored row_limit label max softmax_scale target_scale label_dlogit smoothing_mass", "stored",
    FromTanh::run);
const Target with_entropy("head_dlogits_with_entropy",
                          "stored row_limit softmax_scale log_term_scale rescale_to_max", "stored",
                          WithEntropy::run);

}  // namespace
}  // namespace jax_ops::head
