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

/* Where the loader can pick among copies of a function, there is one for AVX2 and one for AVX-512 too. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define BM_WIDE __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define BM_WIDE
#endif
