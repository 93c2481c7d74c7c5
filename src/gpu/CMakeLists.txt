# Plans for the GPU are host code, built and tested in any build.
target_sources(turnout PRIVATE attention_kernels.cpp indexer_kernels.cpp moe_kernels.cpp portable/moe_plan.cpp
  sm90/moe/cost.cpp)

# The slowest to compile come first.
set(portable_sources
  portable/moe_product.cu
  portable/flash.cu
  portable/sort.cu
  portable/route.cu
  portable/index_scores.cu
  portable/top_k.cu
  portable/cache_write.cu
  portable/combine.cu
  portable/fp16_range.cu
  portable/merge.cu
  portable/moe_rounding.cu
  portable/moe_scalar.cu
  attention/merge_partials.cu)
set(hopper_sources
  sm90/moe/prefill_mxfp4.cu
  sm90/moe/prefill_nvfp4.cu
  sm90/moe/prefill_int4.cu
  sm90/moe/prefill_fp8.cu
  sm90/moe/prefill_fp8_inputs.cu
  sm90/moe/prefill_mxfp4_to_fp8.cu
  sm90/moe/prefill_dense.cu
  sm90/attention/paged.cu
  sm90/attention/mla.cu
  sm90/attention/narrow.cu
  sm90/attention/indexer.cu
  sm90/moe/prelude.cu
  sm90/moe/prefill.cu
  sm90/moe/decode.cu
  sm90/tensor_map.cpp)

if(NOT sm_90a IN_LIST TURNOUT_BUILT_TARGETS)
  target_sources(turnout PRIVATE absent_hopper.cpp)
endif()
if(NOT TURNOUT_BUILT_TARGETS)
  target_sources(turnout PRIVATE absent.cpp)
  return()
endif()

target_sources(turnout PRIVATE ${portable_sources} runtime/runtime.cpp)
list(JOIN TURNOUT_BUILT_TARGETS " " names)
set_property(SOURCE runtime/runtime.cpp TARGET_DIRECTORY turnout
  PROPERTY COMPILE_DEFINITIONS TURNOUT_TARGETS="${names}")

if(TURNOUT_HIP)
  set_property(SOURCE ${portable_sources} runtime/runtime.cpp TARGET_DIRECTORY turnout PROPERTY LANGUAGE HIP)
  set_target_properties(turnout PROPERTIES HIP_ARCHITECTURES "${TURNOUT_BUILT_TARGETS}")
  target_compile_definitions(turnout PRIVATE TURNOUT_HIP)
  # As nvcc does with its own, so that headers shared with the host find the device's memcpy and maths.
  target_compile_options(turnout PRIVATE "$<$<COMPILE_LANGUAGE:HIP>:SHELL:-include hip/hip_runtime.h>")
  return()
endif()

function(compile_for target)
  string(REPLACE sm_ compute_ virtual ${target})
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY turnout APPEND PROPERTY COMPILE_OPTIONS
    $<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=${virtual},code=${target}>)
endfunction()

foreach(target IN LISTS TURNOUT_BUILT_TARGETS)
  compile_for(${target} ${portable_sources})
endforeach()
if(sm_90a IN_LIST TURNOUT_BUILT_TARGETS)
  target_sources(turnout PRIVATE ${hopper_sources})
  compile_for(sm_90a ${hopper_sources})
  if(TURNOUT_WERROR)
    find_program(TURNOUT_PYTHON3 python3 REQUIRED)
    set_property(TARGET turnout PROPERTY CUDA_COMPILER_LAUNCHER
      ${TURNOUT_PYTHON3} ${PROJECT_SOURCE_DIR}/cmake/check_spills.py ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endif()
set_target_properties(turnout PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
target_compile_options(turnout PRIVATE
  $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TURNOUT_WERROR}>>:--Werror=all-warnings>)
target_link_libraries(turnout PRIVATE CUDA::cudart_static)
