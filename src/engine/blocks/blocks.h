/* The blocks that family files name. A block is a recipe of operations, and has no arithmetic of its own. */
#pragma once

#include "engine/carry.h"
#include "engine/ops/ops.h"

/* The arithmetic of one kind of sublayer. */
typedef struct bm_block {
    const char *name;
    const bm_setting *settings; /* the members of a struct of `settings_size` bytes */
    size_t settings_size;

    /* The block's function of `x`, added to `onto` unless that is absent. */
    bm_value (*build)(bm_builder *b, const void *settings, bm_value x, bm_value onto);
    bool lends; /* it makes something that a later layer may borrow */
} bm_block;

extern const bm_block BM_GROUPED_ATTENTION, BM_LATENT_ATTENTION, BM_COMPRESSED_ATTENTION;
extern const bm_block BM_GATED_DELTA_NET, BM_KIMI_DELTA_ATTENTION, BM_MAMBA, BM_MAMBA2, BM_SHORT_CONVOLUTION;
extern const bm_block BM_MLP, BM_EXPERTS, BM_LAUREL;

/* See bm_glu. */
typedef struct bm_glu_settings {
    int activation;
    double limit;     /* 0 for none */
    bool limit_after; /* it caps the activated gate */
    double sharpness, shift;
} bm_glu_settings;

extern const bm_setting BM_GLU_SETTINGS[];

/* For an MLP with a gate. */
bm_glu bm_glu_for(bm_builder *b, const bm_glu_settings *settings);
