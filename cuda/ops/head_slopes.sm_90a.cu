// Passes that turn what head_exponentials stored into the gradient of the logits, in place.
#include "gemm/matrix.cuh"
#include "loop/rows.h"

namespace jax_ops::hopper {
namespace {

using V = VecOf<BFloat>;

// Op::of_part(part) gives a function from a pack of Stored values to their replacements.
template <class Op, class Stored>
struct InPlace : Functor {
  Rows<V> rows{main, 1};
  Array<Stored> stored{typed<Stored>(call.operand("stored"))};
  Array<BFloat> out{typed<BFloat>(call.result("stored").sized(main.size()))};
  const int32_t* count = scalar_data<int32_t>(call.operand("count"));

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    if (part.row >= *count) return;
    const auto replaced = static_cast<const Op*>(this)->of_part(part);
    const auto step = [&](const auto& at, const V& x) { out.store(at, replaced(at, x)); };
    Range<V>(team, part.begin, part.length).each(step, stored);
  }

  const float* by_row(const char* name) const {
    return data_of<float>(call.operand(name).sized(rows.count));
  }
  template <class T>
  static Buffer typed(Buffer bits) {
    bits.require(bits.dtype == DType::kU16, "has the wrong dtype");
    return bits.dtype = kDType<T>, bits;
  }
  static void run(const Call& call) {
    Op op{{{call}}};
    op.main.require(op.rows.width % kBox == 0, "must have rows of whole boxes");
    launch(call, plan_teams<V>(op.rows.split().work(), op.stored), op);
  }
};

// dx = (pull * exp(softcap * tanh - top) - push * off) * (1 - tanh^2),   or dlabel at the label.
struct FromTanh : InPlace<FromTanh, uint16_t> {
  const int32_t* label = data_of<int32_t>(call.operand("label").sized(rows.count));
  const float *top = by_row("top"), *softmax_scale = by_row("softmax_scale"),
              *target_scale = by_row("target_scale");
  const float* dlabel = by_row("dlabel");
  const float* smoothing_mass = data_of<float>(call.operand("smoothing_mass").sized(rows.width));
  float softcap = call.real("softcap");

  INLINE auto of_part(const Part& part) const {
    const float own_top = top[part.row], own_pull = softmax_scale[part.row],
                own_push = target_scale[part.row];
    const int64_t label_offset = label[part.row] - part.column;
    return [=](const auto& at, const V& fixed) {
      const V tanh = (fixed - kTanhUnit) * (1 / kTanhUnit), gap = own_top - softcap * tanh;
      const V e = exponential(select(gap < 0.f, 0.f, -gap));
      const V masses = load<V>(smoothing_mass + part.column + at.offset, at.count);
      V dx = select(fixed == 0.f, 0.f, (own_pull * e - own_push * masses) * (1.f - tanh * tanh));
      if (const uint64_t lane = label_offset - at.offset; lane < uint64_t(at.count)) {
        dx = select(V::lanes(1u << lane), dlabel[part.row], dx);
      }
      return dx;
    };
  }
};

// For an entropy: E * (pull + tilt * log(scale * E)), from the exponentials E.
struct Tilted : InPlace<Tilted, BFloat> {
  const float *softmax_scale = by_row("softmax_scale"), *log_term_scale = by_row("log_term_scale"),
              *scale = by_row("scale");

  INLINE auto of_part(const Part& part) const {
    const float own_pull = softmax_scale[part.row], own_tilt = log_term_scale[part.row],
                own_scale = scale[part.row];
    return [=](const auto&, const V& e) {
      return e * (own_pull + own_tilt * logarithm(at_least(e * own_scale, 0x1p-126f)));
    };
  }
};

const Target slopes("head_slopes",
                    "stored count label top softmax_scale target_scale dlabel smoothing_mass",
                    "stored", FromTanh::run);
const Target tilted("head_tilted", "stored count softmax_scale log_term_scale scale", "stored",
                    Tilted::run);

}  // namespace
}  // namespace jax_ops::hopper
