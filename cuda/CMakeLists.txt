# The operators for each kind of CPU. They use nothing of Python's or jaxlib's. In a folder of their
# own they outlast a change of Python, so one SKBUILD_BUILD_DIR compiles them once for all versions.
function(add_cpu_operators name)
  add_library(${name}_operators OBJECT ${operators})
  target_include_directories(${name}_operators PRIVATE .)
  target_compile_options(${name}_operators PRIVATE -O2 -fno-math-errno -fno-trapping-math
                                                   -fno-stack-protector -Wall -Wno-psabi ${ARGN})
  if(JAX_OPS_SANITIZE)
    target_compile_options(${name}_operators PUBLIC -O1 -g1 -fsanitize=${JAX_OPS_SANITIZE}
                                                    -fno-sanitize-recover=all)
    target_link_options(${name}_operators INTERFACE -fsanitize=${JAX_OPS_SANITIZE})
  endif()
  set(cpu_backends ${cpu_backends} ${name} PARENT_SCOPE)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Few of these lack AVX2, so their kernels are not worth a longer build.
  add_cpu_operators(_cpu -O1)
  add_cpu_operators(_cpu_avx2 -mavx2 -mfma -mf16c)
else()
  add_cpu_operators(_cpu)
endif()
set(cpu_backends ${cpu_backends} PARENT_SCOPE)
