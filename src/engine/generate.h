/* Making text, with a cache of the tokens so far. Weights stay in memory as far as there is room. */
#pragma once

#include "base/machine.h"
#include "engine/network.h"
#include "text/corpus.h"
#include "text/prompts.h"

/* Appends to `tokens`, which is not empty, the likeliest continuation: `most` tokens, or fewer and then one of `stops`.
 * A diffusion model fills a block at a time, its surest mask first. It runs as runtimes would serve it. */
bool bm_continue(const bm_network *network, const bm_machine *machine, bm_tokens *tokens, int64_t most,
                 const bm_tokens *stops, bm_error *err);

typedef struct bm_sampling {
    int64_t count, length; /* of windows */
    bool exact;            /* the products are F32, and not those of matrix/int8.h */
} bm_sampling;

/* Fails, asking for --text, unless the model can write the windows at a useful speed: all weights must fit in
 * memory, and a diffusion model cannot. The memory that it advises also covers later work of `afterwards` bytes. */
bool bm_check_sampling(const bm_network *network, const bm_machine *machine, bm_sampling sampling, int64_t afterwards,
                       bm_error *err);

/* The tokens of one sample of calibration text. */
int64_t bm_sample_length(int64_t window);

/* Has the model write calibration text: windows made of short samples at temperature 1, each from one random token that
 * `tokenizer` (which may be NULL) does not call special. If there are `prompts`, every other sample answers those
 * instead. Fails where bm_check_sampling does. */
bool bm_sample_windows(const bm_network *network, const bm_machine *machine, const bm_tokenizer *tokenizer,
                       const bm_prompts *prompts, bm_sampling sampling, bm_windows *windows, bm_error *err);
