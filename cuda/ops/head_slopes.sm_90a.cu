// Turns the tanh that head_exponentials stored into the gradient of the logits, in place:
//   dx = (pull * exp(softcap * tanh - top) - push * off) * (1 - tanh^2),   or dlabel at the label.
#include "gemm/matrix.cuh"
#include "loop/rows.h"

namespace jax_ops::hopper {
namespace {

struct Slopes : Functor {
  using V = VecOf<BFloat>;
  Rows<V> rows{main, 1};
  Array<uint16_t> stored = operand("stored");
  Array<BFloat> out{as_bfloat(call.result("stored").sized(main.size()))};
  const int32_t* count = scalar_data<int32_t>(call.operand("count"));
  const int32_t* label = data_of<int32_t>(call.operand("label").sized(rows.count));
  const float *top = by_row("top"), *pull = by_row("pull"), *push = by_row("push");
  const float* dlabel = by_row("dlabel");
  const float* off = data_of<float>(call.operand("off").sized(rows.width));
  float softcap = call.real("softcap");

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    if (part.row >= *count) return;
    const float own_top = top[part.row], own_pull = pull[part.row], own_push = push[part.row];
    const int64_t label_offset = label[part.row] - part.column;
    const auto step = [&](const auto& at, const V& fixed) {
      const V tanh = (fixed - kTanhUnit) * (1 / kTanhUnit), gap = own_top - softcap * tanh;
      const V e = exponential(select(gap < 0.f, 0.f, -gap));
      const V masses = load<V>(off + part.column + at.offset, at.count);
      V dx = select(fixed == 0.f, 0.f, (own_pull * e - own_push * masses) * (1.f - tanh * tanh));
      if (const uint64_t lane = label_offset - at.offset; lane < uint64_t(at.count)) {
        dx = select(V::lanes(1u << lane), dlabel[part.row], dx);
      }
      out.store(at, dx);
    };
    Range<V>(team, part.begin, part.length).each(step, stored);
  }

  const float* by_row(const char* name) const {
    return data_of<float>(call.operand(name).sized(rows.count));
  }
  static Buffer as_bfloat(Buffer bits) {
    bits.require(bits.dtype == DType::kU16, "has the wrong dtype");
    return bits.dtype = DType::kBF16, bits;
  }
  static void run(const Call& call) {
    Slopes op{{call}};
    op.main.require(op.rows.width % kBox == 0, "must have rows of whole boxes");
    launch(call, plan_teams<V>(op.rows.split().work(), op.stored), op);
  }
};

const Target slopes("head_slopes", "stored count label top pull push dlabel off", "stored",
                    Slopes::run);

}  // namespace
}  // namespace jax_ops::hopper
