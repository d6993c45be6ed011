/* The stages' inputs, which a backward pass needs on its way back, kept beside its file of gradients. A killed pass
 * then goes on without running forward again. */
#pragma once

#include "engine/backward.h"
#include "output/stash.h"

/* Zero-initialised means closed. */
typedef struct bm_kept_inputs {
    bm_stash stash;
    const char *path;
    bm_arena arena;
} bm_kept_inputs;

int64_t bm_kept_inputs_bytes(const bm_network *network, int64_t tokens);

/* Becomes the keeper of a pass that is not begun and will run `stages` forward, and brings it as far as an earlier run
 * came. On a disk without room for them and `beside` more bytes, it leaves the pass alone. */
bool bm_kept_inputs_open(bm_kept_inputs *kept, const char *gradients_path, bm_digest key, int64_t beside,
                         bm_backward *backward, int32_t stages, bm_error *err);

/* Once the pass is over, whether or not this run opened them. */
bool bm_kept_inputs_remove(bm_kept_inputs *kept, const char *gradients_path, bm_error *err);

void bm_kept_inputs_close(bm_kept_inputs *kept);
