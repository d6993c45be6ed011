/* What the files of kernels share. tests/device/simulator has its own, so that they also compile for the CPU. */
#pragma once

#include "cuda/launch.h"

enum { WARP = 32 };

template <class Argument>
static cudaError_t launch(void (*kernel)(Argument), dim3 blocks, unsigned threads, cudaStream_t stream,
                          const Argument &argument) {
    kernel<<<blocks, threads, 0, stream>>>(argument);
    return cudaGetLastError();
}
