/* Evidence that rounding ruined a matrix. Scales have a limited range, so a huge weight can be clipped or can turn the
 * rest to zeros, and so can a tiny matrix. A fixed sample of each matrix is decoded again, which costs next to nothing.
 */
#pragma once

#include "scheme/tile.h"

enum { BM_SAMPLE_ROWS = 16, BM_SAMPLE_COLS = 256 };

/* What was seen of some rows of one matrix. Zero-initialise. */
typedef struct bm_erasure {
    int64_t rows;
    float peak;        /* their largest magnitude */
    float faint_peaks; /* the sum of the peaks of the sampled rows that `faint` counts */
    int16_t sampled;
    int16_t lost, faint; /* sampled rows that rounding lost: those of ordinary size, and those of tiny weights */
} bm_erasure;

/* The source's values in those rows of a tile that belong to the sample. */
typedef struct bm_sample {
    bool routed; /* the matrix is a routed expert's; set by the owner */
    int count;
    int64_t rows[BM_SAMPLE_ROWS]; /* within the tile */
    float values[BM_SAMPLE_ROWS][BM_SAMPLE_COLS];
} bm_sample;

/* Whether any of `count` rows from `first`, in a matrix of `height` rows, belongs to the sample. */
bool bm_sample_meets(int64_t height, int64_t first, int64_t count);

/* Before rounding. `weights` are [tile rows][cols], and the tile starts at row `first` of the matrix. */
void bm_sample_take(bm_sample *sample, bm_weights weights, int64_t height, int64_t first, const bm_tile *tile);

/* After rounding: adds what became of the sample to `seen`. `scratch` has room for a row. */
void bm_sample_compare(const bm_sample *sample, const bm_kernels *kernels, const bm_tile *tile, float *scratch,
                       bm_erasure *seen);

void bm_erasure_add(bm_erasure *sum, const bm_erasure *part);

/* Whether half of the matrix or more is lost. Trained matrices have dead rows, far smaller than the others, whose loss
 * does not count. */
bool bm_is_erased(const bm_erasure *seen);
