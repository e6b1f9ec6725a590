// This file exposes the FFI handlers to Python. It is built once per backend, as the extension
// module JAX_OPS_MODULE.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/call.h"
#include "gemm/geometry.h"

#ifdef JAX_OPS_CUDA_ARCHITECTURES
#include "loop/gpu/device.h"
constexpr bool kCuda = true;
#else
constexpr bool kCuda = false;
#endif

#ifdef __x86_64__
#include <cpuid.h>

// Returns whether the CPU has every instruction set that _cpu_avx2 is compiled for.
static bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#else
static bool has_avx2() { return false; }
#endif

namespace nb = nanobind;

template <class Geometry>
static nb::tuple sizes_of() {
  return nb::make_tuple(Geometry::kTileM, Geometry::kTileN, Geometry::kWarpN,
                        Geometry::kClusterSize);
}

// NB_MODULE token-pastes its argument, so the macro JAX_OPS_MODULE has to be expanded first.
#define EXPANDED_MODULE(name, variable) NB_MODULE(name, variable)

EXPANDED_MODULE(JAX_OPS_MODULE, m) {
  nb::dict targets;
  for (const jax_ops::Target* target : jax_ops::Target::all()) {
    const nb::capsule entry(jax_ops::entry_point(targets.size(), kCuda));
    targets[target->name.c_str()] =
        nb::make_tuple(entry, target->operands, target->results, target->shorter_counts);
  }
  m.attr("targets") = targets;
  m.attr("jaxlib_version") = JAX_OPS_JAXLIB_VERSION;
  m.attr("has_avx2") = has_avx2();
  m.attr("sm80_geometry") = sizes_of<jax_ops::gemm::Sm80Geometry>();
  m.attr("sm90_geometry") = sizes_of<jax_ops::gemm::Sm90Geometry>();
#ifdef JAX_OPS_CUDA_ARCHITECTURES
  m.attr("architectures") = JAX_OPS_CUDA_ARCHITECTURES;
  m.attr("runtime_version") = CUDART_VERSION;
  m.attr("initialize") = nb::capsule(jax_ops::initialize_entry_point(jax_ops::load_kernels));
  m.def("devices_with_kernels_loaded", jax_ops::devices_with_kernels_loaded);
#endif
}
