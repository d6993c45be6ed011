/* How a self-describing container's tensors differ from the published ones: in the order of their rows or columns, in
 * shape, or by being cut in parts. The rules follow from the model's settings, so they are the same for a writer and a
 * reader, and all name tensors as the container does.
 *
 * Rows and shapes are the store's alone to know: above it, a tensor is as published. Columns and parts change which
 * weights share a block or a type, and so the plan applies them, and the source undoes them. */
#pragma once

#include "store/tensor.h"

enum { BM_MOST_CUTS = 2, BM_MOST_RUNS = 4 };

/* One size may be -1, for what the others leave. */
typedef struct bm_reshaping {
    int32_t rank; /* 0 for no change */
    int64_t sizes[4];
} bm_reshaping;

typedef struct bm_rearrangement {
    const char *tensors; /* a glob */
    bm_order rows, columns;
    bm_order columns_back; /* the inverse */
    bm_reshaping stored, published;

    /* If there are cuts, they take the tensor's place. Its rows are `repeats` times over all the runs of all cuts, and
     * a cut has every repeat of its first run, then of its second, and so on. */
    const char *leaf; /* of the whole tensor's name: see bm_cut_name */
    int32_t cut_count;
    int64_t repeats;
    bool foreign; /* only other writers store the whole, and a reader takes it as its cuts, which have one run each */
    struct bm_cut {
        const char *leaf;
        int64_t runs[BM_MOST_RUNS]; /* rows; 0 past the last */
    } cuts[BM_MOST_CUTS];
} bm_rearrangement;

typedef BM_LIST(bm_rearrangement) bm_rearrangements;

/* The first for this tensor, or NULL. */
const bm_rearrangement *bm_rearrangement_of(const bm_rearrangements *list, const char *tensor);

/* Gives a tensor its order of rows, and its `stored` shape, or else its published one. Fails if they do not fit it. */
bool bm_rearrange_tensor(const bm_rearrangements *list, bool stored, bm_tensor *tensor, bm_error *err);

/* Whether the order stays within `count` places, and a periodic one ends with them. */
bool bm_order_fits(const bm_order *order, int64_t count);

/* Moves each of a row's `count` values to its place. */
void bm_order_apply(const bm_order *order, const float *from, float *to, int64_t count);

typedef struct bm_cut_text {
    char text[BM_MAX_NAME_BYTES + 1];
} bm_cut_text;

/* "blk.3.<leaf>.weight", beside "blk.3.attn_q.weight". */
bm_cut_text bm_cut_name(const char *beside, const char *leaf);

/* The rows of one cut, or with -1 of all. */
int64_t bm_cut_rows(const bm_rearrangement *rule, int cut);

/* Where a cut's row lies in the whole. */
int64_t bm_cut_source_row(const bm_rearrangement *rule, int cut, int64_t row);

/* The most rows that lie together wherever they are cut. */
int64_t bm_cut_grain(const bm_rearrangement *rule);
