#include "engine/architecture.h"

#include "engine/carry.h"
#include "engine/description.h"
#include "engine/inventory.h"

#include <math.h>
#include <stdlib.h>

enum { HEAD_SLICE_BYTES = 8 << 20, HEAD_SLICE_ROWS = 512 };

/* ---- The embedding and the head ---- */

static void slice_head(bm_builder *b, const bm_weight *head) {
    bm_network *network = b->network;
    int64_t rows = network->vocabulary;
    int64_t slice = bm_round_up(HEAD_SLICE_BYTES / (int64_t)sizeof(float) / network->hidden, HEAD_SLICE_ROWS);
    network->head_slices = bm_ceil_div(rows, slice);
    network->head = bm_builder_allocate(b, network->head_slices, sizeof(bm_operand *));
    for (int64_t i = 0; !b->failed && i < network->head_slices; i++) {
        int64_t count = bm_min(slice, rows - i * slice);
        bm_operand *part =
            bm_operand_of(b, head, bm_matrix_rows(head->matrix, i * slice, count, 1), count, network->hidden);
        if (part)
            part->first_row = i * slice;
        network->head[i] = part;
    }
}

/* Only a network that will run must have both: a classifier has no head, and is sound. */
static void add_ends(bm_builder *b, const bm_model_settings *model) {
    bm_network *network = b->network;
    const bm_weight *embedding = bm_source_embedding(network->source), *head = bm_source_head(network->source);
    bm_insist(b, b->listener || (embedding && head), "it has no %s",
              embedding ? "head, and does not tie one to its embedding" : "embedding");
    int64_t rows = network->vocabulary = model->vocabulary || !embedding ? model->vocabulary : embedding->matrix.rows;
    if (!embedding || !bm_insist(b, rows <= INT32_MAX, "its embedding has %lld rows", (long long)rows))
        return;
    network->embedding = bm_operand_of(b, embedding, embedding->matrix, rows, network->hidden);
    network->floats = 0;
    if (head && (head == embedding || bm_fits(b, head, head->matrix, rows, network->hidden)) && network->embedding)
        slice_head(b, head);
    if (head && model->head_bias) {
        bm_name name = bm_name_of("%s.bias", head == embedding ? "lm_head" : head->module.name);
        const bm_weight *bias = bm_source_find(network->source, name.text);
        if (bias)
            network->head_bias = bm_operand_of(b, bias, bias->matrix, rows, 0);
        else
            bm_report_mismatch(b, BM_TENSOR_MISSING, name.text, "is missing");
    }
}

/* ---- Stages ---- */

static bm_value build_entry(bm_builder *b, const bm_model_settings *model, bm_value embedded) {
    float factor = (float)model->embedding_scale * (model->embedding_by_root ? sqrtf((float)embedded.width) : 1);
    bm_value x = bm_scaled(b, embedded, factor, bm_max(model->streams.count, 1));
    bm_insist(b, !model->streams.count || !(model->altup.count || model->layer_inputs.width),
              "its family gives hyper-connections together with AltUp or inputs for each layer");
    if (model->layer_inputs.width)
        bm_begin_layer_inputs(b, x);
    return model->altup.count ? bm_altup_spread(b, &model->altup, x) : x;
}

/* What a sublayer read: the residual as it then was, and that under the sublayer's norm. */
typedef struct {
    bm_value residual, normed;
} input;

/* norm_after(block(x)), added to `onto` unless that is absent. */
static bm_value apply(bm_builder *b, const bm_sublayer *sublayer, bm_value x, bm_value onto) {
    const float usual_scale = b->residual_scale;
    b->residual_scale *= (float)sublayer->output_scale;
    size_t outer = bm_enter(b, sublayer->scope);
    x = bm_scaled(b, x, (float)sublayer->input_scale, 1);
    x = sublayer->block->build(b, sublayer->settings, x, sublayer->norm_after ? (bm_value){0} : onto);
    bm_leave(b, outer);
    x = sublayer->norm_after ? bm_added_onto(b, onto, bm_normed(b, x, sublayer->norm_after)) : x;
    b->residual_scale = usual_scale;
    return onto.id ? x : bm_scaled(b, x, (float)sublayer->output_scale, 1);
}

static bm_value connect_streams(bm_builder *b, const bm_model_settings *model, const bm_sublayer *sublayer,
                                bm_value residual) {
    bm_value weights = bm_hyper_weights(b, &model->streams, residual, sublayer->streams, false);
    bm_value x = bm_normed(b, bm_hyper_read(b, residual, weights), sublayer->norm_before);
    return bm_hyper_write(b, residual, weights, apply(b, sublayer, x, (bm_value){0}));
}

/* It fills `inputs[place]`. */
static bm_value connect(bm_builder *b, const bm_model_settings *model, const bm_sublayer *sublayer, input *inputs,
                        size_t place, bm_value residual) {
    const int64_t beside = sublayer->beside;
    if (!bm_insist(b, beside < 0 || (beside < (int64_t)place && inputs[beside].residual.id),
                   "\"%s\" stands beside place %lld of layer %d, where no plain sublayer precedes it", sublayer->name,
                   (long long)beside, b->layer))
        return residual;
    if (model->streams.count)
        return connect_streams(b, model, sublayer, residual);
    input *own = &inputs[place];
    *own = beside < 0 ? (input){residual, residual} : inputs[beside];
    if (sublayer->norm_before)
        own->normed = bm_normed(b, own->residual, sublayer->norm_before);
    return apply(b, sublayer, own->normed, residual);
}

static bm_value build_sublayers(bm_builder *b, const bm_forward *forward, const bm_model_settings *model,
                                bm_value residual) {
    input inputs[BM_MOST_PLACES] = {0};
    for (size_t place = 0; !b->failed && place < bm_places_in_layer(forward); place++) {
        bm_sublayer sublayer;
        if (bm_describe_sublayer(b, forward, place, &sublayer) && sublayer.block) {
            b->carry->name = sublayer.name;
            b->carry->lender = sublayer.lender;
            b->carry->lends_until = bm_last_borrower(b, forward, place, sublayer.name);
            residual = connect(b, model, &sublayer, inputs, place, residual);
        }
        free(sublayer.settings);
    }
    return residual;
}

/* With AltUp, the sublayers work on the first stream's prediction, and the layer's own input goes to the other streams.
 */
static bm_value build_layer(bm_builder *b, const bm_forward *forward, const bm_model_settings *model,
                            bm_value residual) {
    const bm_altup_settings *altup = &model->altup;
    const bm_layer_input_settings *own = &model->layer_inputs;
    if (altup->count) {
        bm_value predictions = bm_altup_predict(b, altup, residual),
                 active = bm_slice(b, predictions, 0, model->hidden);
        residual = bm_altup_correct(b, altup, predictions, active, build_sublayers(b, forward, model, active));
        if (own->width)
            residual = bm_altup_add_to_others(b, residual, bm_layer_input(b, own, bm_altup_output(b, altup, residual)));
    } else {
        residual = build_sublayers(b, forward, model, residual);
        if (own->width)
            residual = bm_sum(b, residual, bm_layer_input(b, own, residual));
    }
    return model->layer_scale ? bm_scaled_by(b, residual, model->layer_scale, 1) : residual;
}

static bm_value build_exit(bm_builder *b, const bm_model_settings *model, bm_value residual) {
    const bm_stream_settings *streams = &model->streams;
    if (streams->count)
        residual = bm_hyper_read(
            b, residual, streams->head ? bm_hyper_weights(b, streams, residual, streams->head, true) : (bm_value){0});
    if (model->altup.count)
        residual = bm_altup_merge(b, &model->altup, residual);
    return bm_normed(b, residual, model->final_norm);
}

static void add_stages(bm_builder *b, const bm_forward *forward, const bm_model_settings *model) {
    bm_network *network = b->network;
    int32_t layers = (int32_t)model->layers;
    if (!bm_insist(b, layers == network->source->layer_count, "it holds %d layers, where %d were expected",
                   network->source->layer_count, layers))
        return;
    network->stages = bm_builder_allocate(b, layers + 2, sizeof(bm_stage));
    bm_carry carry = {0};
    b->carry = &carry;
    bm_value x = {.width = network->hidden};
    for (int32_t i = -1; !b->failed && i <= layers; i++) {
        b->stage = &network->stages[network->stage_count++];
        b->layer = b->stage->layer = i < layers ? i : -1;
        x = bm_carry_unpack(b, (bm_value){BM_STAGE_INPUT, x.width});
        x = i < 0 ? build_entry(b, model, x) : i < layers ? build_layer(b, forward, model, x) : build_exit(b, model, x);
        network->residual_width = i < 0 ? x.width : network->residual_width;
        x = bm_carry_pack(b, x);
        network->widest_state = bm_max(network->widest_state, x.width);
        if (!b->listener)
            bm_stage_mark_last_readers(b->stage);
    }
    b->carry = NULL;
}

/* ---- The whole ---- */

/* The builder comes with its listener and its error. */
static bm_network *assemble(bm_builder *b, const bm_source *source, const bm_forward *forward) {
    bm_network *network = b->network = bm_allocate_zeroed(1, sizeof *network, b->err);
    if (!network)
        return NULL;
    network->source = source;
    network->longest = BM_LONGEST_SEQUENCE;
    b->layer = -1;
    b->used = bm_allocate_zeroed((int64_t)source->weights.count, sizeof(bool), b->err);
    b->failed = !b->used;
    bm_model_settings model;
    if (bm_describe_model(b, forward, &model)) {
        network->hidden = model.hidden;
        network->block = model.diffusion_block;
        network->logit_scale = (float)model.logit_scale / (float)model.logit_divisor;
        network->logit_cap = (float)fmax(model.logit_cap, 0);
        network->longest = model.longest ? model.longest : network->longest;
        b->norm = model.norm;
        b->residual_scale = (float)model.residual_scale;
        add_ends(b, &model);
        add_stages(b, forward, &model);
        bm_report_strays(b, forward);
    }
    free(b->used);
    if (!b->failed)
        return network;
    bm_network_free(network);
    return NULL;
}

static void refuse_type(const bm_source *source, bm_error *err) {
    bm_text known = {0};
    bm_forward_list_types(source->family, &known);
    const char *type = bm_json_get_string(source->text_config, "model_type");
    if (source->as_stored)
        bm_error_set(
            err, BITMILL_ERROR_UNSUPPORTED,
            "%s: bitmill cannot run %.100s, and so can neither score nor calibrate it. inspect and check still "
            "work, and quantize to its own format without --text. docs/gguf-models.md lists what it runs",
            source->store->path, type);
    else
        bm_error_set(
            err, BITMILL_ERROR_UNSUPPORTED,
            "%s: bitmill has no forward pass for %s%.100s%s. Without one, inspect, plan, convert and check still work, "
            "and so does quantize with --rounding nearest or search, or with --stats from another program "
            "(docs/reference/statistics.md). A --family file can describe one (docs/forward.md). It runs %s",
            source->store->path, type ? "models of type '" : "a model with no model_type in a config.json",
            type ? type : "", type ? "'" : "", bm_text_string(&known));
    bm_text_free(&known);
}

static bm_network *build(bm_builder *b, const bm_source *source) {
    bm_forward forward;
    bool found = bm_description_open(source, &forward, b->err);
    if (found && !forward.section)
        refuse_type(source, b->err);
    bm_network *network = found && forward.section ? assemble(b, source, &forward) : NULL;
    bm_forward_free(&forward);
    return network;
}

bm_network *bm_network_build(const bm_source *source, bm_error *err) {
    bm_network *network = build(&(bm_builder){.err = err}, source);
    if (!network || !source->family->wrapped || (network->logit_scale == 1 && network->logit_cap == 0))
        return network;
    bm_network_free(network);
    bm_error_set(err, BITMILL_ERROR_UNSUPPORTED,
                 "%s: its language model scales or caps its logits, which some wrappers do too and others leave out, "
                 "and this wrapper is new to bitmill; if it does, list its type in a --family file",
                 source->store->path);
    return NULL;
}

bool bm_list_routers(const bm_source *source, bm_routers *routers, bm_error *err) {
    bm_network *network = build(&(bm_builder){.routers = routers, .err = err}, source);
    bool built = network != NULL;
    bm_network_free(network);
    return built;
}

static bool compare(bm_builder *b, const bm_source *source, bm_name *skipped) {
    bm_forward forward;
    bool ok = bm_description_open(source, &forward, b->err);
    const bool suffices = ok && b->cache_parts && forward.section && forward.stated; /* whatever the tensors are */
    const char *doubt = ok && !suffices ? bm_doubt_of_description(source, &forward) : NULL;
    *skipped = bm_name_of("%s", doubt ? doubt : "");
    if (ok && !doubt) {
        bm_network *network = assemble(b, source, &forward);
        ok = network || b->err->status != BITMILL_ERROR_MEMORY;
        if (network)
            bm_report_prefix(source, &forward, b->listener, b->context);
        else
            *skipped = bm_name_of("%.1000s", b->err->message);
        bm_network_free(network);
    }
    bm_forward_free(&forward);
    return ok;
}

bool bm_compare_with_config(const bm_source *source, bm_mismatch_listener *listener, void *context, bm_name *skipped,
                            bm_error *err) {
    return compare(&(bm_builder){.listener = listener, .context = context, .err = err}, source, skipped);
}

static void ignore_mismatch(void *context, bm_mismatch kind, const char *tensor, const char *predicate) {
    (void)context, (void)kind, (void)tensor, (void)predicate;
}

bool *bm_find_strays(const bm_source *source, bm_error *err) {
    bm_builder b = {.listener = ignore_mismatch, .err = err};
    b.strays = bm_allocate_zeroed((int64_t)source->weights.count + 1, sizeof(bool), err);
    if (b.strays && compare(&b, source, &(bm_name){""}))
        return b.strays;
    free(b.strays);
    return NULL;
}

bool bm_list_cache_parts(const bm_source *source, bm_cache_parts *cache_parts, bm_name *skipped, bm_error *err) {
    const size_t before = cache_parts->count;
    bool ok =
        compare(&(bm_builder){.listener = ignore_mismatch, .cache_parts = cache_parts, .err = err}, source, skipped);
    if (*skipped->text)
        cache_parts->count = before;
    return ok;
}
