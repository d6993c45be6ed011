/* Multi-head latent attention (DeepSeek-V2, 2024): keys and values come from one short vector for each token. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* An indexer: each token sees its best tokens (DeepSeek-V3.2), or its best pools of tokens and those of the pool that
 * is not finished (GLM-5.3). */
typedef struct {
    int64_t heads; /* 0 where there is no indexer */
    int64_t head_width, pool, tokens;
    const char *scope, *q, *k, *k_norm, *weights, *pool_gate, *pool_bias; /* the last two are NULL for single tokens */
    bool adjacent; /* in the RoPE that turns the start of its queries and keys */
} token_indexer;

typedef struct {
    int64_t heads;
    int64_t plain_width, rope_width; /* the two parts of a head's query and key */
    int64_t value_width;
    int64_t latent_width;
    int64_t query_rank;                   /* 0: the one matrix `q` takes the place of `q_down`, `q_norm` and `q_up` */
    double norm_epsilon;                  /* of the two inner norms; NAN: the model's */
    bool query_rescaled, latent_rescaled; /* after its norm, it is multiplied by the root of hidden over its width */
    bm_rope_settings rope;
    const char *q, *q_down, *q_norm, *q_up;
    const char *latent_down; /* [latent_width + rope_width, hidden]: the latent, then the key that all heads share */
    const char *latent_norm;
    const char *latent_up; /* [heads * (plain_width + value_width), latent_width] */
    const char *gate;      /* [heads, hidden]: its sigmoid scales each head's output */
    const char *output;
    bool bias; /* on the two down projections and the output */
    token_indexer indexer;
} latent;

static const bm_setting INDEXER_SETTINGS[] = {BM_SETTING(token_indexer, heads, SIZE, .required = true),
                                              BM_SETTING(token_indexer, head_width, SIZE, .required = true),
                                              BM_SETTING(token_indexer, pool, SIZE, .otherwise = 1),
                                              BM_SETTING(token_indexer, tokens, SIZE, .required = true),
                                              BM_SETTING(token_indexer, scope, TEXT),
                                              BM_SETTING(token_indexer, q, TEXT, .required = true),
                                              BM_SETTING(token_indexer, k, TEXT, .required = true),
                                              BM_SETTING(token_indexer, k_norm, TEXT, .required = true),
                                              BM_SETTING(token_indexer, weights, TEXT, .required = true),
                                              BM_SETTING(token_indexer, pool_gate, TEXT),
                                              BM_SETTING(token_indexer, pool_bias, TEXT),
                                              BM_SETTING(token_indexer, adjacent, FLAG),
                                              {0}};

static const bm_setting SETTINGS[] = {BM_SETTING(latent, heads, SIZE, .required = true),
                                      BM_SETTING(latent, plain_width, SIZE, .required = true),
                                      BM_SETTING(latent, rope_width, COUNT),
                                      BM_SETTING(latent, value_width, SIZE, .required = true),
                                      BM_SETTING(latent, latent_width, SIZE, .required = true),
                                      BM_SETTING(latent, query_rank, COUNT),
                                      BM_SETTING(latent, norm_epsilon, REAL, .otherwise = NAN),
                                      BM_SETTING(latent, query_rescaled, FLAG),
                                      BM_SETTING(latent, latent_rescaled, FLAG),
                                      BM_SETTING(latent, rope, GROUP, .members = BM_ROPE_SETTINGS),
                                      BM_SETTING(latent, q, TEXT, .required = true, .unless = "query_rank"),
                                      BM_SETTING(latent, q_down, TEXT),
                                      BM_SETTING(latent, q_norm, TEXT),
                                      BM_SETTING(latent, q_up, TEXT),
                                      BM_SETTING(latent, latent_down, TEXT, .required = true),
                                      BM_SETTING(latent, latent_norm, TEXT, .required = true),
                                      BM_SETTING(latent, latent_up, TEXT, .required = true),
                                      BM_SETTING(latent, gate, TEXT),
                                      BM_SETTING(latent, output, TEXT, .required = true),
                                      BM_SETTING(latent, bias, FLAG),
                                      BM_SETTING(latent, indexer, GROUP, .members = INDEXER_SETTINGS),
                                      {0}};

static bm_value inner_norm(bm_builder *b, const latent *s, bm_value x, const char *name, bool rescaled) {
    bm_norm norm = bm_usual_norm(b, name, x.width);
    norm.epsilon = isnan(s->norm_epsilon) ? norm.epsilon : (float)s->norm_epsilon;
    return bm_scaled(b, bm_normalise(b, x, norm), rescaled ? sqrtf((float)b->network->hidden / (float)x.width) : 1, 1);
}

static bm_value index_tokens(bm_builder *b, const token_indexer *s, bm_value x, bm_value latent_query, bm_rope rope) {
    const bool pooled = s->pool_gate || s->pool > 1;
    size_t outer = bm_enter(b, s->scope);
    bm_value keys = bm_project(b, x, s->k, s->head_width);
    bm_value gates = pooled ? bm_project(b, x, s->pool_gate, s->head_width) : (bm_value){0};
    bm_value weights = bm_project(b, x, s->weights, s->heads);
    keys = bm_normalise(b, keys, (bm_norm){s->k_norm, s->head_width, 1e-6F, .centred = true});
    bm_value queries = bm_project(b, latent_query, s->q, s->heads * s->head_width);
    if (pooled) {
        keys = bm_pool_tokens(b, keys, gates, s->pool_bias, s->pool, false);
    } else {
        rope.last = false;
        rope.adjacent = s->adjacent;
        keys = bm_rotate(b, keys, s->head_width, rope);
        queries = bm_rotate(b, queries, s->head_width, rope);
        bm_hold(b, (bm_cache_part){BM_CACHE_ENTRIES, .size = {1, s->head_width}});
    }
    bm_leave(b, outer);
    return bm_pick_pools(b, queries, weights, keys, s->pool, s->tokens / s->pool);
}

static bm_value build(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const latent *s = settings;
    int64_t heads = s->heads, width = s->plain_width + s->rope_width;
    bm_rope rope = bm_rope_of(b, &s->rope, s->rope_width);
    rope.last = true;
    bm_attention a = {.heads = heads,
                      .key_heads = heads,
                      .value_width = s->value_width,
                      .pool = s->indexer.heads ? s->indexer.pool : 0};
    a.scale = bm_usual_scale(width) * rope.softmax_factor;

    bm_value q = s->query_rank ? bm_project_biased(b, x, s->q_down, s->query_rank, s->bias)
                               : bm_project(b, x, s->q, heads * width);
    bm_value compressed = bm_project_biased(b, x, s->latent_down, s->latent_width + s->rope_width, s->bias);
    bm_value gates = s->gate ? bm_project(b, x, s->gate, heads) : (bm_value){0};
    if (s->query_rank)
        q = inner_norm(b, s, q, s->q_norm, s->query_rescaled);
    if (s->indexer.heads) {
        a.picks = bm_borrows(b) ? bm_borrow(b, 0, s->indexer.tokens / s->indexer.pool)
                                : index_tokens(b, &s->indexer, x, q, rope);
        bm_lend(b, 0, a.picks);
    }
    a.queries = bm_rotate(b, s->query_rank ? bm_project(b, q, s->q_up, heads * width) : q, width, rope);

    bm_value cached = inner_norm(b, s, bm_slice(b, compressed, 0, s->latent_width), s->latent_norm, s->latent_rescaled);
    bm_mark_cached(b, cached, BM_CACHED_KEYS | BM_CACHED_VALUES);
    if (s->rope_width) {
        a.shared_keys = bm_rotate(b, bm_slice(b, compressed, s->latent_width, s->rope_width), s->rope_width, rope);
        bm_mark_cached(b, a.shared_keys, BM_CACHED_KEYS);
    }
    bm_hold(b, (bm_cache_part){BM_CACHE_LATENTS,
                               {1, s->latent_width + s->rope_width},
                               .expanded = {heads, width + s->value_width}});
    a.keys = bm_project(b, cached, s->latent_up, heads * (s->plain_width + s->value_width));
    bm_value out = bm_attend(b, a);
    return bm_project_onto(b, onto, gates.id ? bm_gated(b, out, gates) : out, s->output, s->bias);
}

const bm_block BM_LATENT_ATTENTION = {"latent_attention", SETTINGS, sizeof(latent), build, .lends = true};
