/* The operations that blocks are made of. Each function appends steps to the builder's stage and gives their result. */
#pragma once

#include "engine/builder.h"
#include "model/settings.h"

#include <math.h>

static inline float bm_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static inline float bm_softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

/* ---- Token by token ---- */

/* Over each run of `width` floats. With no `name` there is no weight. */
typedef struct bm_norm {
    const char *name;
    int64_t width;
    float epsilon;
    bool from_one;
    bool centred;  /* a LayerNorm, with a bias */
    bool grouped;  /* each run has weights of its own */
    bool unbiased; /* it is centred, and has no bias */
} bm_norm;

bm_value bm_normalise(bm_builder *b, bm_value x, bm_norm norm);

/* A norm in the model's usual style. */
bm_norm bm_usual_norm(const bm_builder *b, const char *name, int64_t width);

/* The same, applied to all of `x`. With no `name`, it gives `x`. */
bm_value bm_normed(bm_builder *b, bm_value x, const char *name);

/* `count` runs of `width` floats, `stride` apart, from `first`. */
bm_value bm_slices(bm_builder *b, bm_value x, int64_t first, int64_t width, int64_t stride, int64_t count);
bm_value bm_slice(bm_builder *b, bm_value x, int64_t first, int64_t width);
bm_value bm_join(bm_builder *b, bm_value left, bm_value right); /* `left` may be absent */

/* `copies` of factor · x, side by side. */
bm_value bm_scaled(bm_builder *b, bm_value x, float factor, int64_t copies);
bm_value bm_scaled_by(bm_builder *b, bm_value x, const char *name, int64_t floats); /* a tensor of 1 or x.width */
bm_value bm_sum(bm_builder *b, bm_value x, bm_value y);
bm_value bm_times(bm_builder *b, bm_value x, bm_value y);

/* `x` added to the residual stream `onto` under the model's scale, unless that is absent. */
bm_value bm_added_onto(bm_builder *b, bm_value onto, bm_value x);

/* x · sigmoid(gate), where a narrower gate covers a run of x with each of its values. */
bm_value bm_gated(bm_builder *b, bm_value x, bm_value gates);

#define BM_SWIGLU ((bm_glu){.limit = INFINITY, .sharpness = 1})

bm_value bm_activated(bm_builder *b, bm_value gates, bm_value up, bm_glu glu);

bm_value bm_tanh(bm_builder *b, bm_value x);

/* xIELU (Huang and Schlag, 2024). Its four tensors are under the scope `name`. */
bm_value bm_xielu(bm_builder *b, bm_value x, const char *name);

/* By how much each of a token's values passes the point below which `share` of a like normal distribution lies, or 0.
 */
bm_value bm_sparsify(bm_builder *b, bm_value x, double share);

/* `x`, brought to the root mean square of `like`. Its own mean square counts as at least `least`. */
bm_value bm_match_size(bm_builder *b, bm_value x, bm_value like, float least);

/* `x` is m runs of `width` floats, and `weights` are [n][m]: gives n runs, each a weighted sum of those. */
bm_value bm_mix(bm_builder *b, bm_value x, bm_value weights, int64_t width);

/* ---- Rotary positions ---- */

/* The members of config.json's "rope_scaling", whose names are the same for every family. An absent number is 0. */
typedef struct bm_rope_scaling {
    const char *rope_type, *type; /* one thing, under its name and its older name */
    double factor, original_max_position_embeddings;
    double attention_factor;                             /* NAN if absent */
    double low_freq_factor, high_freq_factor;            /* llama3 */
    double beta_fast, beta_slow, mscale, mscale_all_dim; /* yarn */
    bool truncate;
    const bm_json *short_factor;  /* longrope */
    double partial_rotary_factor; /* proportional */
} bm_rope_scaling;

/* By its present name; NULL if the config gives none. */
const char *bm_rope_type(const bm_rope_scaling *scaling);

typedef struct bm_rope_settings {
    double theta;  /* NAN where the group is absent, and nothing is turned */
    double share;  /* of a head that is turned, for blocks that have no width of their own for that */
    int64_t width; /* if not 0, so many floats are, whatever the share */
    bool adjacent; /* pairs are neighbours, not half the width apart */
    bm_rope_scaling scaling;
    double length, original_length; /* of texts after scaling and before; the latter overrules the scaling's own */
    double alpha;                   /* if not 0, NTK scaling by it takes the place of `scaling` */
    double magnitude;               /* if not 0, it overrules that of a scaling */
} bm_rope_settings;

extern const bm_setting BM_ROPE_SETTINGS[];

typedef struct bm_rope {
    const float *frequencies; /* [width / 2], in radians a position */
    float magnitude;
    float softmax_factor; /* what YaRN asks of latent attention's logits */
    int64_t width;        /* 0 for none */
    bool adjacent;
    bool last; /* it turns the end of each head, not the start */
    bool backwards;
    int64_t delay; /* subtracted from the position */
} bm_rope;

/* Turns `width` floats of each head. */
bm_rope bm_rope_of(bm_builder *b, const bm_rope_settings *settings, int64_t width);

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
    int64_t chunk;  /* tokens see back to the start of their run of so many; 0 for no such runs */
    int64_t block;  /* tokens see to the end of their block; 0 for only the past */
    int64_t pool;   /* tokens in an entry or a picked pool */
    float scale;
    float cap; /* see bm_soft_cap */
} bm_attention;

/* One over the root of a head's width. */
float bm_usual_scale(int64_t head_width);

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

/* ---- Linear attention's parts ---- */

typedef struct bm_convolution {
    int64_t taps;
    bool bias;
    bool plain; /* no SiLU follows */
} bm_convolution;

/* A causal convolution on each channel, then SiLU. The tensor `name` is [channels][taps]. */
bm_value bm_convolve(bm_builder *b, bm_value x, const char *name, bm_convolution convolution);

typedef struct bm_recurrence {
    bm_value queries, keys; /* [key_heads][key_width] */
    bm_value values;        /* [heads][value_width] */
    bm_value forget;        /* [heads], or [heads][key_width] where the state decays by channel */
    bm_value beta;          /* [heads] */
    int64_t heads, key_heads, key_width, value_width;
    float least_log_decay; /* 0 for no bound */
} bm_recurrence;

/* The gated delta rule. The two names are of A_log and dt_bias. */
bm_value bm_recur(bm_builder *b, const bm_recurrence *recurrence, const char *log_rate, const char *forget_bias);

/* ---- State-space models ---- */

typedef struct bm_state_space {
    bm_value values;        /* x: [heads][head_width] */
    bm_value keys, queries; /* B and C: [groups][state_width] */
    bm_value steps;         /* dt: [heads] */
    int64_t heads, head_width, groups, state_width;
    float least_step;
} bm_state_space;

/* Mamba-2's selective scan. The three names are of A_log, dt_bias and D. */
bm_value bm_state_space_scan(bm_builder *b, const bm_state_space *model, const char *log_rate, const char *step_bias,
                             const char *skip);

/* Mamba-1's, in which every channel is a head, with a step of its own and a rate for each float of its state. `steps`
 * have their bias already. */
bm_value bm_channel_scan(bm_builder *b, const bm_state_space *model, const char *log_rate, const char *skip);

/* ---- Routing ---- */

typedef struct bm_routing {
    bm_value choices, shares; /* a float for each chosen expert */
    bm_value input_scale;     /* if present, the one chosen expert's input is multiplied by it, and the share is 1 */
    bm_value idle_share;      /* if present, the sum of the shares of experts that give back their input */
} bm_routing;

typedef struct bm_router_settings {
    const char *matrix;
    bool bias; /* on the logits */
    int scoring;
    int64_t chosen;              /* experts for each token */
    const char *choice_bias;     /* added to the scores to choose experts, but not to their shares */
    const char *table;           /* [vocabulary][chosen]: each token's experts, in place of the best scores */
    int64_t groups, kept_groups; /* DeepSeek-V3: only the best groups of experts stand */
    int64_t group_scores;        /* a group is judged by the sum of so many of its best scores */
    int64_t capacity;            /* LLaDA2.2: only a shortlist of this many stands, for each block of tokens */
    bool normalised;             /* the chosen scores are made to sum to 1 */
    double scale;
    const char *expert_scales; /* [experts]: each share is multiplied by its expert's */
    const char *norm;          /* the matrix reads its input under this norm, and over the root of its width */
    bool scales_input;         /* see bm_routing */
    int64_t idle;              /* LongCat: so many more experts, after the others, give back their input */
    double margin; /* PhiMoE: shares come from the logits that are within twice this part of each choice's; or NAN */
} bm_router_settings;

extern const bm_setting BM_ROUTER_SETTINGS[];

bm_routing bm_route(bm_builder *b, const bm_router_settings *settings, bm_value x, int64_t experts);

/* ---- Hyper-connections: the residual is several streams side by side ---- */

typedef struct bm_stream_settings {
    int64_t count; /* 0 for a plain residual */
    int64_t iterations;
    double epsilon;
    const char *head; /* the stem of the tensors that merge them after the last layer; NULL for their mean */
} bm_stream_settings;

extern const bm_setting BM_STREAM_SETTINGS[];

/* The weights with which a sublayer reads the streams, writes to them and mixes them. Its tensors are named `stem` and
 * then "fn", "base" and "scale". */
bm_value bm_hyper_weights(bm_builder *b, const bm_stream_settings *settings, bm_value streams, const char *stem,
                          bool read_only);

/* Without weights, the mean. */
bm_value bm_hyper_read(bm_builder *b, bm_value streams, bm_value weights);
bm_value bm_hyper_write(bm_builder *b, bm_value streams, bm_value weights, bm_value output);
