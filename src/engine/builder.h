/* What blocks are written with. The first failure is remembered and later calls give harmless values, so a block reads
 * straight through and the builder is checked once. */
#pragma once

#include "base/sizes.h"
#include "engine/cache_parts.h"
#include "engine/network.h"
#include "engine/routers.h"

/* How a checkpoint's tensors can differ from those that its config implies. */
typedef enum bm_mismatch {
    BM_TENSOR_MISSING,
    BM_EXPERT_MISSING,
    BM_TENSOR_MISSHAPEN,
    BM_TENSOR_STRAY,
    BM_PREFIX_UNKNOWN
} bm_mismatch;

/* `predicate` completes a sentence about the tensor: "is missing". */
typedef void bm_mismatch_listener(void *context, bm_mismatch kind, const char *tensor, const char *predicate);

/* The model's usual norm. */
typedef struct bm_norm_style {
    double epsilon;
    bool from_one; /* weights are stored as offsets from 1 */
    bool centred;  /* a LayerNorm, with a bias, where the default is an RMSNorm */
    bool unbiased; /* that LayerNorm has no bias */
} bm_norm_style;

typedef struct bm_builder {
    bm_network *network;
    bm_stage *stage;
    bm_norm_style norm;
    float residual_scale; /* of each sublayer's output */
    int32_t layer;        /* -1 beside the layers */
    char scope[512];      /* what precedes the names of tensors: "self_attn." */
    struct bm_carry *carry;
    bool *used; /* for each of the source's weights */

    /* With a listener, a mismatch is no failure: building goes on, to find them all, and the network cannot be run. */
    bm_mismatch_listener *listener;
    void *context;
    bool *strays; /* NULL, or for each of the source's weights: set if it has no place */

    bm_cache_parts *cache_parts; /* NULL, or where bm_hold appends */
    bm_routers *routers;         /* NULL, or where bm_route does */

    bool failed;
    bm_error *err;
} bm_builder;

/* Each fails unless `holds`, and gives whether the builder is still sound. This one blames the config. */
bool bm_insist(bm_builder *b, bool holds, const char *format, ...) BM_PRINTF(3);

/* This one is for the result of a call that fills `b->err` itself, without naming the model. */
bool bm_proceed(bm_builder *b, bool holds);

void bm_report_mismatch(bm_builder *b, bm_mismatch kind, const char *tensor, const char *format, ...) BM_PRINTF(4);

/* Zeroed, and owned by the network. NULL after a failure. */
void *bm_builder_allocate(bm_builder *b, int64_t count, size_t item_size);

/* ---- Tensors, named within the scope and without ".weight". A name may list spellings: "o_proj|dense". ---- */

/* Narrows the scope, unless `name` is NULL, and gives what bm_leave needs to restore it. */
size_t bm_enter(bm_builder *b, const char *name);
void bm_leave(bm_builder *b, size_t outer);

/* Each spelling of `name`, with `suffix` after it. */
bm_name bm_suffixed(const char *name, const char *suffix);

/* The whole name that a tensor of the current scope would have, under its first spelling. */
bm_name bm_full_name(const bm_builder *b, const char *name);

/* NULL if there is none. */
const bm_weight *bm_find_weight(const bm_builder *b, const char *name);

/* Whether `matrix`, a view of `weight`, is [rows, cols]; if not, that is a mismatch. Either way, the weight counts as
 * used. `cols` is 0 where only the number of elements matters. */
bool bm_fits(bm_builder *b, const bm_weight *weight, bm_matrix matrix, int64_t rows, int64_t cols);

/* A small tensor of any shape. NULL after a failure, with a listener, and for a NULL name. */
bm_operand *bm_constant(bm_builder *b, const char *name, int64_t floats);

/* The same for a tensor that was found by other means. */
bm_operand *bm_operand_of(bm_builder *b, const bm_weight *weight, bm_matrix matrix, int64_t rows, int64_t cols);

/* Lets a checkpoint hold this tensor and its bias, though nothing reads them. */
void bm_pass_over(bm_builder *b, const char *name);

/* ---- Steps ---- */

/* Appends a step with an output of this width. `settings` are copied. */
bm_value bm_emit(bm_builder *b, bm_step step, int64_t width, const void *settings, size_t settings_size);

/* W x; and W x + "<name>.bias" if `bias`. */
bm_value bm_project(bm_builder *b, bm_value x, const char *name, int64_t rows);
bm_value bm_project_biased(bm_builder *b, bm_value x, const char *name, int64_t rows, bool bias);

/* The same, added to the residual stream `onto` under the model's scale, unless that is absent. */
bm_value bm_project_onto(bm_builder *b, bm_value onto, bm_value x, const char *name, bool bias);

/* The product with one of `groups` equal blocks of a matrix's rows. The whole matrix has been found to fit. */
bm_value bm_project_group(bm_builder *b, bm_value x, const bm_weight *weight, int64_t group, int64_t groups);

/* `width` columns, from `first`, of each token's row in a table that has been found to fit. */
bm_value bm_look_up(bm_builder *b, const bm_weight *table, int64_t first, int64_t width);

/* The matrix `name` if it is [rows, cols], and otherwise NULL and a mismatch. */
const bm_weight *bm_expect_matrix(bm_builder *b, const char *name, int64_t rows, int64_t cols);

/* What a sublayer's output is multiplied by on joining `onto`. */
static inline float bm_residual_gain(const bm_builder *b, bm_value onto) {
    return onto.id ? b->residual_scale : 1;
}

/* Says that a runtime caches this value, as BM_CACHED_KEYS or BM_CACHED_VALUES. */
void bm_mark_cached(bm_builder *b, bm_value value, unsigned as);

/* Says what a runtime must hold in memory for this sublayer, which is what --context counts. Convolutions, recurrences
 * and pools say so themselves; a block says it of the keys and values that it makes. */
void bm_hold(bm_builder *b, bm_cache_part part);
