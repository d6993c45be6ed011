/* Marks the functions of a header that a GPU's kernels call too. Such a header is C that is also valid C++. */
#pragma once

#ifdef __CUDACC__
#define BM_INLINE __host__ __device__ static inline
#define restrict __restrict__
#else
#define BM_INLINE static inline
#endif

/* Where the threads of a warp share one row: none goes on until all have come here and see each other's writes. */
#ifdef __CUDA_ARCH__
#define BM_MEET() __syncwarp()
#else
#define BM_MEET() ((void)0)
#endif
