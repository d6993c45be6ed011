/* The CUDA back end: a stream for each queue, with cuBLAS and cuSOLVER. Its GPU is the first visible one, unless a
 * program that embeds us has chosen another for the thread that opens it.
 *
 * Those two see columns where we see rows. So each matrix reaches them as its transpose, and our lower triangles as
 * their upper ones. */
#include "device/driver.h"
#include "cuda/launch.h"

#include <cublas_v2.h>
#include <cusolverDn.h>
#include <stdio.h>
#include <stdlib.h>

/* Left free for the libraries' workspaces, kernels that load late, and gaps in the pool. */
#define HEADROOM ((int64_t)512 << 20)

enum { MOST_QUEUES = 16 };

/* cuBLAS repeats its bits only where no two streams share a handle. */
typedef struct {
    cudaStream_t stream;
    cublasHandle_t blas;
    cusolverDnHandle_t solver;
} queue;

typedef struct {
    int card;
    cudaMemPool_t pool; /* our own, so that a program that embeds us keeps its settings */
    queue queues[MOST_QUEUES];
} session;

static _Thread_local int own_number;

static const queue *own_queue(const void *context) {
    return &((const session *)context)->queues[own_number];
}

/* CUDA also keeps the error for the thread, where the next job's first kernel would take it for its own. */
static bool fail(bm_error *err, bool short_of_memory, const char *work, const char *cause) {
    cudaGetLastError();
    err->status = short_of_memory ? BITMILL_ERROR_MEMORY : BITMILL_ERROR_IO;
    snprintf(err->message, sizeof err->message,
             "the GPU failed %s: %s; see what nvidia-smi says, or leave --device out", work, cause);
    return false;
}

static bool ran(cudaError_t status, const char *work, bm_error *err) {
    return status == cudaSuccess || fail(err, status == cudaErrorMemoryAllocation, work, cudaGetErrorString(status));
}

static bool blas_ran(cublasStatus_t status, const char *work, bm_error *err) {
    return status == CUBLAS_STATUS_SUCCESS ||
           fail(err, status == CUBLAS_STATUS_ALLOC_FAILED, work, cublasGetStatusString(status));
}

static bool solver_ran(cusolverStatus_t status, const char *work, bm_error *err) {
    char cause[32];
    snprintf(cause, sizeof cause, "cuSOLVER's status %d", (int)status);
    return status == CUSOLVER_STATUS_SUCCESS || fail(err, status == CUSOLVER_STATUS_ALLOC_FAILED, work, cause);
}

/* ---- Sessions and memory ---- */

static void close_session(void *context) {
    session *s = context;
    for (const queue *q = s->queues; q < s->queues + MOST_QUEUES && q->stream; q++) {
        if (q->solver)
            cusolverDnDestroy(q->solver);
        if (q->blas)
            cublasDestroy(q->blas);
        cudaStreamSynchronize(q->stream);
        cudaStreamDestroy(q->stream);
    }
    if (s->pool)
        cudaMemPoolDestroy(s->pool);
    free(s);
}

static const char STARTING[] = "to start";

static bool open_queue(queue *q, bm_error *err) {
    return ran(cudaStreamCreateWithFlags(&q->stream, cudaStreamNonBlocking), STARTING, err) &&
           blas_ran(cublasCreate(&q->blas), STARTING, err) &&
           blas_ran(cublasSetStream(q->blas, q->stream), STARTING, err) &&
           solver_ran(cusolverDnCreate(&q->solver), STARTING, err) &&
           solver_ran(cusolverDnSetStream(q->solver, q->stream), STARTING, err);
}

static bool open_pool(session *s, bm_error *err) {
    const struct cudaMemPoolProps pool = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {.type = cudaMemLocationTypeDevice, .id = s->card}};
    uint64_t keep_all = UINT64_MAX;
    return ran(cudaMemPoolCreate(&s->pool, &pool), STARTING, err) &&
           ran(cudaMemPoolSetAttribute(s->pool, cudaMemPoolAttrReleaseThreshold, &keep_all), STARTING, err);
}

static bool open_session(void **context, int threads, bm_device_facts *facts, bm_error *err) {
    session *s = calloc(1, sizeof *s);
    if (!s)
        return fail(err, true, STARTING, "out of memory");
    struct cudaDeviceProp card;
    size_t available = 0, total = 0;
    bool ok = ran(cudaGetDevice(&s->card), STARTING, err) &&
              ran(cudaGetDeviceProperties(&card, s->card), STARTING, err) && open_pool(s, err);
    for (facts->queues = 0; ok && facts->queues < threads && facts->queues < MOST_QUEUES; facts->queues++)
        ok = open_queue(&s->queues[facts->queues], err);
    if (!ok || !ran(cudaMemGetInfo(&available, &total), STARTING, err)) {
        close_session(s);
        return false;
    }
    snprintf(facts->name, sizeof facts->name, "%s", card.name);
    facts->memory = (int64_t)available > HEADROOM ? (int64_t)available - HEADROOM : 0;
    own_number = 0;
    *context = s;
    return true;
}

static bool use_queue(void *context, int number, bm_error *err) {
    own_number = number;
    return ran(cudaSetDevice(((const session *)context)->card), "to serve another thread", err);
}

static bool finish(void *context, bm_error *err) {
    return ran(cudaStreamSynchronize(own_queue(context)->stream), "in its work", err);
}

static void *allocate(void *context, int64_t bytes, bm_error *err) {
    const session *s = context;
    void *address = NULL;
    return ran(cudaMallocFromPoolAsync(&address, (size_t)bytes, s->pool, own_queue(s)->stream), "to allocate", err)
               ? address
               : NULL;
}

static void release(void *context, void *address) {
    if (address)
        cudaFreeAsync(address, own_queue(context)->stream);
}

static bool copy(void *context, bm_direction direction, void *to, const void *from, int64_t bytes, bm_error *err) {
    const enum cudaMemcpyKind kind = direction == BM_TO_DEVICE ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    return ran(cudaMemcpyAsync(to, from, (size_t)bytes, kind, own_queue(context)->stream), "to copy", err) &&
           finish(context, err);
}

/* A buffer that cannot be pinned is only slower to copy, so the error is cleared. */
static void pin(void *context, void *buffer, int64_t bytes) {
    (void)context;
    if ((bytes ? cudaHostRegister(buffer, (size_t)bytes, cudaHostRegisterDefault) : cudaHostUnregister(buffer)) !=
        cudaSuccess)
        cudaGetLastError();
}

/* ---- Arithmetic ---- */

static cublasOperation_t turn(bool transposed) {
    return transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* cuBLAS refuses a leading dimension of 0, even for a matrix with no columns. */
static int leading(bm_view view) {
    return view.stride ? (int)view.stride : 1;
}

/* outᵀ = bᵀ aᵀ */
static bool multiply(void *context, bm_dtype type, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                     bm_error *err) {
    if (out.transposed)
        return multiply(context, type, alpha, bm_view_transpose(b), bm_view_transpose(a), beta, bm_view_transpose(out),
                        err);
    const cublasComputeType_t compute = type == BM_BF16 ? CUBLAS_COMPUTE_32F_FAST_16BF : CUBLAS_COMPUTE_32F;
    return blas_ran(cublasGemmEx(own_queue(context)->blas, turn(b.transposed), turn(a.transposed), (int)out.cols,
                                 (int)out.rows, (int)a.cols, &alpha, b.data, CUDA_R_32F, leading(b), a.data, CUDA_R_32F,
                                 leading(a), &beta, out.data, CUDA_R_32F, (int)out.stride, compute,
                                 CUBLAS_GEMM_DEFAULT),
                    "to multiply", err);
}

/* Always whole: only general products run on tensor cores. */
static bool add_gram(void *context, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err) {
    (void)whole;
    return multiply(context, type, 1, bm_view_transpose(x), x, 1, out, err);
}

/* cuBLAS sees the stored triangle L as the upper one, Lᵀ. It sees a plain `out` as outᵀ, which is divided by Tᵀ from
 * the right, and a transposed one as it is, which is divided by T from the left. */
static bool solve(void *context, bm_view triangle, bm_view out, bm_error *err) {
    const bm_view stored = out.transposed ? bm_view_transpose(out) : out;
    const float one = 1;
    return blas_ran(cublasStrsm(own_queue(context)->blas, out.transposed ? CUBLAS_SIDE_LEFT : CUBLAS_SIDE_RIGHT,
                                CUBLAS_FILL_MODE_UPPER, turn(triangle.transposed != out.transposed),
                                CUBLAS_DIAG_NON_UNIT, (int)stored.cols, (int)stored.rows, &one, triangle.data,
                                (int)triangle.stride, out.data, (int)out.stride),
                    "to solve", err);
}

static bool transpose(const queue *q, bm_view from, bm_view to, bm_error *err) {
    const float one = 1, zero = 0;
    return blas_ran(cublasSgeam(q->blas, CUBLAS_OP_T, CUBLAS_OP_N, (int)to.rows, (int)to.rows, &one, from.data,
                                (int)from.stride, &zero, to.data, (int)to.stride, to.data, (int)to.stride),
                    "to transpose", err);
}

/* By way of a transposed copy, since cuSOLVER is made for its own lower triangle. */
static bool cholesky(void *context, bm_view out, bool *positive, bm_error *err) {
    static const char WORK[] = "to factorise";
    const queue *q = own_queue(context);
    const int n = (int)out.rows;
    int work_floats = 0, failed_at = 0;
    if (!solver_ran(cusolverDnSpotrf_bufferSize(q->solver, CUBLAS_FILL_MODE_LOWER, n, out.data, n, &work_floats), WORK,
                    err))
        return false;
    const bm_view turned = bm_view_of(allocate(context, out.rows * n * (int64_t)sizeof(float), err), n, n);
    float *work = turned.data ? allocate(context, (work_floats + 1) * (int64_t)sizeof(float), err) : NULL;
    int *report = work ? (int *)(work + work_floats) : NULL;
    bool ok =
        work && transpose(q, out, turned, err) &&
        solver_ran(cusolverDnSpotrf(q->solver, CUBLAS_FILL_MODE_LOWER, n, turned.data, n, work, work_floats, report),
                   WORK, err) &&
        transpose(q, turned, out, err) && copy(context, BM_TO_HOST, &failed_at, report, sizeof failed_at, err);
    release(context, turned.data);
    release(context, work);
    *positive = !failed_at;
    return ok;
}

static bool apply(void *context, const bm_row_op *op, bm_error *err) {
    return ran(bm_launch_row_op(own_queue(context)->stream, op), "to run a kernel", err);
}

static bool round_band(void *context, int step, const struct bm_band *band, bm_error *err) {
    return ran(bm_launch_band_step(own_queue(context)->stream, step, band), "to run a kernel", err);
}

__attribute__((visibility("default"))) const bm_driver bitmill_driver = {.version = BITMILL_VERSION,
                                                                         .open = open_session,
                                                                         .close = close_session,
                                                                         .use_queue = use_queue,
                                                                         .finish = finish,
                                                                         .allocate = allocate,
                                                                         .release = release,
                                                                         .copy = copy,
                                                                         .pin = pin,
                                                                         .multiply = multiply,
                                                                         .add_gram = add_gram,
                                                                         .solve = solve,
                                                                         .cholesky = cholesky,
                                                                         .apply = apply,
                                                                         .round = round_band};
