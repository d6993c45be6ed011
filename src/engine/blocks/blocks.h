/* The blocks that family files name. A block is a recipe of operations, and has no arithmetic of its own. */
#pragma once

#include "engine/ops/ops.h"

/* The arithmetic of one kind of sublayer. */
typedef struct bm_block {
    const char *name;
    const bm_setting *settings; /* the members of a struct of `settings_size` bytes */
    size_t settings_size;

    /* The block's function of `x`, added to `onto` unless that is absent. */
    bm_value (*build)(bm_builder *b, const void *settings, bm_value x, bm_value onto);
} bm_block;

extern const bm_block BM_GROUPED_ATTENTION, BM_LATENT_ATTENTION, BM_COMPRESSED_ATTENTION;
extern const bm_block BM_GATED_DELTA_NET, BM_KIMI_DELTA_ATTENTION, BM_MAMBA2, BM_SHORT_CONVOLUTION;
extern const bm_block BM_MLP, BM_EXPERTS;
