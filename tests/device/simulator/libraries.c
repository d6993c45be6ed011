/* CUDA's runtime, cuBLAS and cuSOLVER on the host. The arithmetic is the system's BLAS and LAPACK, by columns, whose
 * conventions those libraries follow. The three kinds of status have the same numbers here. */
#include "matrix/blas.h"

#include <cusolverDn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter): the signatures are NVIDIA's

int simulated_calls, failing_call, simulated_things_held;
static cudaError_t last_error;

static cudaError_t outcome(bool valid) {
    if (++simulated_calls == failing_call)
        return last_error = cudaErrorMemoryAllocation;
    return valid ? cudaSuccess : (last_error = cudaErrorInvalidValue);
}

/* Filled with NaN, so that what is read before it is written shows. */
static cudaError_t create(void **thing, size_t bytes) {
    const cudaError_t status = outcome(true);
    if (status)
        return status;
    if (!(*thing = malloc(bytes)))
        abort();
    memset(*thing, 0xFF, bytes);
    simulated_things_held++;
    return cudaSuccess;
}

void simulated_release(void *thing) {
    simulated_things_held--;
    free(thing);
}

static bool fits(int rows, int leading) {
    return leading >= 1 && leading >= rows;
}

cudaError_t cudaGetLastError(void) {
    const cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t status) {
    return "simulated";
}

cudaError_t cudaGetDevice(int *device) {
    *device = 0;
    return outcome(true);
}

cudaError_t cudaSetDevice(int device) {
    return outcome(device == 0);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){"simulator"};
    return outcome(true);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = (size_t)1 << 32;
    return outcome(true);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return create(stream, 1);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties) {
    return create(pool, 1);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int attribute, void *value) {
    return outcome(pool);
}

cudaError_t cudaMallocFromPoolAsync(void **address, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
    return create(address, bytes);
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) {
    simulated_release(address);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
    memcpy(to, from, bytes);
    return outcome(true);
}

cudaError_t cudaHostRegister(void *buffer, size_t bytes, unsigned flags) {
    return outcome(true);
}

cudaError_t cudaHostUnregister(void *buffer) {
    return outcome(true);
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return "simulated";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    return (cublasStatus_t)create(handle, 1);
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    return (cublasStatus_t)outcome(handle && stream);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                            int k, const void *alpha, const void *a, int a_type, int lda, const void *b, int b_type,
                            int ldb, const void *beta, void *c, int c_type, int ldc, cublasComputeType_t compute,
                            int algorithm) {
    const cudaError_t status = outcome(fits(transa ? k : m, lda) && fits(transb ? n : k, ldb) && fits(m, ldc));
    if (!status)
        BM_BLAS(sgemm, CblasColMajor, transa ? CblasTrans : CblasNoTrans, transb ? CblasTrans : CblasNoTrans, m, n, k,
                *(const float *)alpha, a, lda, b, ldb, *(const float *)beta, c, ldc);
    return (cublasStatus_t)status;
}

cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t half, cublasOperation_t trans,
                           int diagonal, int m, int n, const float *alpha, const float *a, int lda, float *b, int ldb) {
    const bool left = side == CUBLAS_SIDE_LEFT;
    const cudaError_t status = outcome(fits(left ? m : n, lda) && fits(m, ldb));
    if (!status)
        BM_BLAS(strsm, CblasColMajor, left ? CblasLeft : CblasRight,
                half == CUBLAS_FILL_MODE_UPPER ? CblasUpper : CblasLower, trans ? CblasTrans : CblasNoTrans,
                CblasNonUnit, m, n, *alpha, a, lda, b, ldb);
    return (cublasStatus_t)status;
}

cublasStatus_t cublasSgeam(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                           const float *alpha, const float *a, int lda, const float *beta, const float *b, int ldb,
                           float *c, int ldc) {
    const bool may_overlap = (a != c || (!transa && lda == ldc)) && (b != c || (!transb && ldb == ldc));
    const cudaError_t status =
        outcome(may_overlap && fits(transa ? n : m, lda) && fits(transb ? n : m, ldb) && fits(m, ldc));
    for (int col = 0; !status && col < n; col++)
        for (int row = 0; row < m; row++)
            c[col * ldc + row] = *alpha * a[transa ? row * lda + col : col * lda + row] +
                                 (*beta == 0 ? 0 : *beta * b[transb ? row * ldb + col : col * ldb + row]);
    return (cublasStatus_t)status;
}

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *handle) {
    return (cusolverStatus_t)create(handle, 1);
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
    return (cusolverStatus_t)outcome(handle && stream);
}

cusolverStatus_t cusolverDnSpotrf_bufferSize(cusolverDnHandle_t handle, cublasFillMode_t half, int n, float *a, int lda,
                                             int *work_floats) {
    *work_floats = n;
    return (cusolverStatus_t)outcome(fits(n, lda));
}

cusolverStatus_t cusolverDnSpotrf(cusolverDnHandle_t handle, cublasFillMode_t half, int n, float *a, int lda,
                                  float *work, int work_floats, int *info) {
    const cudaError_t status = outcome(fits(n, lda) && work_floats >= n);
    if (!status) {
        BM_BLAS(spotrf, half == CUBLAS_FILL_MODE_UPPER ? "U" : "L", &n, a, &lda, info, 1);
        memset(work, 0xFF, (size_t)work_floats * sizeof *work);
    }
    return (cusolverStatus_t)status;
}
// NOLINTEND(misc-unused-parameters, readability-non-const-parameter)
