/* A forward pass, a stage at a time: every token goes through one step before any goes through the next, so each weight
 * is read once, and only one matrix is in memory.
 *
 * A pass may carry several streams of the same tokens. They differ by what a hook does to the matrices that each meets:
 * tuned rounding leaves stream 0 as it is and rounds them for stream 1, and a probe disturbs some for each stream. */
#pragma once

#include "engine/loader.h"
#include "engine/simulation.h"
#include "engine/tape.h"

enum { BM_MAX_STREAMS = 16 };

/* One matrix about to meet its inputs. Arrays have an item for each stream. */
typedef struct bm_product {
    const bm_operand *matrix;
    const float *bias;   /* or NULL */
    const bm_tape *in;   /* [rows][matrix.cols]; an expert's may have no rows */
    bool same_inputs;    /* as the product before had */
    const bm_step *step; /* that it belongs to */

    /* A routed expert's; otherwise NULL. Rows from `routed[stream]` on are filler rows, whose share is 0. */
    const int32_t *const *tokens; /* each row's token */
    const float *const *shares;
    const int64_t *routed;
    int worker; /* the thread that runs the expert, which no other expert has meanwhile; otherwise 0 */

    /* If step.gain · share · (W x + bias) is to be added to the token's row of a running sum, that sum; otherwise NULL.
     * A plain product has added the streams before the current one already. An expert finds the sums as they were
     * before its wave, and `outputs` has W x + bias of its routed rows in those streams. */
    const bm_tape *sums, *outputs;
    const int32_t *company; /* [routed[0]]: how many of the wave's experts the row's token meets, in stream 0 */
} bm_product;

/* A step's routed experts, about to run or done. */
typedef struct bm_mixture {
    const bm_step *step;
    const bm_tape *in;     /* their inputs in each stream: every token's */
    const int64_t *routed; /* [experts]: the tokens of each, in stream 0 */
} bm_mixture;

/* In a backward pass, the loss's gradient with respect to a product W x. */
typedef struct bm_gradient {
    const bm_step *step;
    const bm_operand *matrix; /* NULL for the sum of a step's experts, which is shown before them */
    const bm_tape *rows;      /* [tokens][matrix.rows], to be multiplied by step.gain and by any share */

    /* As in bm_product. A filler row is what it would be, had the token chosen this expert. */
    const int32_t *tokens;
    const float *shares;
    int64_t routed;

    const bm_tape *in; /* x, [tokens][matrix.cols]; for the sum, the inputs of all the step's experts */

    const int32_t *choices; /* [routed]: the place of each of an expert's rows in [tokens][chosen] */
} bm_gradient;

/* Any function may be NULL. */
typedef struct bm_hook {
    void *context;

    /* Called for each stream in turn, with the source's values. For any stream but 0, it may change them. */
    bool (*product)(void *context, const bm_product *product, int stream, float *values, bm_error *err);

    /* After each step, with its output in each stream. */
    bool (*output)(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err);

    /* Going backward, for each matrix that the loss depends on. */
    bool (*gradient)(void *context, const bm_gradient *gradient, bm_error *err);

    /* After a routed expert's down projection in stream 0, with what it gave for each row, before any share. */
    bool (*expert_output)(void *context, const bm_product *product, const bm_tape *out, bm_error *err);

    /* Likewise for each operation, with its output and the gradient of that. */
    bool (*operation_gradient)(void *context, const bm_step *step, const bm_tape *out, const bm_tape *of_out,
                               bm_error *err);

    /* Around a step's experts going forward, and after them going backward. */
    bool (*before_experts)(void *context, const bm_mixture *mixture, bm_error *err);
    bool (*after_experts)(void *context, const bm_mixture *mixture, bm_error *err);
    bool (*after_expert_gradients)(void *context, const bm_mixture *mixture, bm_error *err);

    /* Whether `product`, `gradient` and `expert_output` may be called for several experts at once, and what they then
     * need for each. Otherwise they see the experts one by one, in order. */
    bool at_once;
    bm_thread_needs needs;

    /* Where ranks share the pass. `receive` takes what followers post for their experts. The others spare the leader
     * tapes that `output` and `gradient` would not read; `product` finds its `sums` closed in stream 0. */
    bm_receiver *receive;
    bool (*wants_output)(void *context, const bm_step *step);
    bool ignores_inputs;
} bm_hook;

/* The subjects of letters. */
enum {
    BM_LETTER_STATISTIC, /* bytes at an offset within a tensor, which is the item */
    BM_LETTER_CURVATURE, /* bytes at an offset within its file */
    BM_LETTER_TILE       /* that of the item among the step's linears */
};

/* What a pass with one stream remembers of earlier tokens, so that the next can go on from them. */
typedef struct bm_cache {
    float *memory;    /* bm_cache_floats of them */
    int64_t capacity; /* positions in each sequence */
    int64_t position; /* of the next pass's first token; the caller moves it on */
    bool hasty;       /* keys and values are kept in BF16. It needs a CPU that matrix/int8.h runs on */
} bm_cache;

int64_t bm_cache_floats(const bm_network *network, int64_t sequences, const bm_cache *cache);

/* The caller fills the first part and zeroes the rest. */
typedef struct bm_pass {
    bm_loader *loader;
    const int32_t *ids; /* [sequences][length], each below the vocabulary */
    int64_t sequences, length;
    int streams;         /* 0 means 1 */
    bool one_routing;    /* all streams take the experts that stream 0 chooses, so that their rows pair up */
    bool in_waves;       /* the hook reads `sums`, so even one thread takes experts a wave at a time: see waves.h */
    int64_t filler_rows; /* an expert with fewer tokens than this is also shown others, which it does not affect */
    bm_hook hook;
    bm_cache *cache;                 /* or NULL */
    const bm_simulation *simulation; /* or NULL. The last stream follows it, and hooks see what it has quantized */
    bm_team *team;                   /* the ranks that share its stages, or NULL: see sharing.h */

    int32_t stage;                 /* the next to run */
    bm_tape state[BM_MAX_STREAMS]; /* its input; in the end, the head's. The caller may change them between stages */
    int64_t cache_used;
    bool retains;                 /* no activation is closed or overwritten by its last reader */
    struct bm_stage_share *share; /* not NULL if this is one rank's windows of such a pass */
} bm_pass;

/* The reserve that a pass and a reading of its head take, the loader's included. Only `pass`'s sizes, its simulation
 * and its cache's capacity and haste are read. */
int64_t bm_pass_bytes(const bm_network *network, const bm_machine *machine, const bm_pass *pass);

/* Fails, saying why, if the network cannot run sequences of this length. */
bool bm_pass_check_length(const bm_network *network, int64_t length, bm_error *err);

/* Embeds the tokens, in every stream. bm_pass_end follows, whatever happens. */
bool bm_pass_begin(bm_pass *pass, bm_error *err);
bool bm_pass_run_stage(bm_pass *pass, bm_error *err);

static inline bool bm_pass_done(const bm_pass *pass) {
    return pass->stage == pass->loader->network->stage_count;
}

/* Quantizes in place the last of `tapes`, which has one for each stream. `how` may be NULL, to leave it. */
bool bm_pass_coarsen(const bm_pass *pass, const bm_coarsening *how, const bm_tape *tapes, bm_error *err);

/* The same for a matrix's inputs, if the simulation quantizes them. */
static inline bool bm_pass_coarsen_inputs(const bm_pass *pass, const bm_operand *matrix, const bm_tape *in,
                                          bm_error *err) {
    return bm_pass_coarsen(pass, bm_simulated_inputs(pass->simulation, matrix), in, err);
}

/* Begins, and runs all stages. Each layer counts as one unit of progress unless there is a cache. */
bool bm_pass_run(bm_pass *pass, bm_error *err);
void bm_pass_end(bm_pass *pass);
