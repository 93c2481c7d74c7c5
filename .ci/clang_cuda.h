// Intrinsics that nvcc declares and clang's CUDA headers lack, so that clang-tidy can parse the kernels.
#pragma once

template <class T>
__device__ T __ldca(const T* address);
__device__ int __reduce_add_sync(unsigned mask, int value);
