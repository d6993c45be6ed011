/* A checkpoint's tensors paired with its source's, however either stores them, and compared within the memory cap. */
#pragma once

#include "base/machine.h"
#include "check/difference.h"
#include "source/source.h"

/* One matrix, or any other tensor, that both have. */
typedef struct bm_pair {
    const bm_weight *weight, *source;
    int32_t index; /* in the model's stack */
    bm_difference difference;
} bm_pair;

/* Set the first three and zero the rest. Release with free(list.items). */
typedef struct bm_pairs {
    const bm_source *model, *source;
    bool will_shift; /* the runtime adds 1 to the model's norms once more */
    BM_LIST(bm_pair) list;
    int64_t elements, worker_bytes;
} bm_pairs;

/* The weight in `other` that holds the matrix `index` of `weight`, however either stores experts; or NULL. */
const bm_weight *bm_counterpart(const bm_source *other, const bm_weight *weight, int32_t index, bm_matrix *matrix);

/* Pairs those of a model's weight's matrices that the source has too. If one has another shape there, it stops, and
 * gives the source's in `misfit`, which otherwise has no rows. */
bool bm_pairs_add(bm_pairs *pairs, const bm_weight *weight, bm_matrix *misfit, bm_error *err);

/* Decodes both sides, and fills each pair's difference, allowing for smoothing. */
bool bm_pairs_compare(bm_pairs *pairs, const bm_machine *machine, bm_error *err);

/* One pair, as bm_compare_matrices. */
bool bm_pair_compare(const bm_pairs *pairs, const bm_pair *pair, bm_comparer *comparer, const bm_smoothing *smoothing,
                     bm_observer *observer, bm_difference *difference, bm_error *err);

/* About what each thread takes to compare this matrix with a checkpoint made from it. */
int64_t bm_pair_bytes(const bm_matrix *source);
