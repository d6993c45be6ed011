/* Grouped-query attention (Ainslie et al., 2023), with what later models added. */
#include "engine/blocks/blocks.h"

#include <math.h>

typedef struct {
    int64_t heads;
    int64_t key_heads;   /* 0: as many as `heads` */
    int64_t head_width;  /* 0: the residual's width over `heads` */
    int64_t value_width; /* 0: `head_width` */
    double key_scale, value_scale;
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
    const char *q_norm, *k_norm; /* over each head */
    bool norm_across_heads;      /* or else over all of them at once */
    bool norm_by_head;           /* each head has weights of its own in those */
    bool norms_after_rope;
    bool bare_norms, bare_value_norm; /* norms with no weight: over each head's query and key, and over its value */
    bool values_from_keys;            /* `k` serves for both */
    const char *gate;                 /* its sigmoid scales the heads' output */
    bool gate_by_head;                /* it has one row for each head */
    bool gate_in_query;               /* or else, each head's query is followed by its gate */
    const char *sinks;                /* [heads]: a logit that attends to nothing */
} grouped;

static const bm_setting SETTINGS[] = {BM_SETTING(grouped, heads, SIZE, .required = true),
                                      BM_SETTING(grouped, key_heads, SIZE),
                                      BM_SETTING(grouped, head_width, WIDTH),
                                      BM_SETTING(grouped, value_width, SIZE),
                                      BM_SETTING(grouped, key_scale, REAL, .otherwise = 1),
                                      BM_SETTING(grouped, value_scale, REAL, .otherwise = 1),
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
                                      BM_SETTING(grouped, norm_by_head, FLAG),
                                      BM_SETTING(grouped, norms_after_rope, FLAG),
                                      BM_SETTING(grouped, bare_norms, FLAG),
                                      BM_SETTING(grouped, bare_value_norm, FLAG),
                                      BM_SETTING(grouped, values_from_keys, FLAG),
                                      BM_SETTING(grouped, gate, TEXT),
                                      BM_SETTING(grouped, gate_by_head, FLAG),
                                      BM_SETTING(grouped, gate_in_query, FLAG),
                                      BM_SETTING(grouped, sinks, TEXT),
                                      {0}};

enum { LENT_KEYS, LENT_VALUES };

/* Fills the queries, and the keys and values unless they are borrowed. Gives the gates of the output, if any. */
static bm_value project_heads(bm_builder *b, const grouped *s, bm_value x, int64_t width, bm_attention *a) {
    int64_t queries = a->heads * width, keys = a->key_heads * width, values = a->key_heads * a->value_width;
    int64_t query_rows = s->gate_in_query ? 2 * queries : queries;
    bm_insist(b, a->value_width == width || !(s->values_from_keys || s->gate_in_query),
              "its values cannot have another width than its keys");
    if (s->fused) {
        bm_value all = bm_project_biased(b, x, s->fused, query_rows + keys + values, s->bias);
        a->queries = bm_slice(b, all, 0, query_rows);
        a->keys = bm_slice(b, all, query_rows, keys);
        a->values = bm_slice(b, all, query_rows + keys, values);
    } else {
        a->queries = bm_project_biased(b, x, s->q, query_rows, s->bias);
    }
    if (!s->fused && !bm_borrows(b)) {
        a->keys = bm_project_biased(b, x, s->k, keys, s->bias);
        a->values = s->values_from_keys ? a->keys : bm_project_biased(b, x, s->v, values, s->bias);
    }
    if (!s->gate_in_query)
        return s->gate ? bm_project(b, x, s->gate, a->heads * (s->gate_by_head ? 1 : a->value_width)) : (bm_value){0};
    bm_value both = a->queries;
    a->queries = bm_slices(b, both, 0, width, 2 * width, a->heads);
    return bm_slices(b, both, width, width, 2 * width, a->heads);
}

/* Queries or keys, under their norm and RoPE. */
static bm_value prepare(bm_builder *b, const grouped *s, bm_value x, const char *name, int64_t width, bm_rope rope) {
    bm_norm norm = bm_usual_norm(b, name, s->norm_across_heads ? x.width : width);
    norm.grouped = s->norm_by_head;
    x = s->norms_after_rope ? bm_rotate(b, x, width, rope) : x;
    x = name || s->bare_norms ? bm_normalise(b, x, norm) : x;
    return s->norms_after_rope ? x : bm_rotate(b, x, width, rope);
}

static void make_cached(bm_builder *b, const grouped *s, int64_t width, bm_rope rope, bm_attention *a) {
    a->keys = prepare(b, s, bm_scaled(b, a->keys, (float)s->key_scale, 1), s->k_norm, width, rope);
    if (s->bare_value_norm)
        a->values = bm_normalise(b, a->values, bm_usual_norm(b, NULL, a->value_width));
    a->values = bm_scaled(b, a->values, (float)s->value_scale, 1);
    bm_mark_cached(b, a->keys, BM_CACHED_KEYS);
    bm_mark_cached(b, a->values, BM_CACHED_VALUES);
    bm_hold(b, (bm_cache_part){
                   BM_CACHE_KEYS, {a->key_heads, width + a->value_width}, .window = s->window ? s->window : s->chunk});
    bm_lend(b, LENT_KEYS, a->keys);
    bm_lend(b, LENT_VALUES, a->values);
}

/* Releases keep the tensors with which such a layer would have made its own. */
static void borrow_cached(bm_builder *b, const grouped *s, int64_t width, bm_attention *a) {
    a->keys = bm_borrow(b, LENT_KEYS, a->key_heads * width);
    a->values = bm_borrow(b, LENT_VALUES, a->key_heads * a->value_width);
    bm_mark_cached(b, a->keys, BM_CACHED_KEYS); /* a runtime reads the lender's cache with this layer's scales */
    bm_mark_cached(b, a->values, BM_CACHED_VALUES);
    bm_pass_over(b, s->k);
    bm_pass_over(b, s->v);
    bm_pass_over(b, s->k_norm);
}

static bm_value build(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const grouped *s = settings;
    int64_t width = s->head_width ? s->head_width : bm_max(x.width / s->heads, 1);
    bm_attention a = {.heads = s->heads, .window = s->window, .chunk = s->chunk, .block = b->network->block};
    a.key_heads = s->key_heads ? s->key_heads : s->heads;
    a.value_width = s->value_width ? s->value_width : width;
    float usual_scale = s->scale_width > 0 ? (float)pow(s->scale_width, -0.5) : bm_usual_scale(width);
    a.scale = isnan(s->scale) ? usual_scale : (float)s->scale;
    a.cap = (float)fmax(s->cap, 0);

    bm_value gates = project_heads(b, s, x, width, &a);
    bm_insist(b, s->rope.share >= 0, "RoPE cannot turn a negative share of a head");
    int64_t turned = (int64_t)((double)width * fmin(fmax(s->rope.share, 0), 1));
    bm_rope rope = bm_rope_of(b, &s->rope, s->rope.width ? bm_min(s->rope.width, width) : turned);
    a.queries = prepare(b, s, a.queries, s->q_norm, width, rope);
    if (bm_borrows(b))
        borrow_cached(b, s, width, &a);
    else
        make_cached(b, s, width, rope, &a);
    a.sinks = bm_constant(b, s->sinks, a.heads);
    bm_value heads = bm_attend(b, a);
    return bm_project_onto(b, onto, gates.id ? bm_gated(b, heads, gates) : heads, s->output, s->output_bias);
}

const bm_block BM_GROUPED_ATTENTION = {"attention", SETTINGS, sizeof(grouped), build, .lends = true};
