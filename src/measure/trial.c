#include "measure/trial.h"

#include "base/sizes.h"
#include "engine/random.h"
#include "scheme/noise.h"

#include <math.h>
#include <stdlib.h>

enum { STREAMS = 1 + BM_CHECKED_PLANS, SEED = 7 };

/* Every plan reads the same tokens as the clean model, so a few are enough to rank them. */
enum { WINDOWS = 4, LENGTH = 256 };

typedef struct trial {
    bm_copies copies;
    bm_batch text;
    uint8_t *bits; /* the copies' */
} trial;

bm_batch bm_trial_sizes(const bm_batch *text) {
    return (bm_batch){.windows = bm_min(text->windows, WINDOWS), .length = bm_min(text->length, LENGTH)};
}

int64_t bm_trial_bytes(const bm_network *network, const bm_machine *machine, const bm_batch *text) {
    const bm_batch sizes = bm_trial_sizes(text);
    return bm_copies_bytes(&(bm_copies){network, machine, &sizes, .streams = STREAMS});
}

/* The starts of a few windows, spread over the text. */
static bool shorten(trial *t, const bm_batch *text, bm_error *err) {
    const int64_t count = bm_trial_sizes(text).windows, length = bm_trial_sizes(text).length;
    bm_windows windows = {bm_allocate(count * length, sizeof(int32_t), err), count, length};
    for (int64_t i = 0; windows.ids && i < count; i++)
        memcpy(windows.ids + i * length, text->ids + i * text->windows / count * text->length,
               (size_t)length * sizeof(int32_t));
    bool ok = windows.ids && bm_batch_make(&t->text, t->copies.network, &windows, err);
    free(windows.ids);
    return ok;
}

/* ---- The plans ---- */

/* Every plan draws 3, 4 or 5 bits alike, so they differ in where the bits go and hardly in how many there are. The
 * experts of a stack go together. */
static bool draw_plan(trial *t, int plan, const double *sensitivity, uint64_t *seed, double *predicted, bm_error *err) {
    const bm_source *source = t->copies.network->source;
    bm_map stacks = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const char *stack = source->weights.items[i].module.stacked;
        if (sensitivity[i] < 0)
            continue;
        int64_t bits = stack ? bm_map_get(&stacks, stack) : -1;
        bits = bits < 0 ? 3 + (int)(3 * bm_random(seed)) : bits;
        ok = !stack || bm_map_put(&stacks, stack, bits, err);
        t->bits[(size_t)(1 + plan) * source->weights.count + i] = (uint8_t)bits;
        *predicted += sensitivity[i] * bm_scheme_noise(bm_trial_grid((int)bits).scheme, false);
    }
    bm_map_free(&stacks);
    return ok;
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

bool bm_check_prediction(const bm_network *network, const bm_machine *machine, const bm_batch *text,
                         const double *sensitivity, bm_prediction_check *check, bm_error *err) {
    uint64_t seed = SEED;
    trial t = {.copies = {network, machine, &t.text, .streams = STREAMS}};
    *check = (bm_prediction_check){0};
    bool ok = shorten(&t, text, err) &&
              (t.copies.bits = t.bits = bm_allocate_zeroed(STREAMS, network->source->weights.count, err));
    for (int plan = 0; ok && plan < BM_CHECKED_PLANS; plan++) {
        t.copies.first_layer[1 + plan] = -1;
        ok = draw_plan(&t, plan, sensitivity, &seed, &check->predicted[plan], err);
    }
    bm_progress_start(machine->observer, "checking the measurements", "steps",
                      network->stage_count - 2 + network->head_slices);
    ok = ok && bm_copies_run(&t.copies, err);
    memcpy(check->measured, t.copies.kl + 1, sizeof check->measured);
    check->rank_correlation = rank_correlation(check->predicted, check->measured, BM_CHECKED_PLANS);
    free(t.bits);
    bm_batch_free(&t.text);
    return ok;
}
