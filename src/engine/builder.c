#include "engine/builder.h"

#include "base/quantity.h"

#include <stdarg.h>
#include <stdio.h>

enum { LARGEST_WIDTH = 1 << 24 }; /* small enough that floats count places exactly */

bool bm_insist(bm_builder *b, bool holds, const char *format, ...) {
    if (holds || b->failed)
        return !b->failed;
    char message[sizeof b->err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    b->failed = true;
    return bm_fail(b->err, BITMILL_ERROR_INPUT, "%s: %s; check that config.json belongs to these weights",
                   b->network->source->store->path, message);
}

bool bm_proceed(bm_builder *b, bool holds) {
    if (!holds && !b->failed)
        bm_error_prefix(b->err, "%s", b->network->source->store->path);
    b->failed |= !holds;
    return !b->failed;
}

void bm_report_mismatch(bm_builder *b, bm_mismatch kind, const char *tensor, const char *format, ...) {
    bm_name predicate;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(predicate.text, sizeof predicate.text, format, arguments);
    va_end(arguments);
    if (!b->listener)
        bm_insist(b, false, "%s %s", tensor, predicate.text);
    else if (!b->failed)
        b->listener(b->context, kind, tensor, predicate.text);
}

void *bm_builder_allocate(bm_builder *b, int64_t count, size_t item_size) {
    void *memory = b->failed ? NULL : bm_arena_allocate(&b->network->arena, (size_t)count, item_size, b->err);
    b->failed = !memory;
    return memory;
}

/* ---- Tensors ---- */

size_t bm_enter(bm_builder *b, const char *name) {
    size_t outer = strlen(b->scope);
    if (name)
        snprintf(b->scope + outer, sizeof b->scope - outer, "%s.", name);
    return outer;
}

void bm_leave(bm_builder *b, size_t outer) {
    b->scope[outer] = '\0';
}

/* Gives the first spelling in `*rest` and moves past it. */
static bm_name next_spelling(const char **rest) {
    size_t length = strcspn(*rest, "|");
    bm_name spelling = bm_name_of("%.*s", (int)length, *rest);
    *rest += length + ((*rest)[length] == '|');
    return spelling;
}

bm_name bm_suffixed(const char *name, const char *suffix) {
    bm_name all = {""};
    while (name && *name)
        all = bm_name_of("%s%s%s%s", all.text, *all.text ? "|" : "", next_spelling(&name).text, suffix);
    return all;
}

bm_name bm_full_name(const bm_builder *b, const char *name) {
    const bm_source *source = b->network->source;
    bm_name within = bm_name_of("%s%s", b->scope, next_spelling(&name).text);
    return b->layer < 0 ? bm_name_of("%s%s", bm_source_trunk(source).text, within.text)
                        : bm_name_of("%s%d.%s", source->layer_prefix, b->layer, within.text);
}

const bm_weight *bm_find_weight(const bm_builder *b, const char *name) {
    const bm_weight *weight = NULL;
    while (!weight && name && *name) {
        bm_name full = bm_full_name(b, next_spelling(&name).text);
        weight = bm_source_find(b->network->source, bm_name_of("%s.weight", full.text).text);
        weight = weight ? weight : bm_source_find(b->network->source, full.text);
    }
    return weight;
}

static const bm_weight *require(bm_builder *b, const char *name) {
    const bm_weight *weight = bm_find_weight(b, name);
    if (!weight && bm_insist(b, name, "its family names no tensor for a part of %s", bm_full_name(b, "*").text))
        bm_report_mismatch(b, BM_TENSOR_MISSING, bm_full_name(b, name).text, "is missing");
    return weight;
}

bool bm_fits(bm_builder *b, const bm_weight *weight, bm_matrix matrix, int64_t rows, int64_t cols) {
    b->used[weight - b->network->source->weights.items] = true;
    int64_t floats = 0, found = matrix.rows * matrix.cols;
    bool exact = cols && weight->module.is_matrix;
    if (bm_checked_multiply(rows, cols ? cols : 1, &floats) && found == floats && floats > 0 &&
        (!exact || matrix.rows == rows))
        return true;
    bm_report_mismatch(b, BM_TENSOR_MISSHAPEN, weight->module.name, "is %s, where %s was expected",
                       exact ? bm_show_shape((int64_t[]){matrix.rows, matrix.cols}, 2).text
                             : bm_show_shape(&found, 1).text,
                       bm_show_shape((int64_t[]){rows, cols}, cols ? 2 : 1).text);
    return false;
}

bm_operand *bm_operand_of(bm_builder *b, const bm_weight *weight, bm_matrix matrix, int64_t rows, int64_t cols) {
    bool wanted = bm_fits(b, weight, matrix, rows, cols) && !b->listener;
    bm_operand *operand = wanted ? bm_builder_allocate(b, 1, sizeof *operand) : NULL;
    if (!operand)
        return NULL;
    *operand = (bm_operand){weight, matrix, rows, cols ? cols : 1, .expert = -1, .id = b->network->operand_count++};
    b->network->floats += bm_operand_floats(operand);
    return operand;
}

bm_operand *bm_constant(bm_builder *b, const char *name, int64_t floats) {
    const bm_weight *weight = name ? require(b, name) : NULL;
    return weight ? bm_operand_of(b, weight, weight->matrix, floats, 0) : NULL;
}

const bm_weight *bm_expect_matrix(bm_builder *b, const char *name, int64_t rows, int64_t cols) {
    const bm_weight *weight = require(b, name);
    return weight && bm_fits(b, weight, weight->matrix, rows, cols) ? weight : NULL;
}

void bm_pass_over(bm_builder *b, const char *name) {
    const bm_weight *found[] = {bm_find_weight(b, name), bm_find_weight(b, bm_suffixed(name, ".bias").text)};
    for (size_t i = 0; i < BM_COUNT(found); i++)
        if (found[i])
            b->used[found[i] - b->network->source->weights.items] = true;
}

/* ---- Steps ---- */

bm_value bm_emit(bm_builder *b, bm_step step, int64_t width, const void *settings, size_t settings_size) {
    const bm_value nothing = {BM_STAGE_INPUT, 1};
    bm_insist(b, width > 0 && width <= LARGEST_WIDTH, "config.json implies that a step (%s) has a width of %lld",
              step.op ? step.op->name : "a product", (long long)width);
    void *copy = settings ? bm_builder_allocate(b, 1, settings_size) : NULL;
    if (b->failed)
        return nothing;
    bm_step *slot = BM_PUSH(&b->stage->steps, b->err);
    b->failed = !slot;
    if (!slot)
        return nothing;
    *slot = step;
    slot->settings = copy ? memcpy(copy, settings, settings_size) : NULL;
    slot->out = (bm_value){BM_STAGE_INPUT + (int32_t)b->stage->steps.count, width};
    if (step.op && step.op->needs)
        slot->needs = step.op->needs(slot);
    return slot->out;
}

static bm_value emit_linear(bm_builder *b, bm_value onto, bm_value x, bm_linear linear, int64_t rows) {
    bm_linear *kept = bm_builder_allocate(b, 1, sizeof *kept);
    if (kept)
        *kept = linear;
    b->network->active_floats += bm_operand_floats(linear.matrix);
    bm_step step = {BM_STEP_LINEAR, .in = {x, onto}, .linears = kept, .gain = bm_residual_gain(b, onto)};
    return bm_emit(b, step, rows, NULL, 0);
}

static bm_value project(bm_builder *b, bm_value onto, bm_value x, const char *name, int64_t rows, bool bias) {
    const bm_weight *weight = require(b, name);
    bm_linear linear = {.matrix = weight ? bm_operand_of(b, weight, weight->matrix, rows, x.width) : NULL};
    linear.bias = bias ? bm_constant(b, bm_suffixed(name, ".bias").text, rows) : NULL;
    return emit_linear(b, onto, x, linear, rows);
}

bm_value bm_project(bm_builder *b, bm_value x, const char *name, int64_t rows) {
    return project(b, (bm_value){0}, x, name, rows, false);
}

bm_value bm_project_biased(bm_builder *b, bm_value x, const char *name, int64_t rows, bool bias) {
    return project(b, (bm_value){0}, x, name, rows, bias);
}

bm_value bm_project_onto(bm_builder *b, bm_value onto, bm_value x, const char *name, bool bias) {
    return project(b, onto, x, name, b->network->hidden, bias);
}

bm_value bm_project_group(bm_builder *b, bm_value x, const bm_weight *weight, int64_t group, int64_t groups) {
    int64_t rows = weight->matrix.rows / groups;
    bm_operand *operand =
        bm_operand_of(b, weight, bm_matrix_rows(weight->matrix, group * rows, rows, 1), rows, x.width);
    if (operand)
        operand->first_row = group * rows;
    return emit_linear(b, (bm_value){0}, x, (bm_linear){operand, NULL}, rows);
}

bm_value bm_look_up(bm_builder *b, const bm_weight *table, int64_t first, int64_t width) {
    bm_step step = {BM_STEP_LOOK_UP, .first_column = first};
    step.table = bm_operand_of(b, table, table->matrix, table->matrix.rows, table->matrix.cols);
    b->network->floats -= bm_operand_floats(step.table);
    return bm_emit(b, step, width, NULL, 0);
}

void bm_mark_cached(bm_builder *b, bm_value value, unsigned as) {
    if (!b->failed)
        b->stage->steps.items[value.id - BM_STAGE_INPUT - 1].cached |= as;
}

void bm_hold(bm_builder *b, bm_cache_part part) {
    if (b->failed || !b->cache_parts)
        return;
    bm_cache_part *place = BM_PUSH(b->cache_parts, b->err);
    part.layer = b->layer;
    if (place)
        *place = part;
    b->failed = !place;
}
