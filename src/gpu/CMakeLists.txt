# Plans for the GPU are host code, built and tested with or without CUDA.
target_sources(turnout PRIVATE attention_kernels.cpp indexer_kernels.cpp moe_kernels.cpp)

if(NOT TURNOUT_WITH_CUDA)
  target_sources(turnout PRIVATE runtime/absent.cpp)
  return()
endif()

target_sources(turnout PRIVATE
  sm90/moe/prefill_mxfp4.cu
  sm90/moe/prefill_nvfp4.cu
  sm90/moe/prefill_int4.cu
  sm90/moe/prefill_fp8.cu
  sm90/moe/prefill_fp8_inputs.cu
  sm90/moe/prefill_mxfp4_to_fp8.cu
  sm90/moe/prefill_dense.cu
  sm90/moe/inputs.cu
  sm90/moe/prefill.cu
  sm90/moe/decode.cu
  sm90/tensor_map.cpp
  attention/merge_partials.cu
  portable/cache_write.cu
  portable/combine.cu
  portable/flash.cu
  portable/index_scores.cu
  portable/merge.cu
  portable/moe.cu
  portable/route.cu
  portable/sort.cu
  portable/top_k.cu
  runtime/runtime.cpp)
set_target_properties(turnout PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
target_compile_options(turnout PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90a,code=sm_90a>
  $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TURNOUT_WERROR}>>:--Werror=all-warnings>)
target_link_libraries(turnout PRIVATE CUDA::cudart_static)
