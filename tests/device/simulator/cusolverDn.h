/* As much of cuSOLVER as src/cuda names. */
#pragma once

#include <cublas_v2.h>

typedef void *cusolverDnHandle_t;
typedef enum { CUSOLVER_STATUS_SUCCESS, CUSOLVER_STATUS_INVALID_VALUE, CUSOLVER_STATUS_ALLOC_FAILED } cusolverStatus_t;

#define cusolverDnDestroy simulated_release

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *handle);
cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream);
cusolverStatus_t cusolverDnSpotrf_bufferSize(cusolverDnHandle_t handle, cublasFillMode_t half, int n, float *a, int lda,
                                             int *work_floats);
cusolverStatus_t cusolverDnSpotrf(cusolverDnHandle_t handle, cublasFillMode_t half, int n, float *a, int lda,
                                  float *work, int work_floats, int *info);
