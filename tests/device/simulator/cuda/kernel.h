/* As much of CUDA's language as the kernels use, for a C++ compiler. threads.c runs them. */
#pragma once

#include "../threads.h"
#include "cuda/launch.h"

#include <math.h>

#define __CUDACC__
#define __CUDA_ARCH__
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static /* one block runs at a time */
#define __syncwarp meet_warp
#define __syncthreads meet_block
#define __shfl_sync(mask, value, lane) shuffle(value, lane)

static int min(int a, int b) {
    return a < b ? a : b;
}

enum { WARP = WARP_THREADS };

struct dim3 {
    unsigned x, y;
    dim3(unsigned across = 1, unsigned down = 1) : x(across), y(down) {
    }
};

static dim3 gridDim, blockDim, blockIdx;
#define threadIdx dim3(running_thread())

template <class Argument>
static cudaError_t launch(void (*kernel)(Argument), dim3 blocks, unsigned threads, cudaStream_t,
                          const Argument &argument) {
    auto call = [&] { kernel(argument); };
    gridDim = blocks;
    blockDim = threads;
    for (blockIdx.y = 0; blockIdx.y < blocks.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < blocks.x; blockIdx.x++)
            if (!run_block(
                    threads, [](void *context) { (*(decltype(call) *)context)(); }, &call))
                return cudaErrorInvalidValue;
    return cudaSuccess;
}
