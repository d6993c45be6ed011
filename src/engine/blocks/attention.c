/* The kinds of softmax attention. */
#include "engine/blocks/blocks.h"

#include <math.h>

static float usual_scale(int64_t width) {
    return 1 / sqrtf((float)width);
}

/* ---- Grouped-query attention (Ainslie et al., 2023), with what later models added ---- */

static int64_t window_of(bm_builder *b) {
    const char *type = bm_layer_word(b, "layer_types");
    if (type && !bm_has_word("sliding_attention full_attention attention", type))
        bm_refuse(b, "layer_types", type);
    if (type)
        return bm_equal(type, "sliding_attention") ? bm_size(b, "sliding_window") : 0;
    int64_t period = bm_size_or(b, "global_attn_every_n_layers", 0);
    if (!bm_flag_or(b, "use_sliding_window", b->traits & BM_WINDOWED) || (period && (b->layer + 1) % period == 0) ||
        b->layer < bm_size_or(b, "max_window_layers", 0))
        return 0;
    return bm_size_or(b, "sliding_window", 0);
}

/* Fills the queries, keys and values, and gives the gates of the output if there are any. */
static bm_value project_heads(bm_builder *b, bm_value x, bm_attention *a) {
    int64_t width = a->value_width, queries = a->heads * width, keys = a->key_heads * width;
    if (b->traits & BM_FUSED_QKV) {
        bm_value all = bm_project(b, x, "query_key_value", queries + 2 * keys);
        a->queries = bm_slice(b, all, 0, queries);
        a->keys = bm_slice(b, all, queries, keys);
        a->values = bm_slice(b, all, queries + keys, keys);
        return (bm_value){0};
    }
    bm_value q = a->queries = bm_project(b, x, "q_proj", b->traits & BM_GATE_IN_QUERY ? 2 * queries : queries);
    a->keys = bm_project(b, x, "k_proj", keys);
    a->values = bm_project(b, x, "v_proj", keys);
    if (b->traits & BM_GATE_IN_QUERY) {
        a->queries = bm_slices(b, q, 0, width, 2 * width, a->heads);
        return bm_slices(b, q, width, width, 2 * width, a->heads);
    }
    return b->traits & BM_OUTPUT_GATE ? bm_project(b, x, "gate_proj", queries) : (bm_value){0};
}

bm_value bm_grouped_attention(bm_builder *b, bm_value x, bm_value onto) {
    bm_attention a = {.heads = bm_size(b, "num_attention_heads"), .block = b->network->block};
    a.key_heads = bm_setting(b, "num_key_value_heads") ? bm_size(b, "num_key_value_heads") : a.heads;
    int64_t width = a.value_width = bm_size_or(b, "head_dim", x.width / a.heads);
    a.scale = bm_real_or(b, "attention_multiplier", usual_scale(width));
    a.window = window_of(b);

    bm_value gates = project_heads(b, x, &a);
    if (b->traits & BM_HEAD_NORMS && bm_flag_or(b, "use_qk_norm", true)) {
        a.queries = bm_normalise(b, a.queries, bm_usual_norm(b, "q_norm|query_layernorm", width));
        a.keys = bm_normalise(b, a.keys, bm_usual_norm(b, "k_norm|key_layernorm", width));
    }
    if (a.window || !(b->traits & BM_ROPE_ONLY_IN_WINDOW)) {
        bm_rope rope = bm_rope_scaled(b, bm_rope_width(b, width), 0);
        a.queries = bm_rotate(b, a.queries, width, rope);
        a.keys = bm_rotate(b, a.keys, width, rope);
    }
    bm_mark_cached(b, a.keys, BM_CACHED_KEYS);
    bm_mark_cached(b, a.values, BM_CACHED_VALUES);
    if (b->traits & BM_SINKS)
        a.sinks = bm_constant(b, "sinks", a.heads);
    bm_value heads = bm_attend(b, a);
    return bm_project_onto(b, onto, gates.id ? bm_gated(b, heads, gates) : heads, "o_proj|dense");
}

/* ---- Multi-head latent attention (DeepSeek-V2, 2024) ---- */

static bm_value latent_norm(bm_builder *b, bm_value x, const char *name) {
    bm_norm norm = bm_usual_norm(b, name, x.width);
    norm.epsilon = bm_real_or(b, "latent_norm_eps", norm.epsilon);
    return bm_normalise(b, x, norm);
}

/* GLM-5's indexer: each token sees its best pools of tokens, and those of the pool that is not finished. */
static void index_tokens(bm_builder *b, bm_value x, bm_value latent_query, bm_attention *a) {
    if (!bm_flag_or(b, "index_kpool_always_select_tail", true))
        bm_refuse(b, "index_kpool_always_select_tail", "false");
    const char *type = bm_layer_word(b, "indexer_types");
    if (type && !bm_equal(type, "full"))
        bm_refuse(b, "indexer_types", type);
    size_t outer = bm_enter(b, "indexer");
    int64_t heads = bm_size(b, "index_n_heads"), width = bm_size(b, "index_head_dim");
    a->pool = bm_size(b, "index_kpool");
    bm_value keys = bm_project(b, x, "wk", width);
    bm_value gates = bm_project(b, x, "index_kpool_compress_gate", width);
    bm_value weights = bm_project(b, x, "weights_proj", heads);
    keys = bm_normalise(b, keys, (bm_norm){"k_norm", width, 1e-6F, .centred = true});
    bm_value entries = bm_pool_tokens(b, keys, gates, "index_kpool_compress_ape", a->pool, false);
    bm_value queries = bm_project(b, latent_query, "wq_b", heads * width);
    a->picks = bm_pick_pools(b, queries, weights, entries, a->pool, bm_size(b, "index_topk") / a->pool);
    bm_leave(b, outer);
}

bm_value bm_latent_attention(bm_builder *b, bm_value x, bm_value onto) {
    int64_t heads = bm_size(b, "num_attention_heads"), rank = bm_size(b, "kv_lora_rank");
    int64_t still = bm_size(b, "qk_nope_head_dim"), turned = bm_size_or(b, "qk_rope_head_dim", 0);
    int64_t query_rank = bm_size_or(b, "q_lora_rank", 0), width = still + turned;
    bm_rope rope = bm_rope_scaled(b, turned, 0);
    rope.adjacent = bm_flag_or(b, "rope_interleave", true);
    rope.last = true;
    bm_attention a = {.heads = heads, .key_heads = heads, .scale = usual_scale(width) * rope.softmax_factor};
    a.value_width = bm_size(b, "v_head_dim");

    bm_value q = query_rank ? bm_project(b, x, "q_a_proj", query_rank) : bm_project(b, x, "q_proj", heads * width);
    bm_value compressed = bm_project(b, x, "kv_a_proj_with_mqa", rank + turned);
    bm_value gates = b->traits & BM_OUTPUT_GATE ? bm_project(b, x, "g_proj", heads) : (bm_value){0};
    if (query_rank)
        q = latent_norm(b, q, "q_a_layernorm");
    if (b->traits & BM_INDEXER)
        index_tokens(b, x, q, &a);
    a.queries = bm_rotate(b, query_rank ? bm_project(b, q, "q_b_proj", heads * width) : q, width, rope);

    bm_value latent = latent_norm(b, bm_slice(b, compressed, 0, rank), "kv_a_layernorm");
    bm_mark_cached(b, latent, BM_CACHED_KEYS | BM_CACHED_VALUES);
    if (turned) {
        a.shared_keys = bm_rotate(b, bm_slice(b, compressed, rank, turned), turned, rope);
        bm_mark_cached(b, a.shared_keys, BM_CACHED_KEYS);
    }
    a.keys = bm_project(b, latent, "kv_b_proj", heads * (still + a.value_width));
    bm_value out = bm_attend(b, a);
    return bm_project_onto(b, onto, gates.id ? bm_gated(b, out, gates) : out, "o_proj|dense");
}

/* ---- DeepSeek-V4: a short window of tokens, and the rest of the past as pooled entries ---- */

enum { INDEXED_POOL = 4 }; /* layers with pools this small overlap them, and pick among them with an indexer */

static bm_value compress(bm_builder *b, bm_value x, int64_t width, int64_t pool, bm_rope rope) {
    size_t outer = bm_enter(b, "compressor");
    bool overlap = pool == INDEXED_POOL;
    bm_value values = bm_project(b, x, "wkv", overlap ? 2 * width : width);
    bm_value gates = bm_project(b, x, "wgate", values.width);
    bm_value entries = bm_rms_norm(b, bm_pool_tokens(b, values, gates, "ape", pool, overlap), "norm");
    bm_leave(b, outer);
    rope.delay = pool - 1; /* an entry has its first token's position */
    return bm_rotate(b, entries, width, rope);
}

static bm_value index_entries(bm_builder *b, bm_value x, bm_value latent_query, bm_rope rope) {
    size_t outer = bm_enter(b, "indexer");
    int64_t heads = bm_size(b, "index_n_heads"), width = bm_size(b, "index_head_dim");
    bm_value entries = compress(b, x, width, INDEXED_POOL, rope);
    bm_value weights = bm_project(b, x, "weights_proj", heads);
    bm_value queries = bm_rotate(b, bm_project(b, latent_query, "wq_b", heads * width), width, rope);
    bm_leave(b, outer);
    return bm_pick_pools(b, queries, weights, entries, INDEXED_POOL, bm_size(b, "index_topk"));
}

/* Each group of heads has a low-rank projection of its own. */
static bm_value project_groups(bm_builder *b, bm_value heads) {
    int64_t groups = bm_size(b, "o_groups"), rank = bm_size(b, "o_lora_rank"), width = heads.width / groups;
    bm_insist(b, heads.width % groups == 0, "the heads do not divide into %lld o_groups", (long long)groups);
    bm_value all = {0};
    for (int64_t i = 0; i < groups && !b->failed; i++)
        all = bm_join(b, all, bm_project_group(b, bm_slice(b, heads, i * width, width), "wo_a", rank, i, groups));
    return all;
}

/* The publisher lists each layer's pool, and transformers saves one for each type of layer. Negative if there is none.
 */
static int64_t pool_of(bm_builder *b) {
    const bm_json *ratios = bm_setting(b, "compress_ratios");
    const char *type = ratios ? NULL : bm_layer_word(b, "layer_types");
    if (!type)
        return bm_json_integer(bm_json_at(ratios, (size_t)b->layer), -1);
    return bm_equal(type, "sliding_attention") ? 0 : bm_json_get_integer(bm_setting(b, "compress_rates"), type, -1);
}

bm_value bm_compressed_attention(bm_builder *b, bm_value x, bm_value onto) {
    int64_t width = bm_size(b, "head_dim"), turned = bm_size(b, "qk_rope_head_dim");
    bm_attention a = {.key_heads = 1, .value_width = width, .scale = usual_scale(width)};
    a.heads = bm_size(b, "num_attention_heads");
    a.window = bm_size(b, "sliding_window");
    a.pool = pool_of(b);
    if (!bm_insist(b, a.pool >= 0 && a.pool < 65536, "config.json needs compress_ratios, with a number for each layer"))
        return x;
    bm_rope rope =
        a.pool ? bm_rope_scaled(b, turned, bm_real_or(b, "compress_rope_theta", 160000)) : bm_rope_plain(b, turned);
    rope.magnitude = 1;
    rope.adjacent = rope.last = true;

    bm_value latent_query = bm_rms_norm(b, bm_project(b, x, "wq_a", bm_size(b, "q_lora_rank")), "q_norm");
    a.keys = bm_rotate(b, bm_rms_norm(b, bm_project(b, x, "wkv", width), "kv_norm"), width, rope);
    bm_mark_cached(b, a.keys, BM_CACHED_KEYS | BM_CACHED_VALUES);
    if (a.pool) {
        a.entries = compress(b, x, width, a.pool, rope);
        bm_mark_cached(b, a.entries, BM_CACHED_KEYS | BM_CACHED_VALUES);
    }
    if (a.pool == INDEXED_POOL)
        a.picks = index_entries(b, x, latent_query, rope);
    bm_value q = bm_project(b, latent_query, "wq_b", a.heads * width);
    a.queries = bm_rotate(b, bm_normalise(b, q, bm_usual_norm(b, NULL, width)), width, rope);
    a.sinks = bm_constant(b, "attn_sink", a.heads);

    rope.backwards = true; /* the values were keys, so the output carries a position that must be taken off */
    bm_value heads = bm_rotate(b, bm_attend(b, a), width, rope);
    return bm_project_onto(b, onto, project_groups(b, heads), "wo_b");
}
