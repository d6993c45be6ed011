/* What blocks are written with. The first failure is remembered and later calls give harmless values, so a block reads
 * straight through and the builder is checked once. */
#pragma once

#include "base/sizes.h"
#include "engine/network.h"

typedef struct bm_builder {
    bm_network *network;
    bm_stage *stage;
    const bm_json *config; /* the language model's, with its architecture's defaults filled in */
    unsigned traits;       /* of its architecture */
    int32_t layer;         /* -1 beside the layers */
    char scope[128];       /* what precedes the names of tensors: "self_attn." */
    bool *used;            /* for each of the source's weights */
    bool failed;
    bm_error *err;
} bm_builder;

/* Fails unless `holds`, and gives whether the builder is still sound. */
bool bm_insist(bm_builder *b, bool holds, const char *format, ...) BM_PRINTF(3);

/* Fails for a sound model that asks for something that bitmill lacks. */
void bm_refuse(bm_builder *b, const char *key, const char *value);

/* ---- config.json. A key or a tensor's name may list spellings: "o_proj|dense". ---- */

const bm_json *bm_setting(const bm_builder *b, const char *key);
int64_t bm_size(bm_builder *b, const char *key);                       /* must be there, and at least 1 */
int64_t bm_size_or(bm_builder *b, const char *key, int64_t otherwise); /* may be 0 */
float bm_real_or(bm_builder *b, const char *key, double otherwise);
bool bm_flag_or(bm_builder *b, const char *key, bool otherwise);
const char *bm_word(bm_builder *b, const char *key);       /* NULL if the key is absent */
const char *bm_layer_word(bm_builder *b, const char *key); /* likewise, from a list with one for each layer */

/* ---- Tensors, named within the scope and without ".weight" ---- */

/* Narrows the scope, and gives what bm_leave needs to restore it. */
size_t bm_enter(bm_builder *b, const char *name);
void bm_leave(bm_builder *b, size_t outer);

bool bm_has(const bm_builder *b, const char *name);
int64_t bm_rows_of(bm_builder *b, const char *name);

/* A small tensor of any shape. NULL after a failure. */
bm_operand *bm_constant(bm_builder *b, const char *name, int64_t floats);

/* The same for a tensor that was found by other means. `cols` is 0 where only the number of elements matters. */
bm_operand *bm_operand_of(bm_builder *b, const bm_weight *weight, bm_matrix matrix, int64_t rows, int64_t cols);

/* ---- Steps ---- */

/* Appends a step with an output of this width. `settings` are copied. */
bm_value bm_emit(bm_builder *b, bm_step step, int64_t width, const void *settings, size_t settings_size);

/* W x, and the bias if the module has one. */
bm_value bm_project(bm_builder *b, bm_value x, const char *name, int64_t rows);

/* The same, added to the residual stream `onto` under the model's multiplier, unless that is absent. */
bm_value bm_project_onto(bm_builder *b, bm_value onto, bm_value x, const char *name);

/* The product with one of `groups` equal blocks of a matrix's rows. */
bm_value bm_project_group(bm_builder *b, bm_value x, const char *name, int64_t rows, int64_t group, int64_t groups);

/* What a sublayer's output is multiplied by on joining `onto`. */
float bm_residual_gain(bm_builder *b, bm_value onto);

/* Says that a runtime caches this value, as BM_CACHED_KEYS or BM_CACHED_VALUES. */
void bm_mark_cached(bm_builder *b, bm_value value, unsigned as);
