/* Which blocks each type of model is made of. */
#pragma once

#include "engine/blocks/blocks.h"

typedef enum bm_residual {
    BM_PRE_NORM,     /* x + f(norm(x)) */
    BM_SANDWICH,     /* x + norm(f(norm(x))) */
    BM_HYPER_MEAN,   /* hyper-connections, whose streams end in their mean */
    BM_HYPER_LEARNED /* the same, ending in a learned sum */
} bm_residual;

/* A sublayer, and the name under which its tensors stand in a layer. */
typedef struct bm_named_block {
    bm_sublayer *build;
    const char *scope;
} bm_named_block;

typedef struct bm_architecture {
    const char *types; /* values of model_type, separated by spaces; the first is its name */
    bm_named_block attention;
    const char *feed_forward;
    unsigned traits;
    bm_residual residual;
    bm_named_block linear_attention; /* for the layers that have an A_log under its name */
    const char *defaults;            /* JSON members: what the model's code assumes where config.json is silent */
} bm_architecture;

/* NULL if there is none for this type. */
const bm_architecture *bm_architecture_for(const char *type);

/* Whether this key of config.json counts only for the architectures whose defaults have it. */
bool bm_is_own_key(const char *key);

/* Appends their names, with commas between. */
void bm_architecture_list(bm_text *out);

/* The three kinds of stage. Each gives its output. */
bm_value bm_build_entry(bm_builder *b, const bm_architecture *architecture, bm_value embedded);
bm_value bm_build_layer(bm_builder *b, const bm_architecture *architecture, bm_value residual);
bm_value bm_build_exit(bm_builder *b, const bm_architecture *architecture, bm_value residual);
