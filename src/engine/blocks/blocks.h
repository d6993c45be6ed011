/* The blocks that architectures combine. Each function appends steps to the builder's stage and gives their result. */
#pragma once

#include "engine/builder.h"

/* What config.json leaves to the model's code. */
enum {
    BM_HEAD_NORMS = 1 << 0,          /* an RMSNorm on each head's query and key */
    BM_NORMS_FROM_ONE = 1 << 1,      /* norm weights are offsets from 1 */
    BM_FUSED_QKV = 1 << 2,           /* one matrix: all queries, all keys, all values */
    BM_GATE_IN_QUERY = 1 << 3,       /* each head's query is followed by the gate of its output */
    BM_OUTPUT_GATE = 1 << 4,         /* a matrix of its own gates the heads' output */
    BM_SINKS = 1 << 5,               /* each head has a logit that attends to nothing */
    BM_ROPE_ONLY_IN_WINDOW = 1 << 6, /* layers that see everything have no positions */
    BM_INDEXER = 1 << 7,             /* latent attention sees only the pools of tokens that an indexer picks */
    BM_CHOICE_BIAS = 1 << 8,         /* a bias steers the choice of experts, but not their shares */
    BM_SHARED_EXPERT_GATE = 1 << 9,
    BM_WINDOWED = 1 << 10, /* sliding_window counts without use_sliding_window */
    BM_DIFFUSION = 1 << 11 /* tokens see their whole block, and logits are for their own position */
};

/* ---- Sublayers: the block's function of `x`, added to `onto` unless that is absent ---- */

typedef bm_value bm_sublayer(bm_builder *b, bm_value x, bm_value onto);

bm_sublayer bm_grouped_attention;    /* Llama's */
bm_sublayer bm_latent_attention;     /* DeepSeek-V2's MLA */
bm_sublayer bm_compressed_attention; /* DeepSeek-V4's */
bm_sublayer bm_kimi_delta_attention;
bm_sublayer bm_gated_delta_net;
bm_sublayer bm_feed_forward; /* dense, or a mixture of experts, as the layer's tensors show */

/* ---- Token by token ---- */

/* Over each run of `width` floats. With no `name` there is no weight. */
typedef struct bm_norm {
    const char *name;
    int64_t width;
    float epsilon;
    bool from_one;
    bool centred; /* a LayerNorm, with a bias */
} bm_norm;

bm_value bm_normalise(bm_builder *b, bm_value x, bm_norm norm);

/* The model's usual norm, with its epsilon. */
bm_norm bm_usual_norm(bm_builder *b, const char *name, int64_t width);
bm_value bm_rms_norm(bm_builder *b, bm_value x, const char *name);

/* `count` runs of `width` floats, `stride` apart, from `first`. */
bm_value bm_slices(bm_builder *b, bm_value x, int64_t first, int64_t width, int64_t stride, int64_t count);
bm_value bm_slice(bm_builder *b, bm_value x, int64_t first, int64_t width);
bm_value bm_join(bm_builder *b, bm_value left, bm_value right); /* `left` may be absent */

/* `copies` of factor · x, side by side. */
bm_value bm_scaled(bm_builder *b, bm_value x, float factor, int64_t copies);
bm_value bm_sum(bm_builder *b, bm_value x, bm_value y);

/* x · sigmoid(gate), where a narrower gate covers a run of x with each of its values. */
bm_value bm_gated(bm_builder *b, bm_value x, bm_value gates);
bm_value bm_glu_of(bm_builder *b, bm_value gates, bm_value up, bm_glu glu);

/* ---- Rotary positions ---- */

typedef struct bm_rope {
    const float *frequencies; /* [width / 2], in radians a position */
    float magnitude;
    float softmax_factor; /* what YaRN asks of latent attention's logits */
    int64_t width;        /* 0 for none */
    bool adjacent;        /* pairs are neighbours, not half the width apart */
    bool last;            /* it turns the end of each head, not the start */
    bool backwards;
    int64_t delay; /* subtracted from the position */
} bm_rope;

/* Under config.json's scaling, and its base unless `theta` is given. */
bm_rope bm_rope_scaled(bm_builder *b, int64_t width, double theta);
bm_rope bm_rope_plain(bm_builder *b, int64_t width);

/* The share of a head that config.json wants turned. */
int64_t bm_rope_width(bm_builder *b, int64_t head_width);

bm_value bm_rotate(bm_builder *b, bm_value x, int64_t head_width, bm_rope rope);

/* ---- Softmax attention ---- */

typedef struct bm_attention {
    bm_value queries, keys;
    bm_value values;      /* if absent, the last `value_width` floats of each head of `keys` */
    bm_value shared_keys; /* if present, the end of every head's key */
    bm_value entries;     /* if present, more keys that are their own values: see bm_pool_tokens */
    bm_value picks; /* if present, the only entries that a token sees; without entries, the only pools of tokens */
    const bm_operand *sinks;
    int64_t heads, key_heads, value_width;
    int64_t window; /* how many tokens each sees, itself included; 0 for all */
    int64_t block;  /* tokens see to the end of their block; 0 for only the past */
    int64_t pool;   /* tokens in an entry or a picked pool */
    float scale;
} bm_attention;

bm_value bm_attend(bm_builder *b, bm_attention attention);

/* ---- Sparse attention's parts ---- */

/* Averages each `pool` tokens' values under the softmax of their gates, channel by channel. The entry stands in the row
 * of the pool's last token, and other rows are zero. With `overlap`, values and gates are twice as wide: an entry takes
 * the second half from its own tokens and the first from those of the pool before. */
bm_value bm_pool_tokens(bm_builder *b, bm_value values, bm_value gates, const char *position_bias, int64_t pool,
                        bool overlap);

/* The first `count` entries among such rows. */
static inline bm_view bm_pooled_entries(bm_view rows, int64_t pool, int64_t count) {
    return (bm_view){bm_view_at(rows, pool - 1, 0), count, rows.cols, rows.stride * pool, false};
}

/* For each token, the `count` finished pools with the largest Σ weight · relu(query · entry) over heads; -1 for none.
 */
bm_value bm_pick_pools(bm_builder *b, bm_value queries, bm_value weights, bm_value entries, int64_t pool,
                       int64_t count);

/* ---- Routing ---- */

typedef struct bm_routing {
    bm_value choices, shares; /* a float for each chosen expert */
} bm_routing;

bm_routing bm_route(bm_builder *b, bm_value x, int64_t experts);

/* ---- Hyper-connections: the residual is several streams side by side ---- */

/* The weights with which a sublayer reads the streams, writes to them and mixes them. `name` is "hc_attn" or such. */
bm_value bm_hyper_weights(bm_builder *b, bm_value streams, const char *name, bool read_only);

/* Without weights, the mean. */
bm_value bm_hyper_read(bm_builder *b, bm_value streams, bm_value weights);
bm_value bm_hyper_write(bm_builder *b, bm_value streams, bm_value weights, bm_value output);
