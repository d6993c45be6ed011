/* What a back end supplies. The CPU's is in cpu.c. Any other is a shared library, libbitmill-NAME.so, that exports one
 * bm_driver as `bitmill_driver`; it is built with the library, and the two agree on nothing across releases.
 *
 * An address from `allocate` is the device's: the caller may add to it, and never reads or writes through it.
 *
 * Work is queued, so a failure may be reported by a later call. A queue keeps its order, and has one thread at a time.
 * What a thread has queued, allocating and releasing included, is in no order with another's until it has finished. */
#pragma once

#include "device/rows.h"

struct bm_band;

typedef enum bm_direction { BM_TO_DEVICE, BM_TO_HOST } bm_direction;

typedef struct bm_device_facts {
    char name[256];
    int64_t memory; /* bytes that are free for us */
    int queues;     /* at least 1, and at most the threads that it was opened for */
} bm_device_facts;

typedef struct bm_driver {
    const char *version; /* BITMILL_VERSION */
    bool (*open)(void **session, int threads, bm_device_facts *facts, bm_error *err);
    void (*close)(void *session);

    /* The calling thread's work goes to this queue from now on. The thread that opened the session has number 0. */
    bool (*use_queue)(void *session, int number, bm_error *err);
    bool (*finish)(void *session, bm_error *err); /* waits until its queue is empty */

    void *(*allocate)(void *session, int64_t bytes, bm_error *err);
    void (*release)(void *session, void *address);

    /* It also finishes. */
    bool (*copy)(void *session, bm_direction direction, void *to, const void *from, int64_t bytes, bm_error *err);

    /* Says that a buffer of the host's will be copied often, or with 0 bytes that it is about to be freed. */
    void (*pin)(void *session, void *buffer, int64_t bytes);

    /* As in matrix/algebra.h. With `whole`, the Gram matrix gets its upper triangle too; without, that is spoiled. */
    bool (*multiply)(void *session, bm_dtype type, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                     bm_error *err);
    bool (*add_gram)(void *session, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err);
    bool (*solve)(void *session, bm_view triangle, bm_view out, bm_error *err);
    bool (*cholesky)(void *session, bm_view out, bool *positive, bm_error *err); /* may hold a copy of `out` */

    bool (*apply)(void *session, const bm_row_op *op, bm_error *err);

    /* Runs a bm_band_step (rounding/band.h) for each row. */
    bool (*round)(void *session, int step, const struct bm_band *band, bm_error *err);
} bm_driver;
