/* What libbitmill-mpi.so exports, as `bitmill_transport`. It is a library of its own, so that nothing else depends on
 * MPI. Every rank makes the same calls in the same order, each from one thread. Where one fails, MPI ends them all. */
#pragma once

#include <stdint.h>

enum { BM_LEADER = 0, BM_ALL_RANKS = -1 };

typedef struct bm_ranks {
    int own, count;
    int neighbours; /* those on this machine, itself included */
} bm_ranks;

typedef struct bm_transport {
    const char *version;
    bm_ranks (*start)(void);

    /* Makes each value the highest that any rank has. A rank sleeps while it waits for the others. */
    void (*highest)(int64_t *values, int count);

    /* Copies bytes from one rank to another, or to BM_ALL_RANKS. Any other ignores `data`. */
    void (*send)(int from, int to, void *data, int bytes);

    /* Sets each bit that any rank has set. */
    void (*merge)(void *data, int bytes);
} bm_transport;
