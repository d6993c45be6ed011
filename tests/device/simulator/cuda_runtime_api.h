/* As much of CUDA's runtime as src/cuda names. libraries.c defines it. */
#pragma once

#include <stddef.h>

typedef enum { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation } cudaError_t;
typedef void *cudaStream_t, *cudaMemPool_t;

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum {
    cudaHostRegisterDefault,
    cudaStreamNonBlocking,
    cudaMemAllocationTypePinned,
    cudaMemLocationTypeDevice,
    cudaMemPoolAttrReleaseThreshold
};

struct cudaDeviceProp {
    char name[256];
};

struct cudaMemPoolProps {
    int allocType;
    struct {
        int type, id;
    } location;
};

cudaError_t cudaGetLastError(void);
const char *cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device);
cudaError_t cudaMemGetInfo(size_t *available, size_t *total);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int attribute, void *value);
cudaError_t cudaMallocFromPoolAsync(void **address, size_t bytes, cudaMemPool_t pool, cudaStream_t stream);
cudaError_t cudaFreeAsync(void *address, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaHostRegister(void *buffer, size_t bytes, unsigned flags);
cudaError_t cudaHostUnregister(void *buffer);

/* The simulator's own. Of the calls that can fail, the one numbered `failing_call` does, counting from 1. */
extern int simulated_calls, failing_call, simulated_things_held;
void simulated_release(void *thing);

#define cudaStreamDestroy simulated_release
#define cudaMemPoolDestroy simulated_release
