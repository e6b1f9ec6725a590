// Hands the handlers to Python. Built once per backend, as the module JAX_OPS_MODULE.
#include <nanobind/nanobind.h>

#include "core/call.h"

#ifdef JAX_OPS_CUDA_ARCHITECTURES
#include <cuda_runtime_api.h>
constexpr bool kCuda = true;
#else
constexpr bool kCuda = false;
#endif

namespace nb = nanobind;

// NB_MODULE pastes its argument, so the name has to be expanded first.
#define EXPANDED_MODULE(name, variable) NB_MODULE(name, variable)

EXPANDED_MODULE(JAX_OPS_MODULE, m) {
  m.def("targets", [] {
    nb::dict targets;
    for (const auto& [name, entry] : jax_ops::entry_points(kCuda)) {
      targets[name.c_str()] = nb::capsule(entry);
    }
    return targets;
  });
#ifdef JAX_OPS_CUDA_ARCHITECTURES
  m.attr("architectures") = JAX_OPS_CUDA_ARCHITECTURES;
  m.attr("runtime_version") = CUDART_VERSION;
#elif defined(__x86_64__)
  m.attr("has_avx2") = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  m.attr("has_avx2") = false;
#endif
}
