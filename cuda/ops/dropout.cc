// out = kept ? x / (1 - rate) : 0, or kept ? x : 0. A row has one key and one rate.
#include "core/dropout_mask.h"
#include "core/rows.h"

namespace jax_ops {
namespace {

template <class T>
struct Dropout {
  using V = VecOf<T>;
  Rows<V> rows;
  Array<T> x, out;
  DropoutMask<Arithmetic<T>> mask;
  bool upscale;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    const auto draw = mask.draw_over(part.begin, part.length);
    const auto factor = draw.factor(upscale);
    Range<V>(team, part.begin, part.length, draw.plain)
        .each([&](const auto& at,
                  const V& value) { out.store(at, mask.apply(draw, at, value * factor)); },
              x);
  }

  static void run(const Call& call) {
    const auto [x, w0, w1, w2, w3, rate, origin] =
        call.operands("x", "key", "key", "key", "key", "rate", "origin");
    const auto [out] = call.results("out");
    Dropout op{Rows<V>(call, x).split(sizeof(T) == 2 ? 16 : 8),
               Array<T>(x),
               {out, x.size()},
               {call, x, {w0, w1, w2, w3}, rate, origin},
               call.integer("upscale") != 0};
    launch<Budget<80>>(call, plan_teams<V>(op.rows.work(), op.x), op);
  }
};

// The mask alone.
struct Kept {
  using V = Vec<float, VecOf<uint8_t>::kSize>;
  Rows<V> rows;
  Array<uint8_t> out;
  DropoutMask<float> mask;

  INLINE void operator()(Team& team, int64_t task) const {
    const Part part = rows.part(task);
    auto draw = mask.draw_over(part.begin, part.length);
    draw.dropped = 0;
    Range<V>(team, part.begin, part.length, draw.plain).each([&](const auto& at) {
      out.store(at, mask.apply(draw, at, V(1)));
    });
  }

  static void run(const Call& call) {
    const auto [w0, w1, w2, w3, rate, origin] =
        call.operands("key", "key", "key", "key", "rate", "origin");
    const auto [out] = call.results("out");
    const Kept op{Rows<V>(call, out).split(),
                  Array<uint8_t>(out),
                  {call, out, {w0, w1, w2, w3}, rate, origin}};
    launch<Budget<80>>(call, plan_teams<V>(op.rows.work()), op);
  }
};

const Target dropout("dropout", kForFloats<Dropout>);
const Target kept("dropout_mask", Kept::run);

}  // namespace
}  // namespace jax_ops
