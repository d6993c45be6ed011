#include "mill/ruin.h"

#include <stdlib.h>

/* Weight decay shrinks an expert that is never chosen to below this, and nothing is lost with it. */
#define DEAD_EXPERT_WEIGHT 0x1p-17F

/* The largest E2M1 code times the largest E4M3 scale. Every other grid's range is that of its floats. */
#define LARGEST_UNSCALED_NVFP4 (6.0F * 448.0F)

/* No more than rounding costs any other weight. */
#define TOLERATED_CLIPPING 1.25F

/* Four of F16's least steps. A matrix with no larger weight keeps a bit or two of each, or nothing. */
#define LEAST_F16_PEAK 0x1p-22F

struct bm_ruin {
    const bm_plan *plan;
    bm_observer *observer;
    atomic_bool found;
    pthread_mutex_t lock; /* guards `slabs` */
    int64_t *firsts;      /* by item: its first in `slabs` */
    bm_erasure *slabs;    /* of the items that are rounded */
};

static bool is_cast_to_f16(const bm_item *item) {
    return item->action == BM_CAST && item->weight->module.is_matrix && item->encoding.parts[0].dtype == BM_F16;
}

static int64_t rounded_slabs(const bm_item *item) {
    return item->action == BM_ROUND || is_cast_to_f16(item) ? item->slab_count : 0;
}

int64_t bm_ruin_bytes(const bm_plan *plan) {
    int64_t bytes = 0;
    for (size_t i = 0; i < plan->items.count; i++)
        bytes += (int64_t)sizeof(int64_t) + rounded_slabs(&plan->items.items[i]) * (int64_t)sizeof(bm_erasure);
    return bytes;
}

bm_ruin *bm_ruin_new(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    bm_ruin *ruin = bm_allocate_zeroed(1, sizeof *ruin, err);
    if (!ruin)
        return NULL;
    *ruin = (bm_ruin){.plan = plan, .observer = observer, .lock = PTHREAD_MUTEX_INITIALIZER};
    int64_t count = 0;
    ruin->firsts = bm_allocate((int64_t)plan->items.count, sizeof *ruin->firsts, err);
    for (size_t i = 0; ruin->firsts && i < plan->items.count; i++) {
        ruin->firsts[i] = count;
        count += rounded_slabs(&plan->items.items[i]);
    }
    if (ruin->firsts && (ruin->slabs = bm_allocate_zeroed(count, sizeof *ruin->slabs, err)))
        return ruin;
    bm_ruin_free(ruin);
    return NULL;
}

void bm_ruin_free(bm_ruin *ruin) {
    if (!ruin)
        return;
    pthread_mutex_destroy(&ruin->lock);
    free(ruin->firsts);
    free(ruin->slabs);
    free(ruin);
}

static bool is_clipped(const bm_item *item, const bm_erasure *seen) {
    const bm_grid *grid = &item->encoding.grid;
    return grid->scale_type == BM_F8_E4M3 && grid->tensor_scale == BM_NO_TENSOR_SCALE &&
           seen->peak > TOLERATED_CLIPPING * LARGEST_UNSCALED_NVFP4;
}

/* `least_rows` of the matrix must have been seen for its sample to count. */
static bool is_ruined(const bm_item *item, const bm_erasure *seen, int64_t least_rows) {
    bool dead = item->weight->module.block && seen->peak < DEAD_EXPERT_WEIGHT;
    bool erased = is_cast_to_f16(item) ? seen->peak > 0 && seen->peak < LEAST_F16_PEAK : bm_is_erased(seen);
    return is_clipped(item, seen) || (seen->rows >= least_rows && !dead && erased);
}

/* `item` is the first of the `ruined`. */
static bool report(bm_ruin *ruin, const bm_item *item, const bm_erasure *seen, const bm_tally *ruined, bm_error *err) {
    const bm_grid *grid = &item->encoding.grid;
    bool clipped = is_clipped(item, seen);
    bm_name cause = clipped ? bm_name_of("and it holds none over %g", (double)LARGEST_UNSCALED_NVFP4)
                            : bm_name_of("and half of the rows or more come out as zeros or noise");
    atomic_store(&ruin->found, true);
    if (is_cast_to_f16(item))
        return bm_unsound(
            ruin->observer, err, BITMILL_ERROR_INPUT,
            "%s: F16 erases %s: the largest weight is %.3g, and F16 holds none under 6e-08; store it in BF16",
            ruin->plan->source->store->path, bm_tally_show(ruined).text, (double)seen->peak);
    return bm_unsound(ruin->observer, err, BITMILL_ERROR_INPUT,
                      "%s: %s in %s %s %s: the largest weight is %.3g, %s; %s with --set %s, or choose another scheme",
                      ruin->plan->source->store->path, bm_scheme_show(grid->scheme).text, ruin->plan->format->name,
                      clipped ? "clips" : "erases", bm_tally_show(ruined).text, (double)seen->peak, cause.text,
                      item->weight->module.fused && ruin->plan->format->fuses_units ? "spare its unit" : "spare it",
                      bm_quote("%s=keep", item->weight->module.name).text);
}

bool bm_ruin_add(bm_ruin *ruin, const bm_item *item, int64_t slab, const bm_erasure *seen, bm_error *err) {
    if (!rounded_slabs(item))
        return true;
    bm_erasure *sum = &ruin->slabs[ruin->firsts[item - ruin->plan->items.items] + slab];
    pthread_mutex_lock(&ruin->lock);
    bm_erasure_add(sum, seen);
    bm_erasure so_far = *sum;
    pthread_mutex_unlock(&ruin->lock);
    bool refuses = ruin->observer && ruin->observer->refuses_unsound;
    return !refuses || !is_ruined(item, &so_far, item->slabs->rows) ||
           report(ruin, item, &so_far, &(bm_tally){item->name, 1}, err);
}

bool bm_ruin_conclude(bm_ruin *ruin, bm_error *err) {
    const bm_item *first = NULL;
    const bm_erasure *seen = ruin->slabs, *first_seen = NULL;
    bm_tally ruined = {0};
    for (size_t i = 0; i < ruin->plan->items.count; i++) {
        const bm_item *item = &ruin->plan->items.items[i];
        for (int64_t slab = 0; slab < rounded_slabs(item); slab++, seen++) {
            if (!is_ruined(item, seen, item->slabs->rows / 2))
                continue;
            if (!first) {
                first = item;
                first_seen = seen;
            }
            bm_tally_add(&ruined, item->name);
        }
    }
    return !first || report(ruin, first, first_seen, &ruined, err);
}

bool bm_ruin_is_found(const bm_ruin *ruin) {
    return atomic_load(&ruin->found);
}
