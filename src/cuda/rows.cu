/* Row operations: a row of the grid's blocks for each row of the matrix. */
#include "cuda/kernel.h"
#include "device/rows.h"

enum { THREADS = 256, COLUMNS_OF_A_THREAD = 4, MOST_ACROSS = 65535 /* CUDA's limit on a grid's second side */ };

static __global__ void run_rows(const __grid_constant__ bm_row_op op) {
    bm_row_op_run(&op, blockIdx.x, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

cudaError_t bm_launch_row_op(cudaStream_t stream, const bm_row_op *op) {
    const bm_view domain = bm_row_op_domain(op);
    const unsigned threads = domain.cols < THREADS ? (int)WARP : (int)THREADS;
    const int64_t wanted = (domain.cols - 1) / (threads * COLUMNS_OF_A_THREAD) + 1;
    const unsigned across = wanted < MOST_ACROSS ? (unsigned)wanted : (unsigned)MOST_ACROSS;
    return launch(run_rows, dim3((unsigned)domain.rows, across), threads, stream, *op);
}
