/* A back end that computes with the CPU's, in memory that its caller cannot touch: its addresses have a bit set that no
 * real one has. It aborts on an address of the host's where its own is due, and on memory left at the end.
 *
 * SEALED_MEMORY is its size in bytes. SEALED_FAIL=N makes its Nth fallible call fail, and SEALED_WRONG=multiply or
 * round spoils that operation. On closing, it writes "calls most_bytes_held" to the file SEALED_REPORT. */
#include "base/sizes.h"
#include "base/text.h"
#include "device/device.h"
#include "rounding/band_cpu.h"

#include <stdio.h>
#include <stdlib.h>

#define SEAL ((uintptr_t)1 << 52)
enum { HEADER = 64 };

static struct {
    bm_device cpu;
    int64_t calls, held, most_held, memory;
} sealed;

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

static bool open_session(void **session, bm_device_facts *facts, bm_error *err) {
    *session = NULL;
    sealed.cpu = bm_cpu_device(NULL, &BM_PORTABLE);
    *facts = (bm_device_facts){"sealed device", sealed.memory = setting("SEALED_MEMORY", 4 * BM_GIB)};
    return works(err) && bm_algebra_load(err);
}

static void close_session(void *session) {
    (void)session;
    const char *path = getenv("SEALED_REPORT");
    FILE *report = path ? fopen(path, "w") : NULL;
    if (report) {
        fprintf(report, "%lld %lld", (long long)sealed.calls, (long long)sealed.most_held);
        fclose(report);
    }
    if (sealed.held)
        abort();
}

/* Filled with NaN, so that what is read before it is written shows. */
static void *allocate(void *session, int64_t bytes, bm_error *err) {
    if (!works(err) || (sealed.held + bytes > sealed.memory && !bm_fail(err, BITMILL_ERROR_MEMORY, "the GPU is full")))
        return NULL;
    char *block = sealed.cpu.driver->allocate(session, HEADER + bytes, err);
    if (!block)
        return NULL;
    memcpy(block, &bytes, sizeof bytes);
    sealed.held += bytes;
    sealed.most_held = bm_max(sealed.most_held, sealed.held);
    return flip(memset(block + HEADER, 0xFF, (size_t)bytes), false);
}

static void release(void *session, void *address) {
    char *block = (char *)unsealed(address) - HEADER;
    int64_t bytes = 0;
    memcpy(&bytes, block, sizeof bytes);
    sealed.held -= bytes;
    sealed.cpu.driver->release(session, block);
}

static bool copy(void *session, bm_direction direction, void *to, const void *from, int64_t bytes, bm_error *err) {
    return works(err) && sealed.cpu.driver->copy(session, direction, direction == BM_TO_DEVICE ? unsealed(to) : to,
                                                 direction == BM_TO_HOST ? unsealed(from) : from, bytes, err);
}

static void pin(void *session, void *buffer, int64_t bytes) {
    (void)session, (void)bytes;
    flip(buffer, false);
}

/* Its products are in F32, whatever is allowed. */
static bool multiply(void *session, bm_dtype type, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                     bm_error *err) {
    (void)type;
    alpha *= bm_equal(getenv("SEALED_WRONG"), "multiply") ? 1.01f : 1;
    return works(err) &&
           sealed.cpu.driver->multiply(session, BM_F32, alpha, opened(a), opened(b), beta, opened(out), err);
}

static bool add_gram(void *session, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err) {
    (void)type;
    return works(err) && sealed.cpu.driver->add_gram(session, BM_F32, opened(x), whole, opened(out), err);
}

static bool solve(void *session, bm_view triangle, bm_view out, bm_error *err) {
    return works(err) && sealed.cpu.driver->solve(session, opened(triangle), opened(out), err);
}

static bool cholesky(void *session, bm_view out, bool *positive, bm_error *err) {
    return works(err) && sealed.cpu.driver->cholesky(session, opened(out), positive, err);
}

static bool apply(void *session, const bm_row_op *op, bm_error *err) {
    bm_row_op own = *op;
    own.kernels = sealed.cpu.kernels;
    own.out = opened(op->out);
    own.a = opened(op->a);
    own.b = opened(op->b);
    own.factors = unsealed(op->factors);
    own.places = unsealed(op->places);
    own.columns = unsealed(op->columns);
    return works(err) && sealed.cpu.driver->apply(session, &own, err);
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
        bm_band_run_on_cpu((bm_band_step)step, &own);
    return works(err);
}

__attribute__((visibility("default")))
const bm_driver bitmill_driver = {BITMILL_VERSION, open_session, close_session, allocate, release, copy,      pin,
                                  multiply,        add_gram,     solve,         cholesky, apply,   round_band};
