#include "measure/probing.h"

#include "base/sizes.h"
#include "measure/disturbed.h"

#include <stdlib.h>

enum { PROBE_BITS = 4, SLOTS = BM_MAX_STREAMS - 1, BANDS = 6, HALVES = 2 };

typedef struct study {
    bm_copies copies;
    const bm_source *source;
    size_t count;   /* of weights */
    int32_t *stack; /* for each weight, the first of its stack, or itself; -1 unless it is a layer's matrix to probe */
    int32_t *slot;  /* the place of that one among its layer's */
    uint8_t *bits;  /* [BM_MAX_STREAMS][count] */
    double *sensitivity;
} study;

static const bm_module *module_at(const study *work, size_t index) {
    return &work->source->weights.items[index].module;
}

/* Values that lie on so coarse a grid already would hardly move, and seem to matter little. */
static bool can_probe(const study *work, size_t index) {
    bm_scheme stored = bm_weight_scheme(&work->source->weights.items[index]);
    return !bm_scheme_is_integer(stored) || stored.bits > PROBE_BITS;
}

static bool find_stacks(study *work, bm_error *err) {
    bm_map firsts = {0};
    int32_t layer = -1, slots = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < work->count; i++) {
        const bm_module *module = module_at(work, i);
        work->stack[i] = -1;
        if (!module->is_matrix || module->layer < 0 || !bm_role_is_body(module->role) || !can_probe(work, i))
            continue;
        int64_t first = module->stacked ? bm_map_get(&firsts, module->stacked) : -1;
        slots = module->layer == layer ? slots : 0;
        layer = module->layer;
        work->stack[i] = (int32_t)(first < 0 ? (int64_t)i : first);
        work->slot[i] = first < 0 ? slots++ % SLOTS : work->slot[first];
        ok = first >= 0 || !module->stacked || bm_map_put(&firsts, module->stacked, (int64_t)i, err);
    }
    bm_map_free(&firsts);
    return ok;
}

static void clear_streams(study *work) {
    memset(work->bits, 0, BM_MAX_STREAMS * work->count);
    memset(work->copies.first_layer, 0, sizeof work->copies.first_layer);
    work->copies.streams = 1;
    work->copies.layer_errors = NULL;
}

static void set_bits(study *work, int stream, size_t weight, int bits) {
    work->bits[(size_t)stream * work->count + weight] = (uint8_t)bits;
    work->copies.streams = (int)bm_max(work->copies.streams, stream + 1);
}

static int64_t pass_units(const study *work, bool with_head) {
    return work->source->layer_count + (with_head ? work->copies.network->head_slices : 0);
}

static int64_t cell_of(const study *work, size_t index) {
    return (1 + work->slot[index]) * (int64_t)work->source->layer_count + module_at(work, index)->layer;
}

/* Leaves each weight's share of its layer's error in `sensitivity`. In a layer of more stacks and matrices than there
 * are slots, those of one slot share equally. One that left no error took no part in the pass, and is probed no more.
 */
static bool measure_layers(study *work, bm_error *err) {
    int64_t cells = BM_MAX_STREAMS * (int64_t)work->source->layer_count;
    double *errors = bm_allocate_zeroed(2 * cells + (int64_t)work->count, sizeof *errors, err);
    if (!errors)
        return false;
    double *stacks = errors + cells, *members = stacks + cells; /* of each cell, and of each stack */
    clear_streams(work);
    for (size_t i = 0; i < work->count; i++) {
        if (work->stack[i] >= 0) {
            set_bits(work, 1 + work->slot[i], i, PROBE_BITS);
            stacks[cell_of(work, i)] += (size_t)work->stack[i] == i;
            members[work->stack[i]]++;
        }
    }
    work->copies.layer_errors = errors;
    bool ok = bm_copies_run(&work->copies, err);
    for (size_t i = 0; i < work->count; i++) {
        if (work->stack[i] >= 0 && errors[cell_of(work, i)] == 0)
            work->stack[i] = -1;
        work->sensitivity[i] =
            work->stack[i] < 0 ? -1 : errors[cell_of(work, i)] / stacks[cell_of(work, i)] / members[work->stack[i]];
    }
    free(errors);
    return ok;
}

/* After the clean stream and the embedding's. */
static int band_stream(const study *work, const bm_module *module) {
    int64_t layers = work->source->layer_count, band = module->layer * bm_min(BANDS, layers) / layers;
    bool attends = module->role == BM_ROLE_ATTENTION || module->role == BM_ROLE_LINEAR_ATTENTION;
    return 2 + (int)band * HALVES + !attends;
}

static size_t index_of(const study *work, const bm_operand *operand) {
    return (size_t)(operand->weight - work->source->weights.items);
}

static bool measure_bands(study *work, bm_error *err) {
    bm_copies *copies = &work->copies;
    int64_t layers = work->source->layer_count, bands = bm_min(BANDS, layers);
    size_t embedding = index_of(work, copies->network->embedding), head = index_of(work, copies->network->head[0]);
    int head_stream = head == embedding ? 1 : 2 + (int)bands * HALVES;
    double errors[BM_MAX_STREAMS] = {0};
    clear_streams(work);
    copies->first_layer[head_stream] = INT32_MAX;
    copies->first_layer[1] = -1;
    for (int64_t stream = 0; stream < bands * HALVES; stream++)
        copies->first_layer[2 + stream] = (int32_t)bm_ceil_div(stream / HALVES * layers, bands);
    set_bits(work, 1, embedding, PROBE_BITS);
    set_bits(work, head_stream, head, PROBE_BITS);
    for (size_t i = 0; i < work->count; i++) {
        if (work->stack[i] >= 0) {
            set_bits(work, band_stream(work, module_at(work, i)), i, PROBE_BITS);
            errors[band_stream(work, module_at(work, i))] += work->sensitivity[i];
        }
    }
    if (!bm_copies_run(copies, err))
        return false;
    for (size_t i = 0; i < work->count; i++) {
        int stream = work->stack[i] < 0 ? 0 : band_stream(work, module_at(work, i));
        if (errors[stream] > 0)
            work->sensitivity[i] *= copies->kl[stream] / errors[stream];
    }
    work->sensitivity[embedding] = can_probe(work, embedding) ? copies->kl[1] : -1;
    work->sensitivity[head] = can_probe(work, head) ? copies->kl[head_stream] : -1;
    return true;
}

bool bm_probe_sensitivity(const bm_network *network, const bm_machine *machine, const bm_batch *text, bool weighted,
                          double *sensitivity, bm_error *err) {
    study work = {.source = network->source, .count = network->source->weights.count, .sensitivity = sensitivity};
    bool ok = (work.stack = bm_allocate((int64_t)work.count, sizeof(int32_t), err)) &&
              (work.slot = bm_allocate((int64_t)work.count, sizeof(int32_t), err)) &&
              (work.bits = bm_allocate(BM_MAX_STREAMS, work.count, err)) && find_stacks(&work, err);
    work.copies = (bm_copies){network, machine, text, weighted, .bits = work.bits};
    bm_progress_start(machine->observer, "measuring", "steps", pass_units(&work, false) + pass_units(&work, true));
    ok = ok && measure_layers(&work, err) && measure_bands(&work, err);
    free(work.stack);
    free(work.slot);
    free(work.bits);
    return ok;
}
