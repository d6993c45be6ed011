/* How one matrix differs from another of the same shape. */
#pragma once

#include "source/reader.h"

typedef struct bm_difference {
    double count, error_sum, error_squares, source_squares, product; /* sums; an error is the value less the source's */
    int64_t unequal, beyond_rounding; /* the second, by more than a cast to 16 bits explains */
    int64_t first_unequal;            /* an index into the matrix; -1 for none, as in the next two */
    int64_t erased_group;             /* where a group is all zeros, and the source's is far from it */
    int64_t wild_group;               /* where a group's error is larger than its weights */
} bm_difference;

double bm_relative_error(const bm_difference *difference);

/* How the source is changed before it is compared. Each may be NULL. */
typedef struct bm_smoothing {
    const float *columns; /* [cols]: what each is multiplied by */
    float *rows;          /* [rows]: gets the power of two that each is then divided by, to match the model's length */
} bm_smoothing;

/* One thread's readers and buffers. Set the readers and zero the rest. */
typedef struct bm_comparer {
    bm_reader *readers[2]; /* of the model, then of its source */
    bm_buffer values[2];
} bm_comparer;

/* `group` is the number of columns that share a scale, or 0 to judge no groups. `addend` is added to the model's.
 * `smoothing` is NULL the first time, and only that counts as progress. */
bool bm_compare_matrices(bm_comparer *comparer, const bm_matrix *model, const bm_matrix *source, int64_t group,
                         float addend, const bm_smoothing *smoothing, bm_observer *observer, bm_difference *difference,
                         bm_error *err);
void bm_comparer_free(bm_comparer *comparer);

/* The most that a comparer's own buffers hold for a matrix of this width. */
int64_t bm_comparer_bytes(int64_t cols);
