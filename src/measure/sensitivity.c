#include "measure/sensitivity.h"

#include "base/sizes.h"
#include "engine/random.h"
#include "measure/trial.h"
#include "scheme/noise.h"

#include <math.h>
#include <stdlib.h>

enum { PROBE_BITS = 4, SLOTS = BM_MAX_STREAMS - 1, BANDS = 6, HALVES = 2, PASSES = 3, SEED = 7 };

typedef struct study {
    bm_trial trial;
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
    memset(work->trial.first_layer, 0, sizeof work->trial.first_layer);
    work->trial.streams = 1;
    work->trial.layer_errors = NULL;
}

static void set_bits(study *work, int stream, size_t weight, int bits) {
    work->bits[(size_t)stream * work->count + weight] = (uint8_t)bits;
    work->trial.streams = (int)bm_max(work->trial.streams, stream + 1);
}

static int64_t pass_units(const study *work, bool with_head) {
    return work->source->layer_count + (with_head ? work->trial.network->head_slices : 0);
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
    work->trial.layer_errors = errors;
    bool ok = bm_trial_run(&work->trial, err);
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
    bm_trial *trial = &work->trial;
    int64_t layers = work->source->layer_count, bands = bm_min(BANDS, layers);
    size_t embedding = index_of(work, trial->network->embedding), head = index_of(work, trial->network->head[0]);
    int head_stream = head == embedding ? 1 : 2 + (int)bands * HALVES;
    double errors[BM_MAX_STREAMS] = {0};
    clear_streams(work);
    trial->first_layer[head_stream] = INT32_MAX;
    trial->first_layer[1] = -1;
    for (int64_t stream = 0; stream < bands * HALVES; stream++)
        trial->first_layer[2 + stream] = (int32_t)bm_ceil_div(stream / HALVES * layers, bands);
    set_bits(work, 1, embedding, PROBE_BITS);
    set_bits(work, head_stream, head, PROBE_BITS);
    for (size_t i = 0; i < work->count; i++) {
        if (work->stack[i] >= 0) {
            set_bits(work, band_stream(work, module_at(work, i)), i, PROBE_BITS);
            errors[band_stream(work, module_at(work, i))] += work->sensitivity[i];
        }
    }
    if (!bm_trial_run(trial, err))
        return false;
    for (size_t i = 0; i < work->count; i++) {
        int stream = work->stack[i] < 0 ? 0 : band_stream(work, module_at(work, i));
        if (errors[stream] > 0)
            work->sensitivity[i] *= trial->kl[stream] / errors[stream];
    }
    work->sensitivity[embedding] = can_probe(work, embedding) ? trial->kl[1] : -1;
    work->sensitivity[head] = can_probe(work, head) ? trial->kl[head_stream] : -1;
    return true;
}

/* Twice the distance of a value's rank from the middle one. Equal values share a rank. */
static int centred_rank(const double *values, int count, int index) {
    int rank = 0;
    for (int i = 0; i < count; i++)
        rank += (values[i] < values[index]) - (values[i] > values[index]);
    return rank;
}

static double rank_correlation(const double *a, const double *b, int count) {
    double products = 0, a_squares = 0, b_squares = 0;
    for (int i = 0; i < count; i++) {
        int x = centred_rank(a, count, i), y = centred_rank(b, count, i);
        products += x * y;
        a_squares += x * x;
        b_squares += y * y;
    }
    return products == 0 ? 0 : products / sqrt(a_squares * b_squares);
}

/* Every plan draws 3, 4 or 5 bits alike, so they differ in where the bits go and hardly in how many there are. */
static bool check_prediction(study *work, bm_prediction_check *check, bm_error *err) {
    uint64_t seed = SEED;
    clear_streams(work);
    *check = (bm_prediction_check){0};
    for (int plan = 0; plan < BM_CHECKED_PLANS; plan++) {
        const uint8_t *drawn = &work->bits[(size_t)(plan + 1) * work->count];
        work->trial.first_layer[plan + 1] = -1;
        for (size_t i = 0; i < work->count; i++) {
            if (work->sensitivity[i] < 0)
                continue;
            bool follows = work->stack[i] >= 0 && (size_t)work->stack[i] != i;
            set_bits(work, plan + 1, i, follows ? drawn[work->stack[i]] : PROBE_BITS - 1 + (int)(3 * bm_random(&seed)));
            check->predicted[plan] += work->sensitivity[i] * bm_scheme_noise(bm_trial_scheme(drawn[i]));
        }
    }
    if (!bm_trial_run(&work->trial, err))
        return false;
    memcpy(check->measured, work->trial.kl + 1, sizeof check->measured);
    check->rank_correlation = rank_correlation(check->predicted, check->measured, BM_CHECKED_PLANS);
    return true;
}

bool bm_measure_sensitivity(const bm_network *network, const bm_machine *machine, const bm_batch *batch, bool weighted,
                            double *sensitivity, bm_prediction_check *check, bm_error *err) {
    study work = {.source = network->source, .count = network->source->weights.count, .sensitivity = sensitivity};
    bool ok = (work.stack = bm_allocate((int64_t)work.count, sizeof(int32_t), err)) &&
              (work.slot = bm_allocate((int64_t)work.count, sizeof(int32_t), err)) &&
              (work.bits = bm_allocate(BM_MAX_STREAMS, work.count, err)) && find_stacks(&work, err);
    work.trial = (bm_trial){network, machine, batch, weighted, .bits = work.bits};
    bm_progress_start(machine->observer, "measuring", "steps",
                      pass_units(&work, false) + (PASSES - 1) * pass_units(&work, true));
    ok = ok && measure_layers(&work, err) && measure_bands(&work, err) && check_prediction(&work, check, err);
    free(work.stack);
    free(work.slot);
    free(work.bits);
    return ok;
}
