/* A backward pass, a stage at a time. Only each stage's input is kept from the forward pass. Going back, the stage is
 * run again with every activation retained, and its steps are taken in reverse. Discrete choices are held fixed.
 * CONTRIBUTING.md says what an operation supplies. */
#pragma once

#include "engine/pass.h"

/* Holds the stages' inputs between the way forward and the way back. `get` fills a tape that is open. */
typedef struct bm_keeper {
    void *context;
    bool (*put)(void *context, int32_t stage, const bm_tape *input, bm_error *err);
    bool (*get)(void *context, int32_t stage, const bm_tape *input, bm_error *err);
} bm_keeper;

/* The width of what enters a stage, or with `stage_count` the head. */
int64_t bm_stage_input_width(const bm_network *network, int32_t stage);

/* The caller fills `pass` as for a forward pass with one stream and no cache, and zeroes the rest. Its hook's
 * `gradient` sees every matrix, and its filler rows are shown to experts only on the way back. */
typedef struct bm_backward {
    bm_pass pass;
    bm_keeper keeper; /* the caller may set one, which then serves in place of `inputs` */
    bm_tape *inputs;  /* [stage] */
    int32_t stage;    /* stages below this one are still to be taken back */
    bm_tape gradient; /* of the loss, with respect to the input of `stage`. The caller opens it, once begun */
} bm_backward;

/* The reserve that it takes, the forward pass's and bm_head_gradient's included. Only `pass`'s sizes are read. */
int64_t bm_backward_bytes(const bm_network *network, const bm_machine *machine, const bm_pass *pass);

/* Runs the first `stages` forward, and leaves their output in `pass.state`. Each layer counts as one unit of progress.
 * If `pass.state` is open already, it starts from that, at `pass.stage`. bm_backward_end follows, whatever happens. */
bool bm_backward_begin(bm_backward *backward, int32_t stages, bm_error *err);

/* Takes `gradient` back through one stage. */
bool bm_backward_run_stage(bm_backward *backward, bm_error *err);
void bm_backward_end(bm_backward *backward);

/* Its work, on tapes of the caller's. It may close `input`, and replaces `gradient` by that of the input. */
bool bm_stage_backward(bm_pass *pass, int32_t number, bm_tape *input, bm_tape *gradient, bm_error *err);
