/* One run of tuned rounding: what it is given, and what it will take. */
#pragma once

#include "engine/batch.h"
#include "engine/pass.h"
#include "mill/tuned_tiles.h"
#include "tune/gradients.h"

/* What a tied head is fed in the original model. */
typedef struct bm_head_inputs {
    float *hessian; /* [hidden][hidden], the caller's */
    int64_t tokens; /* 0 until it is filled */
    bm_dtype products;
} bm_head_inputs;

typedef struct bm_tuning_job {
    const bm_network *network;
    const bm_machine *machine;
    const bm_batch *text;
    const bm_effort *effort;
    bm_dtype products; /* as in bm_multiply_as: the operands of the products over all tokens */
    bm_tuned_tiles *tuned_tiles;
    bm_output *output;           /* records each finished layer, which is then not tuned again. NULL for a follower */
    bm_dtype gradient_products;  /* as `products`, for the backward pass, which serves every width */
    bm_head_inputs *head_inputs; /* kept from one job to the next on the same text; or NULL */
    const bm_network *teacher;   /* the model before it was pruned; NULL if it was not */
    const bm_file *gathered;     /* statistics from an earlier job, which a run that goes on may not have; or NULL */

    /* For training. */
    const bm_batch *held;
    const struct bm_statistics *statistics; /* that give the static scales */
    int64_t block_layers;                   /* 0 for as many as fit the memory */
} bm_tuning_job;

/* The matrix's grid if the job tunes it, and otherwise NULL. */
const bm_grid *bm_tuning_grid(const bm_tuning_job *job, const bm_operand *matrix);

/* The job's pass, with no loader, hook or simulation yet. */
bm_pass bm_tuning_pass(const bm_tuning_job *job);

/* Takes the backward pass, unless the job's file of gradients holds it. bm_gradients_close follows. */
bool bm_tuning_gradients(const bm_tuning_job *job, bm_gradients *gradients, bm_error *err);

static inline bool bm_has_tied_head(const bm_network *network) {
    return network->embedding->weight == network->head[0]->weight;
}

/* The tokens of each window from which such a head's inputs are taken, if there is no backward pass. */
int64_t bm_tied_head_length(const bm_batch *text);

/* What the journal counts once every matrix is rounded: the layers backward and forward, and the head. */
static inline int64_t bm_tuning_layers(const bm_tuning_job *job) {
    return (job->effort->gradients ? 2 : 1) * (int64_t)(job->network->stage_count - 2) + 1;
}

/* Gives one stream of a pass that has just begun other rows of the embedding, in slices as large as the head's. */
typedef bool bm_slice_filler(void *context, const bm_operand *slice, float *values, bm_error *err);
bool bm_embed_anew(const bm_pass *pass, int stream, bm_slice_filler *fill, void *context, bm_error *err);

typedef struct bm_tuning_cost {
    int64_t reserve; /* bytes of a workspace */
    int64_t outside; /* those of them that are not taken from it, so that its idle buffers must leave them room */
    bm_thread_needs expert; /* what the hook takes for each further expert that is rounded at once */
    int64_t file_bytes;     /* of its gradients, and of what it trains */
    int64_t kept_bytes;     /* of the layers' inputs, which the backward pass keeps until it ends */
} bm_tuning_cost;

/* From shapes alone: it needs only the text's sizes, and no output. */
bool bm_tuning_cost_of(const bm_tuning_job *job, bm_tuning_cost *cost, bm_error *err);
