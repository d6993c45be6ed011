/* A model's forward pass as data: stages of steps, each step making one activation from earlier ones. It is built from
 * headers alone, so every shape is checked, and the memory known, before a weight is read. pass.h runs it. */
#pragma once

#include "engine/operation.h"
#include "matrix/vector.h"
#include "source/source.h"

/* Numbers that a step reads from the checkpoint, seen as [rows][cols]. */
typedef struct bm_operand {
    const bm_weight *weight;
    bm_matrix matrix; /* the same elements, perhaps in another shape */
    int64_t rows, cols;
    int64_t first_row; /* within the module's matrix, of which a grouped projection or the head uses a part at a time */
    int32_t expert;    /* -1 unless it is a routed expert's */
    int32_t bound;     /* if not 0, the values are places below this */
    int64_t id;        /* counts the network's operands */
} bm_operand;

/* An activation: `width` floats a token. Zero-initialised, it is absent. */
typedef struct bm_value {
    int32_t id; /* BM_STAGE_INPUT, or one more for each step of its stage */
    int64_t width;
} bm_value;

enum { BM_STAGE_INPUT = 1, BM_LONGEST_SEQUENCE = 1 << 24 };

typedef struct bm_linear {
    const bm_operand *matrix, *bias; /* the bias may be NULL */
} bm_linear;

typedef enum bm_step_kind {
    BM_STEP_COMPUTE, /* an operation */
    BM_STEP_LINEAR,  /* out = onto + gain (W x + bias) */
    BM_STEP_EXPERTS, /* out = onto + gain Σ share · expert(x), over those of a token's choices that it has */
    BM_STEP_LOOK_UP  /* out = some columns of each token's row of a table */
} bm_step_kind;

/* The inputs of products and experts. `onto` may be absent. */
enum { BM_IN_X, BM_IN_ONTO, BM_IN_CHOICES, BM_IN_SHARES };

/* What a runtime would keep of a step's output in its KV cache. */
enum { BM_CACHED_KEYS = 1, BM_CACHED_VALUES = 2 };

typedef struct bm_step {
    bm_step_kind kind;
    bm_value in[BM_STEP_INPUTS], out;
    unsigned last_reader; /* bit i: no later step reads input i, and it is none of this step's earlier inputs */
    unsigned cached;

    const bm_op *op; /* NULL for the other kinds */
    bm_op_needs needs;
    const void *settings;
    const bm_operand *constants[BM_STEP_CONSTANTS]; /* each may be NULL */

    const bm_linear *linears; /* one, or [experts][bm_step_projections]: gate, up and down, or only the last two */
    int32_t experts;
    float gain;
    bm_glu glu; /* experts have no gate if it is `squared` */

    const bm_operand *table; /* never loaded whole. A token beyond its rows takes the first */
    int64_t first_column;
} bm_step;

static inline bool bm_step_chooses_experts(const bm_step *step) {
    return step->op && step->op->output == BM_CHOSEN_EXPERTS;
}

/* How many of `linears` differ in more than their expert. */
static inline int bm_step_projections(const bm_step *step) {
    return step->kind == BM_STEP_EXPERTS ? BM_PROJECTION_COUNT - step->glu.squared : step->kind == BM_STEP_LINEAR;
}

static inline const bm_linear *bm_expert_linears(const bm_step *step, int32_t expert) {
    return step->linears + (int64_t)expert * bm_step_projections(step);
}

static inline const bm_linear *bm_expert_down(const bm_step *step, int32_t expert) {
    return bm_expert_linears(step, expert + 1) - 1;
}

/* Its output is its last step's, or its input if it has none. Between two layers that is the residual, and behind it
 * whatever later layers borrow (carry.h). */
typedef struct bm_stage {
    int32_t layer; /* -1 for the first stage and the last, which lead from the embedding and to the head */
    BM_LIST(bm_step) steps;
} bm_stage;

typedef struct bm_network {
    const bm_source *source;
    bm_stage *stages;
    int32_t stage_count;
    const bm_operand *embedding;
    const bm_operand **head; /* in slices of the vocabulary */
    int64_t head_slices;
    const bm_operand *head_bias; /* or NULL */
    float logit_scale;
    float logit_cap; /* see bm_soft_cap */
    int64_t vocabulary, hidden;
    int64_t residual_width; /* `hidden`, for each of its streams */
    int64_t widest_state;   /* the most floats that a token takes from one stage to the next */
    int64_t longest;        /* the most positions for which its position encoding is fixed */
    int64_t block;          /* a diffusion model's block of tokens; 0 for one that predicts the next token */
    int64_t operand_count;
    int64_t floats;        /* in all operands but the embedding and tables */
    int64_t active_floats; /* in the matrices that one token meets, the head aside */
    bm_arena arena;
} bm_network;

/* Borrows the source. Fails if a tensor is missing or misshapen, or if the model holds one that the pass would ignore.
 */
bm_network *bm_network_build(const bm_source *source, bm_error *err);
void bm_network_free(bm_network *network);

/* Fills each step's `last_reader`, once the stage is whole. */
void bm_stage_mark_last_readers(bm_stage *stage);

static inline int64_t bm_operand_floats(const bm_operand *operand) {
    return operand ? operand->rows * operand->cols : 0;
}
