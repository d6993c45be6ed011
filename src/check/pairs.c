#include "check/pairs.h"

#include "base/sizes.h"
#include "check/smoothed.h"
#include "source/stretches.h"

#include <stdlib.h>

enum { WINDOW = 2 << 20 };

/* A wrapper is published under older names and newer, which a naming makes one, and gives back as one of them. */
static const bm_weight *find_respelled(const bm_source *other, const char *name) {
    const bm_weight *found = bm_source_find_alias(other, name);
    bm_text there = {0}, back = {0};
    for (int i = 0; !found && i < BM_CONVENTION_COUNT; i++) {
        const bm_naming *naming = &other->family->namings[i];
        bm_text_clear(&there);
        bm_text_clear(&back);
        bm_naming_rename(naming, name, &there);
        bm_naming_undo(naming, bm_text_string(&there), &back);
        found = bm_source_find(other, bm_text_string(other->naming ? &back : &there));
    }
    bm_text_free(&there);
    bm_text_free(&back);
    return found;
}

/* A runtime that names every tensor anew gives several spellings one name, and gives back only the first. */
static const bm_weight *find_renamed(const bm_source *other, const bm_weight *weight) {
    const bm_weight *found = NULL, *end = other->weights.items + other->weights.count;
    bm_text wanted = {0}, name = {0};
    for (int i = 0; i < BM_CONVENTION_COUNT; i++) {
        const bm_naming *naming = &other->family->namings[i];
        if (!BM_CONVENTIONS[i].renames_all || bm_starts_with(weight->stored->name, weight->module.name))
            continue;
        bm_text_clear(&wanted);
        bm_naming_rename(naming, bm_module_tensor(&weight->module).text, &wanted);
        for (const bm_weight *one = other->weights.items; !found && one < end; one++) {
            if (one->module.layer != weight->module.layer || one->module.block)
                continue;
            bm_text_clear(&name);
            bm_naming_rename(naming, bm_module_tensor(&one->module).text, &name);
            found = name.length && bm_equal(bm_text_string(&name), bm_text_string(&wanted)) ? one : NULL;
        }
    }
    bm_text_free(&wanted);
    bm_text_free(&name);
    return found;
}

const bm_weight *bm_counterpart(const bm_source *other, const bm_weight *weight, int32_t index, bm_matrix *matrix) {
    const bm_module *module = &weight->module;
    int32_t expert = module->stack ? index : module->expert;
    if (module->block && module->layer >= 0 && module->projection != BM_NO_PROJECTION)
        return bm_source_expert(other, module->layer, expert, module->projection, !module->is_matrix, matrix);
    const bm_weight *found = bm_source_find(other, bm_module_tensor(module).text);
    if (found && module->block && found + 1 < other->weights.items + other->weights.count &&
        found->module.projection != module->projection && found[1].stored == found->stored)
        found++; /* the second half of a fused stack */
    found = found ? found : find_respelled(other, bm_module_tensor(module).text);
    found = found || module->block ? found : find_renamed(other, weight);
    if (!found && module->block) /* a tower's experts, which one of the two stores one by one */
        found =
            bm_source_find(other, module->stack ? bm_name_of("%s.%d.%s.weight", module->block, index, module->leaf).text
                                                : bm_name_of("%s.weight", module->stacked).text);
    if (!found && module->is_matrix && (module->role == BM_ROLE_HEAD || module->role == BM_ROLE_EMBEDDING) &&
        other->tied)
        found = module->role == BM_ROLE_HEAD ? other->embedding : NULL;
    if (!found || (found->module.stack && expert >= found->module.stack))
        return NULL;
    *matrix = bm_weight_matrix(found, found->module.stack ? expert : 0);
    return found;
}

static bool is_readable(const bm_weight *weight) {
    bm_dtype dtype = weight->stored->parts[0]->dtype;
    return weight->stored->format ||
           (weight->stored->parts[0]->bytes && (bm_dtype_is_plain_float(dtype) || dtype >= BM_BOOL));
}

static int64_t worker_bytes(const bm_matrix *model, const bm_matrix *source) {
    return bm_comparer_bytes(model->cols) + bm_reader_bytes(model, WINDOW) + bm_reader_bytes(source, WINDOW);
}

/* Some formats scatter a matrix's rows, which takes a window and a copy of it. */
int64_t bm_pair_bytes(const bm_matrix *source) {
    return worker_bytes(source, source) + 2 * (int64_t)WINDOW;
}

/* Without the rows that a naming has a table padded with. */
static bm_matrix unpadded(const bm_pairs *pairs, const bm_weight *weight, int32_t index, const bm_matrix *source) {
    bm_matrix model = bm_weight_matrix(weight, index);
    bool padded = model.rows > source->rows &&
                  bm_naming_has(pairs->model->naming, BM_NAMING_PADDED, bm_module_tensor(&weight->module).text);
    return padded ? bm_matrix_rows(model, 0, source->rows, 1) : model;
}

bool bm_pairs_add(bm_pairs *pairs, const bm_weight *weight, bm_matrix *misfit, bm_error *err) {
    *misfit = (bm_matrix){0};
    for (int32_t index = 0; is_readable(weight) && index < bm_max(weight->module.stack, 1); index++) {
        bm_matrix source;
        const bm_weight *other = bm_counterpart(pairs->source, weight, index, &source);
        if (!other || !is_readable(other))
            continue;
        const bm_matrix model = unpadded(pairs, weight, index, &source);
        if (source.rows != model.rows || source.cols != model.cols) {
            *misfit = source;
            return true;
        }
        bm_pair *pair = BM_PUSH(&pairs->list, err);
        if (!pair)
            return false;
        *pair = (bm_pair){.weight = weight, .source = other, .index = index};
        pairs->elements += model.rows * model.cols;
        pairs->worker_bytes = bm_max(pairs->worker_bytes, worker_bytes(&model, &source));
    }
    return true;
}

bool bm_pair_compare(const bm_pairs *pairs, const bm_pair *pair, bm_comparer *comparer, const bm_smoothing *smoothing,
                     bm_observer *observer, bm_difference *difference, bm_error *err) {
    bm_matrix source = {0};
    bm_counterpart(pairs->source, pair->weight, pair->index, &source);
    const bm_matrix model = unpadded(pairs, pair->weight, pair->index, &source);
    bm_scheme scheme = bm_weight_scheme(pair->weight);
    bool by_groups = scheme.group && bm_matrix_is_direct(&model) && !pair->weight->stored->reordered &&
                     model.cols % scheme.group == 0;
    int64_t group = !bm_scheme_is_quantized(scheme) ? 0 : by_groups ? scheme.group : model.cols;
    return bm_compare_matrices(comparer, &model, &source, group, pairs->will_shift && model.addend != 0, smoothing,
                               observer, difference, err);
}

typedef struct comparison {
    bm_pairs *pairs;
    bm_comparer *comparers; /* one for each worker */
    bm_observer *observer;
} comparison;

static bool run_pair(void *context, int64_t index, int worker, bm_error *err) {
    const comparison *state = context;
    bm_pair *pair = &state->pairs->list.items[index];
    return bm_pair_compare(state->pairs, pair, &state->comparers[worker], NULL, state->observer, &pair->difference,
                           err);
}

static bool run_layer(void *context, int64_t index, int worker, bm_error *err) {
    const comparison *state = context;
    return bm_allow_for_smoothing(state->pairs, (int32_t)index, &state->comparers[worker], state->observer, err);
}

/* Has one side, if it is on a hub, fetched ahead within `room`. Without enough of that, reading is only slower. */
static bool read_ahead(const bm_pairs *pairs, const bm_source *side, int64_t room, int workers, bm_error *err) {
    bm_stretches stretches = {0};
    int64_t swept = 0;
    bool ok = true;
    for (size_t i = 0; ok && bm_store_is_remote(side->store) && i < pairs->list.count; i++) {
        const bm_pair *pair = &pairs->list.items[i];
        bm_matrix matrix = bm_weight_matrix(pair->weight, pair->index);
        if (side == pairs->source)
            bm_counterpart(side, pair->weight, pair->index, &matrix);
        swept = bm_max(swept, bm_matrix_swept_bytes(&matrix));
        ok = bm_matrix_add_stretches(side->store, &matrix, &stretches, err);
    }
    int64_t spare = bm_min(room - swept, BM_MOST_READ_AHEAD);
    ok = ok && (!stretches.count || spare < BM_LEAST_READ_AHEAD ||
                bm_store_expect(side->store, &stretches, bm_read_ahead_shape_for(swept + spare, swept, workers), err));
    free(stretches.items);
    return ok;
}

static bool stop_reading_ahead(const bm_source *side, bm_error *err) {
    return bm_store_expect(side->store, &(bm_stretches){0}, (bm_read_ahead_shape){0}, err);
}

bool bm_pairs_compare(bm_pairs *pairs, const bm_machine *machine, bm_error *err) {
    int64_t bytes = bm_max(pairs->worker_bytes, 1);
    if (!bm_machine_require(machine, bytes, "comparing this model with its source", err))
        return false;
    bm_progress_start(machine->observer, "comparing with the source", "weights", pairs->elements);
    int workers = (int)bm_max(1, bm_min(bm_pool_size(machine->pool), bm_machine_room(machine) / bytes));
    comparison state = {pairs, bm_allocate_zeroed(workers, sizeof(bm_comparer), err), machine->observer};
    int64_t room = (bm_machine_room(machine) - workers * bytes) / 3;
    bool ok = state.comparers && read_ahead(pairs, pairs->model, room, workers, err) &&
              read_ahead(pairs, pairs->source, room, workers, err);
    for (int i = 0; ok && i < workers; i++)
        ok = (state.comparers[i].readers[0] = bm_reader_new(pairs->model->store, machine->kernels, WINDOW, err)) &&
             (state.comparers[i].readers[1] = bm_reader_new(pairs->source->store, machine->kernels, WINDOW, err));
    ok = ok && bm_pool_run_on(machine->pool, workers, (int64_t)pairs->list.count, run_pair, &state, err) &&
         stop_reading_ahead(pairs->model, err) && stop_reading_ahead(pairs->source, err) &&
         bm_pool_run_on(machine->pool, workers, pairs->model->layer_count, run_layer, &state, err);
    for (int i = 0; state.comparers && i < workers; i++)
        bm_comparer_free(&state.comparers[i]);
    free(state.comparers);
    return ok;
}
