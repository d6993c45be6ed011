/* What a backward pass tells tuned rounding: how much each token matters to a matrix, and G, the curvature of the KL at
 * its outputs. It is kept in a file, whose layout follows from the model and the number of tokens:
 *
 *     two slots for the gradient between stages, [tokens][width] each, in which a killed pass finds its place;
 *     for each set of matrices with one input, [tokens] squared lengths of their gradients, summed;
 *     for each matrix, the lower triangles of the blocks of G, row by row. A layer's routed down projections share one;
 *     the same for each layer's output, which training calls F.
 *
 * All is F32 in the machine's order. What the loss does not depend on stays zero, which favours no token and no row. */
#pragma once

#include "engine/pass.h"
#include "rounding/two_sided.h"
#include "tune/effort.h"

/* Where a matrix's numbers lie, in floats; both 0 if it has none. */
typedef struct bm_curvature_place {
    int64_t squares, blocks;
} bm_curvature_place;

/* Zero-initialised, no matrix has any. */
typedef struct bm_curvature {
    const bm_effort *effort;
    int64_t tokens;
    int64_t slot_floats, floats; /* of one slot, and of the whole */
    bm_curvature_place *places;  /* by operand, and then by stage */
    int64_t operands;
    int64_t adding_floats; /* the most reserve that bm_curvature_add takes */
    int64_t choices;       /* the most floats in `chosen_squares`, which is not from the reserve */
    float *chosen_squares; /* [tokens][chosen], while a step's experts are added: each has places of its own there */

    /* The caller sets these before anything is read or written. */
    const bm_file *file;
    bm_workspace *space;
} bm_curvature;

/* Every matrix of a layer's body gets a place. bm_curvature_free follows, whatever happens. */
bool bm_curvature_lay_out(bm_curvature *curvature, const bm_network *network, const bm_effort *effort, int64_t tokens,
                          bm_error *err);
void bm_curvature_free(bm_curvature *curvature);

static inline bm_curvature_place bm_curvature_place_of(const bm_curvature *curvature, const bm_operand *matrix) {
    return curvature->places ? curvature->places[matrix->id] : (bm_curvature_place){0};
}

/* Whether this is a routed down projection, whose G is that of the sum of its layer's experts. */
bool bm_curvature_is_shared(const bm_step *step, const bm_operand *matrix);

/* The rows in each of a matrix's blocks but the last, and their turns. */
bm_row_cuts bm_curvature_cuts(const bm_effort *effort, const bm_step *step, const bm_operand *matrix);

/* ---- Writing ---- */

/* Forgets what an interrupted run has added for the stage. */
bool bm_curvature_clear(const bm_curvature *curvature, const bm_stage *stage, bm_error *err);

/* For a bm_hook's `gradient`, of several experts at once too, and for its `after_expert_gradients` and its
 * `receive`. `team` is the pass's. */
bool bm_curvature_add(bm_curvature *curvature, const bm_gradient *gradient, bm_error *err);
bool bm_curvature_end_experts(bm_curvature *curvature, const bm_step *step, bm_team *team, bm_error *err);
bool bm_curvature_receive(const bm_curvature *curvature, const bm_letter *letter, const void *data, bm_error *err);

/* The same with the gradient of a layer's output. */
bool bm_curvature_add_output(const bm_curvature *curvature, int32_t stage, const bm_tape *gradient, bm_error *err);

/* Writes an open tape to slot 0 or 1, or fills it from there. */
bool bm_curvature_save(const bm_curvature *curvature, int slot, const bm_tape *gradient, bm_error *err);
bool bm_curvature_restore(const bm_curvature *curvature, int slot, const bm_tape *gradient, bm_error *err);

/* ---- Reading, for a matrix that has a place ---- */

/* Gives each follower, in a scratch file, what the leader has for this step's experts in place of any other's. */
bool bm_curvature_share_experts(const bm_curvature *curvature, const bm_step *step, bm_team *team, bm_error *err);

/* Fills `emphases`, [tokens], with the root of how many times each token counts. It takes as many floats again. */
bool bm_curvature_emphases(const bm_curvature *curvature, const bm_operand *matrix, float *emphases, bm_error *err);

/* `tokens` is how many its G was taken from: the fewer, the less it is trusted. It takes one block's floats. */
bm_coupling *bm_curvature_coupling(const bm_curvature *curvature, const bm_step *step, const bm_operand *matrix,
                                   int64_t tokens, bm_error *err);

/* The curvature at a layer's output, damped. Zero-initialised means none. */
typedef struct bm_fisher {
    int64_t width, block;
    float *blocks; /* [width][block]: each lies in its own rows */
} bm_fisher;

/* It takes bm_fisher_floats from the workspace. bm_fisher_free follows, whatever happens. */
int64_t bm_fisher_floats(const bm_effort *effort, int64_t width);
bool bm_fisher_read(bm_fisher *fisher, const bm_curvature *curvature, int32_t stage, int64_t width, bm_error *err);
void bm_fisher_free(bm_fisher *fisher, bm_workspace *space);

/* out = errors F, in the host's memory. */
void bm_fisher_multiply(const bm_fisher *fisher, bm_pool *pool, bm_view errors, bm_view out);
