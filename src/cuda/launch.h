/* The kernels, as driver.c sees them. Each call queues one on the stream. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

struct bm_row_op;
struct bm_band;

cudaError_t bm_launch_row_op(cudaStream_t stream, const struct bm_row_op *op);
cudaError_t bm_launch_band_step(cudaStream_t stream, int step, const struct bm_band *band);

#ifdef __cplusplus
}
#endif
