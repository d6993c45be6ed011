/* How much each matrix's rounding moves a model's output, from the gradients of one backward pass. An error E in a
 * matrix with inputs x and gradients g costs half the mean square of Σ gᵀ E x, and rows err independently, so a sample
 * of rows is rounded and stands for all. docs/reference/allocators.md gives the method. */
#pragma once

#include "engine/batch.h"
#include "engine/pass.h"
#include "plan/methods.h"
#include "rounding/gptq.h"

/* The KL that affine4-g64 causes in a weight: rounded plainly, and as the job will. */
typedef struct bm_price {
    double plain, own;
} bm_price;

/* The caller fills the first part and zeroes the rest. bm_pricer_end follows. */
typedef struct bm_pricer {
    bm_loader *loader;
    const bm_batch *text;
    bm_method method; /* BM_NEAREST, BM_WEIGHTED or BM_TUNED */
    bm_price *prices; /* by weight; it adds to them */

    bm_tuner *tuner; /* of the latest inputs, which are these in this layer */
    const bm_tape *inputs;
    int32_t layer;
    bm_price *of_experts; /* by linear, while a step's experts are priced */
} bm_pricer;

/* What it takes beside a backward pass, and how much of that is not from the workspace. */
int64_t bm_pricer_bytes(const bm_network *network, const bm_machine *machine, int64_t tokens, bm_method method,
                        int64_t *outside);

/* What each further expert takes that is priced at the same time. */
int64_t bm_pricer_expert_bytes(const bm_network *network, int64_t tokens);

/* The head, from the final states and the labels that bm_head_gradient drew. Each slice is one unit of progress. */
bool bm_price_head(bm_pricer *pricer, const bm_tape *states, const int32_t *labels, bm_error *err);

/* For each gradient that the pass shows, of several experts at once too; and after a step's experts. */
bool bm_price_matrix(bm_pricer *pricer, const bm_gradient *gradient, bm_error *err);
bool bm_price_experts(bm_pricer *pricer, const bm_step *step, bm_team *team, bm_error *err);

/* The embedding, from the gradient of the first stage's input. */
bool bm_price_embedding(bm_pricer *pricer, const bm_tape *gradient, bm_error *err);

void bm_pricer_end(bm_pricer *pricer);

/* Fills `plain` and `own`, by weight, with -1 where the pass does not tell. The experts of a stack share its figure
 * equally. */
bool bm_prices_to_sensitivities(const bm_source *source, const bm_price *prices, double *plain, double *own,
                                bm_error *err);
