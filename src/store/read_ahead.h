/* Hides a network's delay: given the stretches that a job will read, in about that order, threads fetch pieces of them
 * into a fixed set of slots, ahead of the readers. Any other read is still served, only more slowly. */
#pragma once

#include "store/place.h"

typedef struct bm_stretch {
    const bm_input *input;
    int64_t offset, bytes;
} bm_stretch;

typedef BM_LIST(bm_stretch) bm_stretches;

typedef struct bm_read_ahead bm_read_ahead;

typedef struct bm_read_ahead_shape {
    int64_t piece_bytes;
    int slots, slots_ahead; /* the others keep what has been reached, for slow readers and second readings */
    int fetchers;
} bm_read_ahead_shape;

enum { BM_LEAST_READ_AHEAD = 8 << 20, BM_MOST_READ_AHEAD = 288 << 20 };

/* The best use of `memory`, connections included, for this many reading threads. `kept` bytes of it, which come on top
 * of those bounds, go to holding data that is swept over and over. */
bm_read_ahead_shape bm_read_ahead_shape_for(int64_t memory, int64_t kept, int readers);

/* How far apart readers may be, in bytes, before the last of them loses its pieces. */
static inline int64_t bm_read_ahead_history(bm_read_ahead_shape shape) {
    return (shape.slots - shape.slots_ahead) * shape.piece_bytes;
}

/* The stretches are copied. Nothing is fetched before the first read, which may lie anywhere among them. */
bm_read_ahead *bm_read_ahead_new(const bm_stretch *stretches, size_t count, bm_read_ahead_shape shape, bm_error *err);

/* Waits for the fetches that have begun. */
void bm_read_ahead_free(bm_read_ahead *ahead);

/* From any number of threads. Once a fetch has failed, every read fails with its error. */
bool bm_read_ahead_read(bm_read_ahead *ahead, const bm_input *input, int64_t offset, void *data, int64_t bytes,
                        bm_error *err);
