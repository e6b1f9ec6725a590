// The linear head's targets as CPU handlers, for ctypes. With this folder first on the include
// path, their sources get the emulated instructions.
#include "ffi/binding.cc"
#include "ffi/call.cc"
#include "ops/head_backward.sm_80.cu"
#include "ops/head_backward.sm_90a.cu"
#include "ops/head_dlogits.sm_80.cu"
#include "ops/head_forward.sm_80.cu"
#include "ops/head_forward.sm_90a.cu"

// Returns "name;operands;results" for a target, or null past the last one.
extern "C" __attribute__((visibility("default"))) const char* describe(size_t index,
                                                                       void** handler) {
  static std::string text;
  if (index == jax_ops::Target::all().size()) return nullptr;
  const jax_ops::Target& target = *jax_ops::Target::all()[index];
  *handler = jax_ops::entry_point(index, false);
  text = target.name;
  for (const auto& names : {target.operands, target.results}) {
    text += ';';
    for (const std::string& name : names) text += name + ' ';
  }
  return text.c_str();
}
