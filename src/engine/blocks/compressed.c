/* DeepSeek-V4's attention: a short window of tokens, and the rest of the past as pooled entries. One vector for each
 * token or entry is both key and value, for all heads. */
#include "engine/blocks/blocks.h"

enum { INDEXED_POOL = 4 }; /* layers with pools this small overlap them, and pick among them with an indexer */
enum { LARGEST_POOL = 65535 };

/* The tensors that pool tokens into entries. The indexer has a set of its own, under the same names. */
typedef struct {
    const char *scope, *kv, *gate, *position_bias, *norm;
} compressor;

typedef struct {
    int64_t heads, head_width, entries;
    const char *scope, *q, *weights;
} entry_indexer;

typedef struct {
    int64_t heads, head_width, rope_width, window;
    int64_t pool; /* tokens in an entry; 0 for a layer that has only its window */
    int64_t query_rank, output_groups, output_rank;
    bm_rope_settings rope, pooled_rope; /* for layers without entries, and with */
    const char *q_down, *q_norm, *q_up, *kv, *kv_norm, *sinks;
    const char *output_down; /* [output_groups * output_rank, heads * head_width / output_groups] */
    const char *output_up;
    compressor compressor;
    entry_indexer indexer;
} compressed;

static const bm_setting COMPRESSOR_SETTINGS[] = {BM_SETTING(compressor, scope, TEXT),
                                                 BM_SETTING(compressor, kv, TEXT, .required = true),
                                                 BM_SETTING(compressor, gate, TEXT, .required = true),
                                                 BM_SETTING(compressor, position_bias, TEXT, .required = true),
                                                 BM_SETTING(compressor, norm, TEXT, .required = true),
                                                 {0}};

static const bm_setting INDEXER_SETTINGS[] = {BM_SETTING(entry_indexer, heads, SIZE, .required = true),
                                              BM_SETTING(entry_indexer, head_width, SIZE, .required = true),
                                              BM_SETTING(entry_indexer, entries, SIZE, .required = true),
                                              BM_SETTING(entry_indexer, scope, TEXT),
                                              BM_SETTING(entry_indexer, q, TEXT, .required = true),
                                              BM_SETTING(entry_indexer, weights, TEXT, .required = true),
                                              {0}};

static const bm_setting SETTINGS[] = {
    BM_SETTING(compressed, heads, SIZE, .required = true),
    BM_SETTING(compressed, head_width, SIZE, .required = true),
    BM_SETTING(compressed, rope_width, SIZE, .required = true),
    BM_SETTING(compressed, window, SIZE, .required = true),
    BM_SETTING(compressed, pool, COUNT, .required = true),
    BM_SETTING(compressed, query_rank, SIZE, .required = true),
    BM_SETTING(compressed, output_groups, SIZE, .required = true),
    BM_SETTING(compressed, output_rank, SIZE, .required = true),
    BM_SETTING(compressed, rope, GROUP, .members = BM_ROPE_SETTINGS),
    BM_SETTING(compressed, pooled_rope, GROUP, .members = BM_ROPE_SETTINGS),
    BM_SETTING(compressed, q_down, TEXT, .required = true),
    BM_SETTING(compressed, q_norm, TEXT, .required = true),
    BM_SETTING(compressed, q_up, TEXT, .required = true),
    BM_SETTING(compressed, kv, TEXT, .required = true),
    BM_SETTING(compressed, kv_norm, TEXT, .required = true),
    BM_SETTING(compressed, sinks, TEXT),
    BM_SETTING(compressed, output_down, TEXT, .required = true),
    BM_SETTING(compressed, output_up, TEXT, .required = true),
    BM_SETTING(compressed, compressor, GROUP, .required = true, .members = COMPRESSOR_SETTINGS),
    BM_SETTING(compressed, indexer, GROUP, .required = true, .members = INDEXER_SETTINGS),
    {0}};

static bm_value compress(bm_builder *b, const compressed *s, bm_value x, int64_t width, bm_rope rope) {
    const compressor *names = &s->compressor;
    size_t outer = bm_enter(b, names->scope);
    bool overlap = s->pool == INDEXED_POOL;
    bm_value values = bm_project(b, x, names->kv, overlap ? 2 * width : width);
    bm_value gates = bm_project(b, x, names->gate, values.width);
    bm_value entries =
        bm_normed(b, bm_pool_tokens(b, values, gates, names->position_bias, s->pool, overlap), names->norm);
    bm_leave(b, outer);
    rope.delay = s->pool - 1; /* an entry has its first token's position */
    return bm_rotate(b, entries, width, rope);
}

static bm_value index_entries(bm_builder *b, const compressed *s, bm_value x, bm_value latent_query, bm_rope rope) {
    const entry_indexer *indexer = &s->indexer;
    size_t outer = bm_enter(b, indexer->scope);
    int64_t heads = indexer->heads, width = indexer->head_width;
    bm_value entries = compress(b, s, x, width, rope);
    bm_value weights = bm_project(b, x, indexer->weights, heads);
    bm_value queries = bm_rotate(b, bm_project(b, latent_query, indexer->q, heads * width), width, rope);
    bm_leave(b, outer);
    return bm_pick_pools(b, queries, weights, entries, s->pool, indexer->entries);
}

/* Each group of heads has a low-rank projection of its own. */
static bm_value project_groups(bm_builder *b, const compressed *s, bm_value heads) {
    int64_t groups = s->output_groups, width = heads.width / groups;
    bm_insist(b, heads.width % groups == 0, "the heads do not divide into %lld groups", (long long)groups);
    const bm_weight *weight = bm_expect_matrix(b, s->output_down, groups * s->output_rank, width);
    if (!weight)
        return (bm_value){heads.id, groups * s->output_rank};
    bm_value all = {0};
    for (int64_t i = 0; i < groups && !b->failed; i++)
        all = bm_join(b, all, bm_project_group(b, bm_slice(b, heads, i * width, width), weight, i, groups));
    return all;
}

static bm_value build(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const compressed *s = settings;
    int64_t width = s->head_width;
    bm_attention a = {.heads = s->heads, .key_heads = 1, .value_width = width, .window = s->window, .pool = s->pool};
    a.scale = bm_usual_scale(width);
    if (!bm_insist(b, s->pool <= LARGEST_POOL, "a layer cannot pool %lld tokens", (long long)s->pool))
        return x;
    bm_rope rope = bm_rope_of(b, s->pool ? &s->pooled_rope : &s->rope, s->rope_width);
    rope.magnitude = 1;
    rope.last = true;

    bm_value latent_query = bm_normed(b, bm_project(b, x, s->q_down, s->query_rank), s->q_norm);
    a.keys = bm_rotate(b, bm_normed(b, bm_project(b, x, s->kv, width), s->kv_norm), width, rope);
    bm_mark_cached(b, a.keys, BM_CACHED_KEYS | BM_CACHED_VALUES);
    bm_hold(b, (bm_cache_part){BM_CACHE_KEYS, {1, width}, .window = s->window});
    if (s->pool) {
        a.entries = compress(b, s, x, width, rope);
        bm_mark_cached(b, a.entries, BM_CACHED_KEYS | BM_CACHED_VALUES);
    }
    if (s->pool == INDEXED_POOL)
        a.picks = index_entries(b, s, x, latent_query, rope);
    bm_value q = bm_project(b, latent_query, s->q_up, a.heads * width);
    a.queries = bm_rotate(b, bm_normalise(b, q, bm_usual_norm(b, NULL, width)), width, rope);
    a.sinks = bm_constant(b, s->sinks, a.heads);

    rope.backwards = true; /* the values were keys, so the output carries a position that must be taken off */
    bm_value heads = bm_rotate(b, bm_attend(b, a), width, rope);
    return bm_project_onto(b, onto, project_groups(b, s, heads), s->output_up, false);
}

const bm_block BM_COMPRESSED_ATTENTION = {"compressed_attention", SETTINGS, sizeof(compressed), .build = build};
