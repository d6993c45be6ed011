/* A back end that computes with the CPU's, in memory that its caller cannot touch: its addresses have a bit set that no
 * real one has. It aborts on an address of the host's where its own is due, and on memory left at the end.
 * Work waits in its queue for as long as it may, so a thread that takes another's results too early finds none.
 *
 * SEALED_MEMORY is its size in bytes. SEALED_FAIL=N makes its Nth fallible call fail, and SEALED_WRONG=multiply or
 * round spoils that operation. On closing, it writes "calls most_bytes_held queues_used" to the file SEALED_REPORT. */
#include "base/sizes.h"
#include "base/text.h"
#include "device/device.h"
#include "rounding/band_cpu.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define SEAL ((uintptr_t)1 << 52)
enum { HEADER = 64, MOST_QUEUES = 4, MOST_WAITING = 1024 };

/* A call with its addresses unsealed. Each kind reads its own members. */
typedef struct work {
    enum { RELEASE, MULTIPLY, ADD_GRAM, SOLVE, APPLY, ROUND } kind;
    void *block;
    bm_row_op op; /* for products too: views, alpha and beta */
    bool whole;
    bm_band_step step;
    bm_band band;
} work;

typedef struct {
    work waiting[MOST_WAITING];
    int count;
    bool used;
} queue;

static struct {
    bm_device cpu;
    _Atomic int64_t calls, held, most_held;
    int64_t memory;
    queue queues[MOST_QUEUES];
} sealed;

static _Thread_local int own_number;

static int64_t setting(const char *name, int64_t otherwise) {
    const char *value = getenv(name);
    return value ? strtoll(value, NULL, 10) : otherwise;
}

static void *flip(const void *address, bool is_sealed) {
    if (address && ((uintptr_t)address & SEAL) != (is_sealed ? SEAL : 0))
        abort();
    return address ? (void *)((uintptr_t)address ^ SEAL) : NULL; // NOLINT(performance-no-int-to-ptr)
}

static void *unsealed(const void *address) {
    return flip(address, true);
}

static bm_view opened(bm_view view) {
    view.data = unsealed(view.data);
    return view;
}

static bool works(bm_error *err) {
    return ++sealed.calls != setting("SEALED_FAIL", 0) || bm_fail(err, BITMILL_ERROR_IO, "the GPU failed on purpose");
}

/* Its products are in F32, whatever is allowed. */
static bool carry_out(const work *w, bm_error *err) {
    const bm_driver *cpu = sealed.cpu.driver;
    const bm_row_op *op = &w->op;
    switch (w->kind) {
    case RELEASE:
        cpu->release(NULL, w->block);
        return true;
    case MULTIPLY:
        return cpu->multiply(NULL, BM_F32, op->alpha, op->a, op->b, op->beta, op->out, err);
    case ADD_GRAM:
        return cpu->add_gram(NULL, BM_F32, op->a, w->whole, op->out, err);
    case SOLVE:
        return cpu->solve(NULL, op->a, op->out, err);
    case APPLY:
        return cpu->apply(NULL, op, err);
    case ROUND:
        bm_band_run_on_cpu(w->step, &w->band);
    }
    return true;
}

static void drain(queue *q) {
    bm_error err;
    for (int i = 0; i < q->count; i++)
        if (!carry_out(&q->waiting[i], &err))
            abort();
    q->count = 0;
}

static bool enqueue(work w) {
    queue *q = &sealed.queues[own_number];
    if (q->count == MOST_WAITING)
        drain(q);
    q->waiting[q->count++] = w;
    return q->used = true;
}

static bool open_session(void **session, int threads, bm_device_facts *facts, bm_error *err) {
    *session = NULL;
    sealed.cpu = bm_cpu_device(NULL, &BM_PORTABLE);
    sealed.memory = setting("SEALED_MEMORY", 4 * BM_GIB);
    *facts = (bm_device_facts){"sealed device", sealed.memory, (int)bm_min(threads, MOST_QUEUES)};
    return works(err) && bm_algebra_load(err);
}

static void close_session(void *session) {
    (void)session;
    int used = 0;
    drain(sealed.queues);
    for (const queue *q = sealed.queues; q < sealed.queues + MOST_QUEUES; used += q++->used)
        if (q->count || sealed.held)
            abort();
    const char *path = getenv("SEALED_REPORT");
    FILE *report = path ? fopen(path, "w") : NULL;
    if (report) {
        fprintf(report, "%lld %lld %d", (long long)sealed.calls, (long long)sealed.most_held, used);
        fclose(report);
    }
}

static bool use_queue(void *session, int number, bm_error *err) {
    (void)session;
    if (number >= MOST_QUEUES)
        abort();
    own_number = number;
    return works(err);
}

static bool finish(void *session, bm_error *err) {
    (void)session;
    drain(&sealed.queues[own_number]);
    return works(err);
}

/* Filled with NaN, so that what is read before it is written shows. */
static void *allocate(void *session, int64_t bytes, bm_error *err) {
    if (!works(err) || (sealed.held + bytes > sealed.memory && !bm_fail(err, BITMILL_ERROR_MEMORY, "the GPU is full")))
        return NULL;
    char *block = sealed.cpu.driver->allocate(session, HEADER + bytes, err);
    if (!block)
        return NULL;
    memcpy(block, &bytes, sizeof bytes);
    const int64_t held = atomic_fetch_add(&sealed.held, bytes) + bytes;
    sealed.most_held = bm_max(sealed.most_held, held);
    return flip(memset(block + HEADER, 0xFF, (size_t)bytes), false);
}

static void release(void *session, void *address) {
    (void)session;
    char *block = (char *)unsealed(address) - HEADER;
    int64_t bytes = 0;
    memcpy(&bytes, block, sizeof bytes);
    sealed.held -= bytes;
    enqueue((work){RELEASE, .block = block});
}

static bool copy(void *session, bm_direction direction, void *to, const void *from, int64_t bytes, bm_error *err) {
    return finish(session, err) &&
           sealed.cpu.driver->copy(session, direction, direction == BM_TO_DEVICE ? unsealed(to) : to,
                                   direction == BM_TO_HOST ? unsealed(from) : from, bytes, err);
}

static void pin(void *session, void *buffer, int64_t bytes) {
    (void)session, (void)bytes;
    flip(buffer, false);
}

static bool multiply(void *session, bm_dtype type, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                     bm_error *err) {
    (void)session, (void)type;
    alpha *= bm_equal(getenv("SEALED_WRONG"), "multiply") ? 1.01f : 1;
    return works(err) && enqueue((work){MULTIPLY, .op = {.out = opened(out), opened(a), opened(b), alpha, beta}});
}

static bool add_gram(void *session, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err) {
    (void)session, (void)type;
    return works(err) && enqueue((work){ADD_GRAM, .op = {.out = opened(out), opened(x)}, whole});
}

static bool solve(void *session, bm_view triangle, bm_view out, bm_error *err) {
    (void)session;
    return works(err) && enqueue((work){SOLVE, .op = {.out = opened(out), opened(triangle)}});
}

static bool cholesky(void *session, bm_view out, bool *positive, bm_error *err) {
    return finish(session, err) && sealed.cpu.driver->cholesky(session, opened(out), positive, err);
}

static bool apply(void *session, const bm_row_op *op, bm_error *err) {
    (void)session;
    bm_row_op own = *op;
    own.kernels = sealed.cpu.kernels;
    own.out = opened(op->out);
    own.a = opened(op->a);
    own.b = opened(op->b);
    own.factors = unsealed(op->factors);
    own.places = unsealed(op->places);
    own.columns = unsealed(op->columns);
    return works(err) && enqueue((work){APPLY, .op = own});
}

static bool round_band(void *session, int step, const bm_band *band, bm_error *err) {
    (void)session;
    bm_band own = *band;
    float **arrays[] = {&own.factors.hessian, &own.factors.feedback,
                        &own.factors.pivots,  &own.factors.bias_pushes,
                        &own.targets,         &own.levels,
                        &own.errors,          &own.scales,
                        &own.offsets,         &own.aims,
                        &own.pulls,           &own.level_pushes,
                        &own.scratch,         &own.super_scales,
                        &own.super_offsets};
    for (size_t i = 0; i < BM_COUNT(arrays); i++)
        *arrays[i] = unsealed(*arrays[i]);
    own.factors.order = unsealed(own.factors.order);
    own.codes = unsealed(own.codes);
    if (step != BM_BAND_DESCEND || !bm_equal(getenv("SEALED_WRONG"), "round"))
        enqueue((work){ROUND, .step = (bm_band_step)step, own});
    return works(err);
}

__attribute__((visibility("default"))) const bm_driver bitmill_driver = {
    BITMILL_VERSION, open_session, close_session, use_queue, finish, allocate,  release, copy, pin,
    multiply,        add_gram,     solve,         cholesky,  apply,  round_band};
