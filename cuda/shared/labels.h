// The special label that the row kernels and the linear head's kernels have in common.
#pragma once

#include <cstdint>

namespace jax_ops {

// A negative label matches no class. This one also says that the row is masked, so that any of its
// inputs may be NaN. Python calls the same value SKIP_ROW.
constexpr int32_t kSkipRow = -2;

}  // namespace jax_ops
