/* Grouped-query attention (Ainslie et al., 2023), with what later models added. */
#include "engine/blocks/blocks.h"

#include <math.h>

typedef struct {
    int64_t heads;
    int64_t key_heads;  /* 0: as many as `heads` */
    int64_t head_width; /* 0: the residual's width over `heads` */
    double scale;       /* of the logits; NAN: one over the root of `head_width` */
    double scale_width; /* if not 0, it stands for `head_width` in that */
    double cap;         /* see bm_soft_cap */
    int64_t window;     /* 0: every earlier token is seen */
    int64_t chunk;      /* see bm_attention */
    bm_rope_settings rope;
    const char *q, *k, *v;
    const char *fused; /* in their place, one matrix: all queries, all keys, all values */
    const char *output;
    bool bias, output_bias;
    const char *q_norm, *k_norm;      /* over each head */
    bool norm_across_heads;           /* or else over all of them at once */
    bool bare_norms, bare_value_norm; /* norms with no weight: over each head's query and key, and over its value */
    bool values_from_keys;            /* `k` serves for both */
    const char *gate;                 /* its sigmoid scales the heads' output */
    bool gate_in_query;               /* or else, each head's query is followed by its gate */
    const char *sinks;                /* [heads]: a logit that attends to nothing */
} grouped;

static const bm_setting SETTINGS[] = {BM_SETTING(grouped, heads, SIZE, .required = true),
                                      BM_SETTING(grouped, key_heads, SIZE),
                                      BM_SETTING(grouped, head_width, WIDTH),
                                      BM_SETTING(grouped, scale, REAL, .otherwise = NAN),
                                      BM_SETTING(grouped, scale_width, REAL),
                                      BM_SETTING(grouped, cap, REAL),
                                      BM_SETTING(grouped, window, COUNT),
                                      BM_SETTING(grouped, chunk, COUNT),
                                      BM_SETTING(grouped, rope, GROUP, .members = BM_ROPE_SETTINGS),
                                      BM_SETTING(grouped, q, TEXT, .required = true, .unless = "fused"),
                                      BM_SETTING(grouped, k, TEXT, .required = true, .unless = "fused"),
                                      BM_SETTING(grouped, v, TEXT, .required = true, .unless = "fused"),
                                      BM_SETTING(grouped, fused, TEXT),
                                      BM_SETTING(grouped, output, TEXT, .required = true),
                                      BM_SETTING(grouped, bias, FLAG),
                                      BM_SETTING(grouped, output_bias, FLAG),
                                      BM_SETTING(grouped, q_norm, TEXT),
                                      BM_SETTING(grouped, k_norm, TEXT),
                                      BM_SETTING(grouped, norm_across_heads, FLAG),
                                      BM_SETTING(grouped, bare_norms, FLAG),
                                      BM_SETTING(grouped, bare_value_norm, FLAG),
                                      BM_SETTING(grouped, values_from_keys, FLAG),
                                      BM_SETTING(grouped, gate, TEXT),
                                      BM_SETTING(grouped, gate_in_query, FLAG),
                                      BM_SETTING(grouped, sinks, TEXT),
                                      {0}};

/* Fills the queries, keys and values, and gives the gates of the output if there are any. */
static bm_value project_heads(bm_builder *b, const grouped *s, bm_value x, bm_attention *a) {
    int64_t width = a->value_width, queries = a->heads * width, keys = a->key_heads * width;
    int64_t query_rows = s->gate_in_query ? 2 * queries : queries;
    if (s->fused) {
        bm_value all = bm_project_biased(b, x, s->fused, query_rows + 2 * keys, s->bias);
        a->queries = bm_slice(b, all, 0, query_rows);
        a->keys = bm_slice(b, all, query_rows, keys);
        a->values = bm_slice(b, all, query_rows + keys, keys);
    } else {
        a->queries = bm_project_biased(b, x, s->q, query_rows, s->bias);
        a->keys = bm_project_biased(b, x, s->k, keys, s->bias);
        a->values = s->values_from_keys ? a->keys : bm_project_biased(b, x, s->v, keys, s->bias);
    }
    if (!s->gate_in_query)
        return s->gate ? bm_project(b, x, s->gate, queries) : (bm_value){0};
    bm_value both = a->queries;
    a->queries = bm_slices(b, both, 0, width, 2 * width, a->heads);
    return bm_slices(b, both, width, width, 2 * width, a->heads);
}

static bm_value build(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const grouped *s = settings;
    int64_t width = s->head_width ? s->head_width : bm_max(x.width / s->heads, 1);
    bm_attention a = {.heads = s->heads, .value_width = width, .window = s->window, .block = b->network->block};
    a.key_heads = s->key_heads ? s->key_heads : s->heads;
    float usual_scale = s->scale_width > 0 ? (float)pow(s->scale_width, -0.5) : bm_usual_scale(width);
    a.scale = isnan(s->scale) ? usual_scale : (float)s->scale;
    a.chunk = s->chunk;
    a.cap = (float)fmax(s->cap, 0);

    bm_value gates = project_heads(b, s, x, &a);
    if (s->q_norm || s->bare_norms)
        a.queries =
            bm_normalise(b, a.queries, bm_usual_norm(b, s->q_norm, s->norm_across_heads ? a.queries.width : width));
    if (s->k_norm || s->bare_norms)
        a.keys = bm_normalise(b, a.keys, bm_usual_norm(b, s->k_norm, s->norm_across_heads ? a.keys.width : width));
    if (s->bare_value_norm)
        a.values = bm_normalise(b, a.values, bm_usual_norm(b, NULL, width));
    bm_insist(b, s->rope.share >= 0, "RoPE cannot turn a negative share of a head");
    int64_t turned = (int64_t)((double)width * fmin(fmax(s->rope.share, 0), 1));
    bm_rope rope = bm_rope_of(b, &s->rope, s->rope.width ? bm_min(s->rope.width, width) : turned);
    a.queries = bm_rotate(b, a.queries, width, rope);
    a.keys = bm_rotate(b, a.keys, width, rope);
    bm_mark_cached(b, a.keys, BM_CACHED_KEYS);
    bm_mark_cached(b, a.values, BM_CACHED_VALUES);
    bm_hold(b, (bm_cache_part){BM_CACHE_KEYS, {a.key_heads, 2 * width}, .window = s->window ? s->window : s->chunk});
    a.sinks = bm_constant(b, s->sinks, a.heads);
    bm_value heads = bm_attend(b, a);
    return bm_project_onto(b, onto, gates.id ? bm_gated(b, heads, gates) : heads, s->output, s->output_bias);
}

const bm_block BM_GROUPED_ATTENTION = {"attention", SETTINGS, sizeof(grouped), build};
