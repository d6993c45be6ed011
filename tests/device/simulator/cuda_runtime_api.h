/* The two types of CUDA's runtime that cuda/launch.h names. */
#pragma once

typedef enum { cudaSuccess, cudaErrorInvalidValue } cudaError_t;
typedef void *cudaStream_t;
