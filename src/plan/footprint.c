/* Sizes are worked out as reals, since a config's numbers and the context can multiply past any integer. */
#include "plan/footprint.h"

#include "base/sizes.h"
#include "plan/steps.h"

#include <math.h>

#define MOST_BYTES 1e17

static int64_t whole_bytes(double bytes) {
    return (int64_t)ceil(fmin(bytes, MOST_BYTES));
}

static double padded(double count, double step) {
    return ceil(count / step) * step;
}

typedef struct counting {
    const bm_plan *plan;
    bm_appetite appetite;
    double tokens, ranks;
    double token_step; /* the appetite's, unless pages must be longer */
} counting;

/* ---- One part of one layer ---- */

static double floats_of(const counting *c, bm_heads size) {
    return ceil((double)size.heads / c->ranks) * (double)size.width;
}

static double float_bytes(const counting *c, int bytes) {
    return bytes ? bytes : bm_dtype_bytes(c->plan->dtype);
}

static bool is_fixed(const bm_cache_part *part) {
    return part->kind == BM_CACHE_INPUTS || part->kind == BM_CACHE_STATE;
}

static bool is_windowed(const counting *c, const bm_cache_part *part) {
    return part->window && c->appetite.windows;
}

/* Of a fixed part, all its bytes; of another, those for a token. */
static double unit_bytes(const counting *c, const bm_cache_part *part) {
    const bm_appetite *a = &c->appetite;
    if (is_fixed(part))
        return floats_of(c, part->size) *
               float_bytes(c, part->kind == BM_CACHE_STATE ? a->state_bytes : a->input_bytes);
    double bytes = c->plan->fp8_kv_cache && part->kind != BM_CACHE_ENTRIES ? 1 : float_bytes(c, a->key_bytes);
    bytes *= part->kind == BM_CACHE_ENTRIES && a->doubled_entries ? 2 : 1;
    return floats_of(c, part->kind == BM_CACHE_LATENTS && !a->latents ? part->expanded : part->size) * bytes /
           (double)bm_max(part->pool, 1);
}

/* The tokens that a part has room for while `flying` more are being read. */
static double tokens_held(const counting *c, const bm_cache_part *part, double flying) {
    const bm_appetite *a = &c->appetite;
    double all = padded(c->tokens, c->token_step), seen = (double)part->window + (double)a->spare_tokens + flying;
    if (!is_windowed(c, part))
        return all;
    if (a->paged) /* a window may start within a page */
        return padded(fmin(seen - 1, c->tokens), c->token_step) + c->token_step;
    return fmin(all, a->rounds_windows ? padded(seen, c->token_step) : seen);
}

/* ---- Pages ---- */

enum { WHOLE, WINDOWED, RECURRENT, CLASSES };
enum { STATE_PAGES = 2 }; /* the running state, and one that is kept for a prefix that may come again */

/* Layers that keep the same tokens. */
typedef struct layer_class {
    double layers, bytes, flying_bytes;
    double widest; /* of one layer's units */
} layer_class;

static void sort_layers(const counting *c, layer_class classes[CLASSES]) {
    const bm_cache_parts *parts = &c->plan->options->cache_parts;
    const double flying = (double)(c->appetite.batches * c->appetite.batch);
    int32_t last[CLASSES] = {-1, -1, -1};
    double units[CLASSES] = {0};
    memset(classes, 0, CLASSES * sizeof *classes);
    for (const bm_cache_part *part = parts->items; part < parts->items + parts->count; part++) {
        int index = is_fixed(part) ? RECURRENT : is_windowed(c, part) ? WINDOWED : WHOLE;
        layer_class *class = &classes[index];
        double unit = unit_bytes(c, part);
        class->layers += part->layer != last[index];
        units[index] = unit + (part->layer == last[index] ? units[index] : 0);
        last[index] = part->layer;
        class->widest = fmax(class->widest, units[index]);
        class->bytes += unit * (is_fixed(part) ? 1 : tokens_held(c, part, 0));
        if (!is_fixed(part))
            class->flying_bytes += unit * (tokens_held(c, part, flying) - tokens_held(c, part, 0));
        else if (part->pool && c->appetite.pools_in_flight)
            class->flying_bytes +=
                floats_of(c, part->size) / (double)part->pool * sizeof(float) * fmin(flying, c->tokens);
    }
}

static bool has_kind(const counting *c, bm_cache_kind kind) {
    const bm_cache_parts *parts = &c->plan->options->cache_parts;
    for (size_t i = 0; i < parts->count; i++)
        if (parts->items[i].kind == kind)
            return true;
    return false;
}

/* vLLM makes a page long enough to hold one layer's state, and deals each class of layers into groups of one size,
 * of which the last is filled up with idle layers. Pooled entries it packs in ways of their own, with no such waste. */
static void deal_into_pages(counting *c, layer_class classes[CLASSES]) {
    const double per_token = fmax(classes[WHOLE].widest, classes[WINDOWED].widest);
    if (classes[RECURRENT].layers && per_token > 0 && (has_kind(c, BM_CACHE_STATE) || !has_kind(c, BM_CACHE_ENTRIES))) {
        c->token_step =
            padded(fmax(classes[RECURRENT].widest / per_token, 1), has_kind(c, BM_CACHE_LATENTS) ? 128 : c->token_step);
        sort_layers(c, classes);
        classes[RECURRENT].bytes = classes[RECURRENT].layers * STATE_PAGES * c->token_step * per_token;
    }
    double fewest = INFINITY, most = 0;
    for (int i = 0; i < CLASSES; i++) {
        fewest = classes[i].layers ? fmin(fewest, classes[i].layers) : fewest;
        most = fmax(most, classes[i].layers);
    }
    for (int i = 0; i < CLASSES && !has_kind(c, BM_CACHE_ENTRIES); i++) {
        double layers = classes[i].layers;
        double growth = layers ? padded(layers, most < 1.5 * fewest ? most : fewest) / layers : 1;
        classes[i].bytes *= growth;
        classes[i].flying_bytes *= growth;
    }
}

/* ---- Reading a prompt ---- */

/* The floats that a token has at once in the widest feed-forward network: its gate, up and product, and for routed
 * experts a copy of the input and an output for each. A few vectors of the residual's width live beside them. */
static double token_floats(const counting *c) {
    enum { RESIDUALS = 8 };
    const bm_source *source = c->plan->source;
    const double chosen = (double)bm_source_setting(source, "num_experts_per_tok num_experts_per_token moe_k", 8);
    double widest = 0;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        if (module->layer < 0 || !module->is_matrix || module->projection != BM_DOWN)
            continue;
        double inner = 3 * (double)module->cols / c->ranks, hidden = (double)module->rows;
        widest = fmax(widest, RESIDUALS * hidden + (module->block ? chosen * (inner + 2 * hidden) : inner));
    }
    return widest;
}

/* With no fused kernel, one layer has the scores of a whole batch; or if an indexer picks among the tokens, their
 * keys and values. */
static double unfused_floats(const counting *c, double batch) {
    const bm_cache_parts *parts = &c->plan->options->cache_parts;
    const bool indexed = has_kind(c, BM_CACHE_ENTRIES);
    double most = 0;
    for (const bm_cache_part *part = parts->items; part < parts->items + parts->count; part++)
        most = fmax(most, floats_of(c, indexed ? part->expanded : (bm_heads){part->expanded.heads, (int64_t)batch}));
    return most * c->tokens;
}

static double work_bytes(const counting *c) {
    const bm_appetite *a = &c->appetite;
    const bm_weight *head = bm_source_head(c->plan->source);
    const double batch = fmin((double)a->batch, a->paged ? INFINITY : c->tokens); /* a server batches many prompts */
    return a->work_bytes * (batch * token_floats(c) + (a->unfused_latents ? unfused_floats(c, batch) : 0)) +
           a->mask_bytes * batch * c->tokens +
           (head ? (double)a->logit_rows * (double)head->module.rows * sizeof(float) : 0);
}

/* ---- The whole ---- */

bm_footprint bm_footprint_of(const bm_plan *plan, int64_t tokens, int ranks, int64_t memory) {
    const bm_runtime *runtime = bm_plan_runtime(plan) ? bm_plan_runtime(plan) : bm_format_runtime(plan->format);
    bm_footprint footprint = {runtime, .appetite = bm_appetite_of(runtime, plan->source->family, memory)};
    const bm_appetite *a = &footprint.appetite;
    counting c = {plan, *a, (double)tokens, (double)bm_max(ranks, 1), (double)a->token_step};
    const bm_cache_parts *parts = &plan->options->cache_parts;
    double by_kind[BM_CACHE_KINDS] = {0}, per_token = 0, cache = 0, work = work_bytes(&c);
    for (const bm_cache_part *part = parts->items; part < parts->items + parts->count; part++) {
        by_kind[part->kind] += unit_bytes(&c, part) * (is_fixed(part) ? 1 : tokens_held(&c, part, 0));
        per_token += is_fixed(part) ? 0 : unit_bytes(&c, part);
    }
    for (int kind = 0; kind < BM_CACHE_KINDS; kind++)
        footprint.by_kind[kind] = whole_bytes(by_kind[kind]);
    layer_class classes[CLASSES];
    sort_layers(&c, classes);
    footprint.windowed = whole_bytes(classes[WINDOWED].bytes);
    if (a->paged)
        deal_into_pages(&c, classes);
    for (int i = 0; i < CLASSES; i++) {
        cache += classes[i].bytes;
        work += classes[i].flying_bytes;
    }
    footprint.per_token = whole_bytes(per_token);
    footprint.cache = whole_bytes(cache);
    footprint.work = whole_bytes(work);
    footprint.reserve = whole_bytes(a->share * (double)memory) + a->fixed_bytes;
    return footprint;
}

/* Tensor parallelism cuts the matrices of the language model, but keys and values only down to a head. */
static double share_on_each(const bm_plan *plan, const bm_module *module, int64_t key_heads) {
    const int64_t ranks = bm_max(plan->options->ranks, 1);
    if (!module->is_matrix || module->is_replicated || bm_role_is_tower(module->role))
        return 1;
    bool is_inner = module->role == BM_ROLE_ATTENTION && !module->splits_inputs;
    const char *leaf = bm_after_last(module->name, '.');
    bool by_key_head = is_inner && (strpbrk(leaf, "kv") || !strchr(leaf, 'q')) && key_heads;
    return 1 / (double)(by_key_head ? bm_min(ranks, key_heads) : ranks);
}

int64_t bm_plan_resident_bytes(const bm_plan *plan) {
    const bm_cache_parts *parts = &plan->options->cache_parts;
    int64_t key_heads = 0;
    for (const bm_cache_part *part = parts->items; part < parts->items + parts->count; part++)
        if (part->kind == BM_CACHE_KEYS)
            key_heads = key_heads ? bm_min(key_heads, part->size.heads) : part->size.heads;
    double bytes = (double)(plan->file_bytes - plan->bytes) / (double)bm_max(plan->options->ranks, 1);
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (!item->aside)
            bytes += (double)bm_item_bytes(plan, item) * share_on_each(plan, &item->weight->module, key_heads);
    return whole_bytes(bytes);
}

/* More memory can bring a larger batch and a smaller share, so the answer is sought from below, in steps that are
 * small beside the distance between those. */
int64_t bm_plan_least_memory(const bm_plan *plan, int64_t weights) {
    enum { MOST_STEPS = 64 };
    int64_t memory = weights;
    for (int step = 0; step < MOST_STEPS; step++) {
        bm_footprint footprint = bm_footprint_of(plan, plan->options->context, plan->options->ranks, memory);
        int64_t lacking = weights - bm_footprint_room(&footprint, memory);
        if (lacking <= 0)
            break;
        memory = whole_bytes((double)memory + (double)lacking);
    }
    return memory;
}

/* ---- With no description ---- */

/* Where the config does not list the layer's type, it counts as one without a window. */
static int64_t tokens_cached(const bm_source *source, int64_t layer, int64_t tokens) {
    const bm_json *types = bm_json_get(source->text_config, "layer_types");
    const char *type = (size_t)layer < bm_json_count(types) ? bm_json_string(bm_json_at(types, (size_t)layer)) : NULL;
    return bm_equal(type, "sliding_attention") ? bm_min(tokens, bm_source_setting(source, "sliding_window", tokens))
                                               : tokens;
}

int64_t bm_plan_guess_cache(const bm_plan *plan, int64_t tokens) {
    const bm_source *source = plan->source;
    int64_t heads = bm_source_setting(source, "num_attention_heads n_head", 0),
            latent = bm_source_setting(source, "kv_lora_rank", 0);
    if (!heads)
        return 0;
    int64_t head_width = bm_source_setting(source, "head_dim", bm_source_setting(source, BM_HIDDEN_KEYS, 0) / heads);
    int64_t width = latent
                        ? latent + bm_source_setting(source, "qk_rope_head_dim", 0)
                        : 2 * bm_min(head_width * bm_source_setting(source, "num_key_value_heads", heads), INT32_MAX);
    int64_t entries = 0, last = -1;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        if (module->role == BM_ROLE_ATTENTION && module->is_matrix && module->layer > last) {
            last = module->layer;
            entries += tokens_cached(source, last, tokens);
        }
    }
    return entries * width * (plan->fp8_kv_cache ? 1 : 2);
}
