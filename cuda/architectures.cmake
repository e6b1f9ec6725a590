# Turns JAX_OPS_CUDA_ARCHITECTURES into a list of numbered architectures. CMake would also expand
# the keywords native, all and all-major, but too late for the build to see that the Hopper kernels
# are wanted.
#
# `known` is the output of `nvcc --list-gpu-code`, and `local` lists the compute capabilities of the
# installed GPUs.
function(expand_architectures wanted known local result)
  if(wanted STREQUAL "native")
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${local}")
    if(NOT architectures)
      message(FATAL_ERROR "JAX_OPS_CUDA_ARCHITECTURES is native, but nvidia-smi lists no GPU")
    endif()
    list(TRANSFORM architectures REPLACE "\\.([0-9])" "\\1-real")
    list(REMOVE_DUPLICATES architectures)
  elseif(wanted MATCHES "^all(-major)?$")
    string(REGEX MATCHALL "[0-9]+" architectures "${known}")
    list(REMOVE_DUPLICATES architectures)
    list(FILTER architectures EXCLUDE REGEX "^([1-6].|7[0-4])$")  # The kernels need sm_75.
    if(wanted STREQUAL "all-major")
      list(FILTER architectures INCLUDE REGEX "0$|^75$")
    endif()
    list(SORT architectures COMPARE NATURAL)
    list(POP_BACK architectures with_ptx)
    list(TRANSFORM architectures APPEND -real)
    list(APPEND architectures ${with_ptx})
  else()
    string(REPLACE "," ";" architectures "${wanted}")
  endif()
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()
