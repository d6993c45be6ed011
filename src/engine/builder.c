#include "engine/builder.h"

#include "base/quantity.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Small enough that a product of three sizes fits 64 bits, and that floats count places exactly. */
enum { LARGEST_SIZE = 1 << 20, LARGEST_WIDTH = 1 << 24, NAME_BYTES = 256 };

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

void bm_refuse(bm_builder *b, const char *key, const char *value) {
    if (!b->failed)
        bm_error_set(b->err, BITMILL_ERROR_UNSUPPORTED,
                     "%s: config.json sets %s to %s, which bitmill's forward pass lacks; the commands that need no "
                     "text still work",
                     b->network->source->store->path, key, value ? value : "something else");
    b->failed = true;
}

/* Copies the first spelling in `*rest` and moves past it. False when none is left. */
static bool next_spelling(const char **rest, char spelling[NAME_BYTES]) {
    if (!**rest)
        return false;
    size_t length = strcspn(*rest, "|");
    snprintf(spelling, NAME_BYTES, "%.*s", (int)length, *rest);
    *rest += length + ((*rest)[length] == '|');
    return true;
}

/* ---- config.json ---- */

const bm_json *bm_setting(const bm_builder *b, const char *key) {
    const bm_json *value = NULL;
    for (char spelling[NAME_BYTES]; !value && next_spelling(&key, spelling);)
        value = bm_json_get(b->config, spelling);
    return value;
}

static int64_t size_from(bm_builder *b, const char *key, int64_t least) {
    int64_t size = bm_json_integer(bm_setting(b, key), -1);
    bool sound = bm_insist(b, size >= least && size <= LARGEST_SIZE, "config.json needs %.*s, a number from %d to %d",
                           (int)strcspn(key, "|"), key, (int)least, LARGEST_SIZE);
    return sound ? size : 1;
}

int64_t bm_size(bm_builder *b, const char *key) {
    return size_from(b, key, 1);
}

int64_t bm_size_or(bm_builder *b, const char *key, int64_t otherwise) {
    return bm_setting(b, key) ? size_from(b, key, 0) : otherwise;
}

float bm_real_or(bm_builder *b, const char *key, double otherwise) {
    const bm_json *value = bm_setting(b, key);
    float real = (float)(value ? bm_json_real(value, NAN) : otherwise);
    return bm_insist(b, !value || isfinite(real), "%s in config.json is not a finite number", key) ? real : 1;
}

bool bm_flag_or(bm_builder *b, const char *key, bool otherwise) {
    const bm_json *value = bm_setting(b, key);
    bm_insist(b, !value || bm_json_type_of(value) == BM_JSON_BOOLEAN, "%s in config.json is not true or false", key);
    return bm_json_boolean(value, otherwise);
}

const char *bm_word(bm_builder *b, const char *key) {
    const bm_json *value = bm_setting(b, key);
    bm_insist(b, !value || bm_json_string(value), "%s in config.json is not a string", key);
    return bm_json_string(value);
}

const char *bm_layer_word(bm_builder *b, const char *key) {
    const bm_json *list = bm_setting(b, key);
    const char *word = bm_json_string(bm_json_at(list, (size_t)b->layer));
    bm_insist(b, !list || word, "%s in config.json has no string for layer %d", key, b->layer);
    return word;
}

/* ---- Tensors ---- */

size_t bm_enter(bm_builder *b, const char *name) {
    size_t outer = strlen(b->scope);
    snprintf(b->scope + outer, sizeof b->scope - outer, "%s.", name);
    return outer;
}

void bm_leave(bm_builder *b, size_t outer) {
    b->scope[outer] = '\0';
}

static const bm_weight *find_with(const bm_builder *b, const char *name, const char *suffix) {
    const bm_source *source = b->network->source;
    const bm_weight *weight = NULL;
    for (char spelling[NAME_BYTES], full[2 * NAME_BYTES]; !weight && next_spelling(&name, spelling);) {
        snprintf(full, sizeof full, "%s%s%s", b->scope, spelling, suffix);
        weight = b->layer < 0 ? bm_source_beside_layers(source, full) : bm_source_in_layer(source, b->layer, full);
    }
    return weight;
}

static const bm_weight *find(const bm_builder *b, const char *name) {
    const bm_weight *weight = find_with(b, name, ".weight");
    return weight ? weight : find_with(b, name, "");
}

bool bm_has(const bm_builder *b, const char *name) {
    return find(b, name) != NULL;
}

static const bm_weight *require(bm_builder *b, const char *name) {
    const bm_weight *weight = find(b, name);
    if (b->layer < 0)
        bm_insist(b, weight, "there is no tensor %s%s beside the layers", b->scope, name);
    else
        bm_insist(b, weight, "layer %d has no tensor %s%s", b->layer, b->scope, name);
    return b->failed ? NULL : weight;
}

int64_t bm_rows_of(bm_builder *b, const char *name) {
    const bm_weight *weight = require(b, name);
    return weight ? weight->matrix.rows : 1;
}

static void *allocate(bm_builder *b, size_t bytes) {
    void *memory = b->failed ? NULL : bm_arena_allocate(&b->network->arena, 1, bytes, b->err);
    b->failed = !memory;
    return memory;
}

bm_operand *bm_operand_of(bm_builder *b, const bm_weight *weight, bm_matrix matrix, int64_t rows, int64_t cols) {
    bool exact = cols && weight->module.is_matrix;
    cols = cols ? cols : 1;
    int64_t floats = 0;
    bool fits = bm_checked_multiply(rows, cols, &floats) && matrix.rows * matrix.cols == floats && floats > 0;
    bm_insist(b, fits && (!exact || matrix.rows == rows), "%s is %s, where %s was expected", weight->module.name,
              bm_show_shape((int64_t[]){matrix.rows, matrix.cols}, 2).text,
              bm_show_shape((int64_t[]){rows, cols}, 2).text);
    bm_operand *operand = allocate(b, sizeof *operand);
    if (!operand)
        return NULL;
    b->used[weight - b->network->source->weights.items] = true;
    b->network->floats += floats;
    *operand = (bm_operand){weight, matrix, rows, cols, .expert = -1, .id = b->network->operand_count++};
    return operand;
}

bm_operand *bm_constant(bm_builder *b, const char *name, int64_t floats) {
    const bm_weight *weight = require(b, name);
    return weight ? bm_operand_of(b, weight, weight->matrix, floats, 0) : NULL;
}

/* ---- Steps ---- */

bm_value bm_emit(bm_builder *b, bm_step step, int64_t width, const void *settings, size_t settings_size) {
    const bm_value nothing = {BM_STAGE_INPUT, 1};
    bm_insist(b, width > 0 && width <= LARGEST_WIDTH, "config.json implies activations of width %lld",
              (long long)width);
    void *copy = settings ? allocate(b, settings_size) : NULL;
    if (b->failed)
        return nothing;
    bm_step *slot = BM_PUSH(&b->stage->steps, b->err);
    b->failed = !slot;
    if (!slot)
        return nothing;
    *slot = step;
    slot->settings = copy ? memcpy(copy, settings, settings_size) : NULL;
    slot->out = (bm_value){BM_STAGE_INPUT + (int32_t)b->stage->steps.count, width};
    return slot->out;
}

float bm_residual_gain(bm_builder *b, bm_value onto) {
    return onto.id ? bm_real_or(b, "residual_multiplier", 1) : 1;
}

static bm_value emit_linear(bm_builder *b, bm_value onto, bm_value x, bm_linear linear, int64_t rows) {
    bm_linear *kept = allocate(b, sizeof *kept);
    if (kept)
        *kept = linear;
    b->network->active_floats += bm_operand_floats(linear.matrix);
    bm_step step = {BM_STEP_LINEAR, .in = {x, onto}, .linears = kept, .gain = bm_residual_gain(b, onto)};
    return bm_emit(b, step, rows, NULL, 0);
}

static bm_value project(bm_builder *b, bm_value onto, bm_value x, const char *name, int64_t rows) {
    const bm_weight *weight = require(b, name), *bias = find_with(b, name, ".bias");
    if (bias && weight && weight->module.role == BM_ROLE_ROUTER && !bm_flag_or(b, "router_logit_bias", false))
        bias = NULL; /* such a bias only steers the choice */
    bm_linear linear = {weight ? bm_operand_of(b, weight, weight->matrix, rows, x.width) : NULL,
                        bias ? bm_operand_of(b, bias, bias->matrix, rows, 0) : NULL};
    return emit_linear(b, onto, x, linear, rows);
}

bm_value bm_project(bm_builder *b, bm_value x, const char *name, int64_t rows) {
    return project(b, (bm_value){0}, x, name, rows);
}

bm_value bm_project_onto(bm_builder *b, bm_value onto, bm_value x, const char *name) {
    return project(b, onto, x, name, b->network->hidden);
}

bm_value bm_project_group(bm_builder *b, bm_value x, const char *name, int64_t rows, int64_t group, int64_t groups) {
    const bm_weight *weight = require(b, name);
    bm_operand *operand = NULL;
    if (weight && bm_insist(b, weight->matrix.rows == rows * groups, "%s has %lld rows, where %lld were expected",
                            weight->module.name, (long long)weight->matrix.rows, (long long)rows * groups))
        operand = bm_operand_of(b, weight, bm_matrix_rows(weight->matrix, group * rows, rows, 1), rows, x.width);
    if (operand)
        operand->first_row = group * rows;
    return emit_linear(b, (bm_value){0}, x, (bm_linear){operand, NULL}, rows);
}

void bm_mark_cached(bm_builder *b, bm_value value, unsigned as) {
    if (!b->failed)
        b->stage->steps.items[value.id - BM_STAGE_INPUT - 1].cached |= as;
}
