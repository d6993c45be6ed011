#include "engine/architecture.h"

#include <stdlib.h>

enum { HEAD_SLICE_BYTES = 8 << 20, HEAD_SLICE_ROWS = 512 };

static const char *type_of(const bm_source *source) {
    return bm_json_get_string(source->text_config, "model_type");
}

static void refuse_type(const bm_source *source, bm_error *err) {
    bm_text known = {0};
    bm_architecture_list(&known);
    const char *type = type_of(source);
    bm_error_set(
        err, BITMILL_ERROR_UNSUPPORTED,
        "%s: bitmill has no forward pass for %s%s%s. Without one, inspect, plan, convert and check still work, "
        "and so does quantize with --rounding nearest or search, or with --stats from another program "
        "(docs/statistics.md). It runs %s",
        source->store->path, type ? "models of type '" : "a model with no model_type in a config.json",
        type ? type : "", type ? "'" : "", bm_text_string(&known));
    bm_text_free(&known);
}

static bm_json *config_with_defaults(const bm_source *source, const bm_architecture *architecture, bm_error *err) {
    bm_text text = {0};
    bm_text_format(&text, "{%s}", architecture->defaults);
    for (size_t i = 0; i < text.length; i++)
        text.data[i] = text.data[i] == '\'' ? '"' : text.data[i];
    bm_json *config = bm_text_check(&text, err) ? bm_json_parse(text.data, text.length, "defaults", err) : NULL;
    bm_text_free(&text);
    for (bm_json_member m = bm_json_first(source->text_config); config && m.key; m = bm_json_next(m))
        if (!bm_is_own_key(m.key) || bm_json_has(config, m.key))
            bm_json_put_copy(config, m.key, m.value);
    if (!config || bm_json_check(config, err))
        return config;
    bm_json_free(config);
    return NULL;
}

static void add_ends(bm_builder *b) {
    bm_network *network = b->network;
    const bm_weight *embedding = bm_source_embedding(network->source), *head = bm_source_head(network->source);
    network->hidden = bm_size(b, "hidden_size");
    if (!embedding || !head) {
        bm_insist(b, false, "it has no %s", embedding ? "head, and does not tie one to its embedding" : "embedding");
        return;
    }
    int64_t rows = network->vocabulary = embedding->matrix.rows;
    network->embedding = bm_operand_of(b, embedding, embedding->matrix, rows, network->hidden);
    network->floats = 0;
    if (!bm_insist(b, head->matrix.rows == rows && rows <= INT32_MAX, "its head has %lld rows and its embedding %lld",
                   (long long)head->matrix.rows, (long long)rows))
        return;
    int64_t slice = bm_round_up(HEAD_SLICE_BYTES / (int64_t)sizeof(float) / network->hidden, HEAD_SLICE_ROWS);
    network->head_slices = bm_ceil_div(rows, slice);
    network->head = bm_arena_allocate(&network->arena, (size_t)network->head_slices, sizeof(bm_operand *), b->err);
    b->failed = !network->head;
    for (int64_t i = 0; !b->failed && i < network->head_slices; i++) {
        int64_t count = bm_min(slice, rows - i * slice);
        bm_operand *part =
            bm_operand_of(b, head, bm_matrix_rows(head->matrix, i * slice, count, 1), count, network->hidden);
        if (part)
            part->first_row = i * slice;
        network->head[i] = part;
    }
}

static void mark_last_readers(bm_stage *stage) {
    bm_step *steps = stage->steps.items;
    for (size_t at = 0; at < stage->steps.count; at++)
        for (unsigned i = 0; i < BM_STEP_INPUTS; i++) {
            bool read_later = !steps[at].in[i].id;
            for (size_t later = at + 1; later < stage->steps.count && !read_later; later++)
                for (int j = 0; j < BM_STEP_INPUTS; j++)
                    read_later |= steps[later].in[j].id == steps[at].in[i].id;
            steps[at].last_reader |= read_later ? 0 : 1U << i;
        }
}

static void add_stages(bm_builder *b, const bm_architecture *architecture) {
    bm_network *network = b->network;
    int32_t layers = (int32_t)bm_size(b, "num_hidden_layers");
    if (!bm_insist(b, layers == network->source->layer_count, "it holds %d layers, where %d were expected",
                   network->source->layer_count, layers))
        return;
    network->stages = bm_arena_allocate(&network->arena, (size_t)layers + 2, sizeof(bm_stage), b->err);
    b->failed = !network->stages;
    bm_value x = {.width = network->hidden};
    for (int32_t i = -1; !b->failed && i <= layers; i++) {
        b->stage = &network->stages[network->stage_count++];
        b->layer = b->stage->layer = i < layers ? i : -1;
        x.id = BM_STAGE_INPUT;
        x = (i < 0 ? bm_build_entry : i < layers ? bm_build_layer : bm_build_exit)(b, architecture, x);
        mark_last_readers(b->stage);
    }
}

/* A tensor that the pass ignores means that the model is not the one that we would compute. */
static void expect_all_used(bm_builder *b) {
    const bm_source *source = b->network->source;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        bool inside = module->layer >= 0 && module->layer < source->layer_count && module->role != BM_ROLE_MTP;
        bool idle = bm_has_word("inv_freq k_scale v_scale q_scale kv_scale prob_scale k_zero_point v_zero_point",
                                bm_after_last(module->name, '.'));
        bm_insist(b, b->used[i] || !inside || idle, "%s has no place in a model of type %s", module->name,
                  type_of(source));
    }
}

bm_network *bm_network_build(const bm_source *source, bm_error *err) {
    const bm_architecture *architecture = bm_architecture_for(type_of(source));
    if (!architecture) {
        refuse_type(source, err);
        return NULL;
    }
    bm_network *network = bm_allocate_zeroed(1, sizeof *network, err);
    bm_json *config = network ? config_with_defaults(source, architecture, err) : NULL;
    bool *used = config ? bm_allocate_zeroed((int64_t)source->weights.count, sizeof(bool), err) : NULL;
    bm_builder b = {network,      .config = config, .traits = architecture->traits,
                    .used = used, .failed = !used,  .err = err};
    if (used) {
        network->source = source;
        network->longest = BM_LONGEST_SEQUENCE;
        network->block = architecture->traits & BM_DIFFUSION ? bm_size(&b, "block_size") : 0;
        add_ends(&b);
        add_stages(&b, architecture);
        expect_all_used(&b);
    }
    free(used);
    bm_json_free(config);
    if (!b.failed)
        return network;
    bm_network_free(network);
    return NULL;
}

void bm_network_free(bm_network *network) {
    if (!network)
        return;
    for (int32_t i = 0; i < network->stage_count; i++)
        free(network->stages[i].steps.items);
    bm_arena_free(&network->arena);
    free(network);
}
