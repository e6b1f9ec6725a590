# Compiles the operators for one kind of CPU. They depend on neither Python nor jaxlib. Their objects
# are in a separate build folder, which survives a change of Python, so one SKBUILD_BUILD_DIR
# compiles them once for all Python versions.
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
  # Few x86 CPUs lack AVX2, so the fallback kernels are not worth a longer build than -O1's.
  add_cpu_operators(_cpu -O1)
  add_cpu_operators(_cpu_avx2 -mavx2 -mfma -mf16c)
else()
  add_cpu_operators(_cpu)
endif()
set(cpu_backends ${cpu_backends} PARENT_SCOPE)
