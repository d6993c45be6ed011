/* An operation: arithmetic without a matrix of weights, which makes one activation from earlier ones. Each is one row,
 * defined in ops/ beside its loops. */
#pragma once

#include "kernels/kernels.h"
#include "matrix/algebra.h"

enum { BM_STEP_INPUTS = 6, BM_STEP_CONSTANTS = 4 };

struct bm_step;

/* What an operation is given: consecutive tokens of one sequence. */
typedef struct bm_op_args {
    bm_view in[BM_STEP_INPUTS]; /* an input with history starts at position 0, and the others at `start` */
    bm_view out;
    int64_t start;
    const int32_t *ids;
    int64_t part;
    const void *settings;
    const float *constants[BM_STEP_CONSTANTS];
    float *state; /* this part's: zero at position 0, and kept from one span to the next */
    float *scratch;
    const bm_kernels *kernels;
    int64_t capacity; /* the positions of the pass's cache, if it has one */
} bm_op_args;

/* How one step's work is cut up, and the floats that each task needs. */
typedef struct bm_op_needs {
    int64_t parts; /* independent tasks in a whole sequence, such as heads; 0 if each token is independent */
    int64_t state; /* what each part carries along a sequence */
    int64_t scratch, scratch_per_position;

    /* Going backward. Parts may share an input, as heads share keys, so they run in turn in one task, unless they are
     * said to fall into this many equal runs that share none. */
    int64_t separate_runs;
    int64_t backward_scratch, backward_scratch_per_position; /* beyond the above */
} bm_op_needs;

/* What an output holds. The last two are places, written as floats, and have no derivative. */
typedef enum bm_op_output { BM_NUMBERS, BM_PICKS, BM_CHOSEN_EXPERTS } bm_op_output;

typedef struct bm_op {
    const char *name;
    void (*forward)(const bm_op_args *span);
    bm_op_needs (*needs)(const struct bm_step *step); /* NULL if it needs nothing */
    unsigned history;                                 /* bit i: it looks back at earlier tokens of input i */
    unsigned discrete_inputs;                         /* bit i: input i holds places */
    bm_op_output output;

    /* Given the loss's gradient with respect to the output, adds that with respect to each input to `of_inputs`, which
     * lie as `span->in` do. Those of absent and discrete inputs are empty, and two may be the same. `span->out` holds
     * the output, and there is no `state`: with parts or a history, the span is a whole sequence. NULL only if the
     * output is not BM_NUMBERS. */
    void (*backward)(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]);

    /* For a hasty cache of so many positions: may give a copy of the step another operation and other needs. Or NULL.
     */
    void (*hasten)(struct bm_step *step, int64_t capacity);
} bm_op;

extern const bm_op BM_OP_NORM, BM_OP_COPY_RUNS, BM_OP_JOIN, BM_OP_SUM, BM_OP_PRODUCT, BM_OP_SCALE, BM_OP_GATE,
    BM_OP_GLU, BM_OP_ROTATE, BM_OP_ATTEND, BM_OP_POOL_TOKENS, BM_OP_PICK_POOLS, BM_OP_CONVOLVE, BM_OP_DELTA_RULE,
    BM_OP_SCAN, BM_OP_SCORE_EXPERTS, BM_OP_CHOOSE_EXPERTS, BM_OP_CHOOSE_BY_BLOCK, BM_OP_LOOK_UP_EXPERTS,
    BM_OP_SHARE_EXPERTS, BM_OP_WEIGH_STREAMS, BM_OP_READ_STREAMS, BM_OP_WRITE_STREAMS, BM_OP_TANH, BM_OP_XIELU,
    BM_OP_SPARSIFY, BM_OP_MATCH_SIZE, BM_OP_MIX, BM_OP_CHANNEL_SCAN, BM_OP_FIND_RIVALS, BM_OP_SHARE_AMONG_RIVALS,
    BM_OP_SUM_IDLE_SHARES;

/* All of those, ended by NULL. */
extern const bm_op *const BM_OPS[];

/* logits = cap tanh(logits / cap), unless `cap` is 0. */
void bm_soft_cap(bm_view logits, float cap);

/* Its derivative, where it gave `capped`. */
static inline float bm_soft_cap_slope(float capped, float cap) {
    return 1 - capped / cap * (capped / cap);
}
