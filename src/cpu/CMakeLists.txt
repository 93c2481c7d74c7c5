target_sources(turnout PRIVATE
  attention.cpp
  cache.cpp
  contention.cpp
  indexer.cpp
  kernels.cpp
  merge.cpp
  moe.cpp
  passes.cpp
  route.cpp
  simd/avx2.cpp
  simd/avx512.cpp
  simd/generic.cpp
  top_k.cpp)

# No file gets a -m flag: see simd/prelude.h. The compiler may not fuse a multiply and an add by itself, since
# it could choose differently in two loops that must give the same bits.
set_source_files_properties(simd/avx2.cpp simd/avx512.cpp simd/generic.cpp
  TARGET_DIRECTORY turnout PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
