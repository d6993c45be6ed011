#include "store/overlay.h"

#include "base/sizes.h"
#include "store/file_kinds.h"
#include "store/pruning.h"

#include <math.h>
#include <stdlib.h>

enum { BAND_ROWS = 4096, RUN = 1024, WINDOW = 4096, SHARE_OF_CAP = 16 };

/* The factors of one band of an update's rows: [rank][cols.count], and then [rows of the band][rank]. */
typedef struct slot {
    const bm_update *update; /* NULL if it holds nothing */
    int64_t band, last_used;
    int users;
    bool loading;
    float *values;
} slot;

typedef struct bm_slots {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int64_t clock;
    float *values;
    int count;
    slot items[];
} bm_slots;

bool bm_overlay_prepare(bm_store *store, int readers, int64_t memory, bm_error *err) {
    bm_overlay *overlay = store->overlay;
    int64_t floats = 1;
    for (size_t i = 0; i < store->tensors.count; i++)
        for (const bm_update *update = overlay->changes[i].updates; update; update = update->next)
            floats = bm_max(floats, update->rank * (update->cols.count + bm_min(update->rows.count, BAND_ROWS)));
    int64_t affordable = memory / SHARE_OF_CAP / floats / (int64_t)sizeof(float);
    int count = (int)bm_max(1, bm_min(2 * (int64_t)readers, affordable)); /* a row may have a gate's and an up's */
    bm_slots *slots = overlay->slots = bm_allocate_zeroed(1, sizeof *slots + (size_t)count * sizeof(slot), err);
    if (!slots)
        return false;
    pthread_mutex_init(&slots->lock, NULL);
    pthread_cond_init(&slots->changed, NULL);
    slots->count = count;
    slots->values = bm_allocate_zeroed(count * floats, sizeof(float), err);
    for (int i = 0; slots->values && i < count; i++)
        slots->items[i].values = slots->values + i * floats;
    return slots->values != NULL;
}

void bm_overlay_free(bm_overlay *overlay) {
    if (!overlay)
        return;
    if (overlay->slots) {
        pthread_mutex_destroy(&overlay->slots->lock);
        pthread_cond_destroy(&overlay->slots->changed);
        free(overlay->slots->values);
    }
    free(overlay->slots);
    free(overlay->files.tensors.items);
    bm_arena_free(&overlay->arena);
    bm_json_free(overlay->config);
    bm_store_close(overlay->adapter);
    free(overlay);
}

const bm_change *bm_overlay_change(const bm_store *store, const bm_tensor *tensor) {
    const bm_tensors *whole = store->pruning ? &store->pruning->whole : &store->tensors;
    const bm_change *change = store->overlay ? &store->overlay->changes[tensor - whole->items] : NULL;
    return change && (change->replacement || change->updates) ? change : NULL;
}

/* ---- Reading the adapter ---- */

/* At most WINDOW elements. */
static bool read_floats(const bm_overlay *overlay, const bm_tensor *tensor, int64_t first, int64_t count, float *values,
                        bm_error *err) {
    float stored[WINDOW];
    int64_t size = bm_dtype_bytes(tensor->dtype);
    return bm_store_read(overlay->adapter, tensor, first * size, stored, count * size, err) &&
           (isfinite(overlay->kernels.widen[tensor->dtype](stored, values, (size_t)count)) ||
            bm_fail(err, BITMILL_ERROR_INPUT,
                    "%s: tensor %s holds a NaN or an infinity; take a checkpoint from before the training diverged",
                    bm_store_file_of(overlay->adapter, tensor), tensor->name));
}

bool bm_overlay_replace(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                        bm_error *err) {
    const bm_overlay *overlay = store->overlay;
    const bm_tensor *replacement = bm_overlay_change(store, tensor)->replacement;
    if (!bm_dtype_is_plain_float(tensor->dtype))
        return bm_store_read(overlay->adapter, replacement, offset, data, bytes, err);
    float values[WINDOW];
    int64_t size = bm_dtype_bytes(tensor->dtype);
    for (int64_t done = 0; done < bytes; done += WINDOW * size) {
        int64_t count = bm_min(WINDOW, (bytes - done) / size);
        if (!read_floats(overlay, replacement, (offset + done) / size, count, values, err))
            return false;
        overlay->kernels.narrow[tensor->dtype](values, (char *)data + done, (size_t)count);
    }
    return true;
}

/* One index of a copy: its extent, and its steps in the factor and in the copy. */
typedef struct stride {
    int64_t count, from, to;
} stride;

/* Goes through the tensor in its own order, a window at a time. */
static bool gather(const bm_overlay *overlay, const bm_tensor *tensor, int64_t start, stride a, stride b, float *to,
                   bm_error *err) {
    stride outer = a.from > b.from ? a : b, inner = a.from > b.from ? b : a;
    int64_t end = start + (a.count - 1) * a.from + (b.count - 1) * b.from + 1, first = 0, held = 0;
    float window[WINDOW];
    for (int64_t i = 0; i < outer.count; i++) {
        for (int64_t j = 0; j < inner.count; j++) {
            int64_t at = start + i * outer.from + j * inner.from;
            if (tensor && (at < first || at >= first + held)) {
                first = at;
                held = bm_min(WINDOW, end - at);
                if (!read_floats(overlay, tensor, first, held, window, err))
                    return false;
            }
            to[i * outer.to + j * inner.to] = tensor ? window[at - first] : 1;
        }
    }
    return true;
}

static bool load(const bm_overlay *overlay, const bm_update *update, int64_t band, float *values, bm_error *err) {
    const bm_factor *left = &update->rows.factor, *right = &update->cols.factor;
    int64_t rank = update->rank, cols = update->cols.count, first = band * BAND_ROWS;
    return gather(overlay, right->tensor, right->start, (stride){rank, right->rank_step, cols},
                  (stride){cols, right->line_step, 1}, values, err) &&
           gather(overlay, left->tensor, left->start + first * left->line_step, (stride){rank, left->rank_step, 1},
                  (stride){bm_min(BAND_ROWS, update->rows.count - first), left->line_step, rank}, values + rank * cols,
                  err);
}

/* ---- Slots ---- */

/* The one that has the band, or else the one longest unused; NULL if the caller must wait. */
static slot *choose(bm_slots *slots, const bm_update *update, int64_t band) {
    slot *oldest = NULL;
    for (slot *one = slots->items; one < slots->items + slots->count; one++) {
        if (one->update == update && one->band == band)
            return one->loading ? NULL : one;
        if (!one->users && (!oldest || one->last_used < oldest->last_used))
            oldest = one;
    }
    return oldest;
}

/* A thread holds one slot at a time, so waiting ends. */
static slot *acquire(const bm_overlay *overlay, const bm_update *update, int64_t band, bm_error *err) {
    bm_slots *slots = overlay->slots;
    slot *one = NULL;
    pthread_mutex_lock(&slots->lock);
    while (!(one = choose(slots, update, band)))
        pthread_cond_wait(&slots->changed, &slots->lock);
    bool ok = one->update == update && one->band == band;
    one->users++;
    one->last_used = ++slots->clock;
    if (!ok) {
        one->update = update;
        one->band = band;
        one->loading = true;
        pthread_mutex_unlock(&slots->lock);
        ok = load(overlay, update, band, one->values, err);
        pthread_mutex_lock(&slots->lock);
        one->loading = false;
        if (!ok)
            *one = (slot){.values = one->values};
        pthread_cond_broadcast(&slots->changed);
    }
    pthread_mutex_unlock(&slots->lock);
    return ok ? one : NULL;
}

static void release(bm_slots *slots, slot *one) {
    pthread_mutex_lock(&slots->lock);
    if (!--one->users)
        pthread_cond_broadcast(&slots->changed);
    pthread_mutex_unlock(&slots->lock);
}

/* ---- Merging ---- */

/* The elements from `first` to before `end` of a tensor, in memory. */
typedef struct reading {
    const bm_kernels *kernels;
    bm_dtype dtype;
    char *data;
    int64_t first, end;
} reading;

/* How many of the axis's lines lie before `position`. */
static int64_t lines_before(const bm_axis *axis, int64_t position) {
    return position <= axis->first ? 0 : bm_min(axis->count, bm_ceil_div(position - axis->first, axis->step));
}

/* Of the update's row `row`, those of its columns from `col` to before `end` that have been read. They span at most RUN
 * elements. An element's sum runs in the order of the rank, so its value does not depend on how reads are cut. */
static void merge_run(const reading *read, const slot *factors, int64_t row, int64_t col, int64_t end) {
    const bm_update *update = factors->update;
    const bm_axis *cols = &update->cols;
    int64_t start = (update->rows.first + row * update->rows.step) * update->width;
    col = bm_max(col, lines_before(cols, read->first - start));
    int64_t count = bm_min(end, lines_before(cols, read->end - start)) - col;
    if (count <= 0)
        return;
    float sums[RUN], values[RUN];
    const float *left = factors->values + update->rank * (cols->count + row % BAND_ROWS);
    read->kernels->scale(sums, factors->values + col, left[0], count);
    for (int64_t k = 1; k < update->rank; k++)
        read->kernels->accumulate(sums, factors->values + k * cols->count + col, left[k], count);
    char *stored = read->data + (start + cols->first + col * cols->step - read->first) * bm_dtype_bytes(read->dtype);
    size_t span = (size_t)((count - 1) * cols->step + 1);
    read->kernels->widen[read->dtype](stored, values, span);
    if (cols->step == 1 && !update->overwrites)
        read->kernels->accumulate(values, sums, update->scale, count);
    else
        for (int64_t i = 0; i < count; i++)
            values[i * cols->step] = (update->overwrites ? 0 : values[i * cols->step]) + update->scale * sums[i];
    read->kernels->narrow[read->dtype](values, stored, span);
}

static bool merge(const bm_overlay *overlay, const bm_update *update, const reading *read, bm_error *err) {
    int64_t first = lines_before(&update->rows, read->first / update->width);
    int64_t end = lines_before(&update->rows, bm_ceil_div(read->end, update->width));
    int64_t run = bm_max(1, RUN / update->cols.step);
    while (first < end) {
        int64_t band = first / BAND_ROWS, stop = bm_min(end, (band + 1) * BAND_ROWS);
        slot *factors = acquire(overlay, update, band, err);
        if (!factors)
            return false;
        for (int64_t col = 0; col < update->cols.count; col += run)
            for (int64_t row = first; row < stop; row++)
                merge_run(read, factors, row, col, col + run);
        release(overlay->slots, factors);
        first = stop;
    }
    return true;
}

bool bm_overlay_update(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                       bm_error *err) {
    for (const bm_update *update = bm_overlay_change(store, tensor)->updates; update; update = update->next) {
        int64_t size = bm_dtype_bytes(tensor->dtype);
        const reading read = {&store->overlay->kernels, tensor->dtype, data, offset / size, (offset + bytes) / size};
        if (!merge(store->overlay, update, &read, err))
            return false;
    }
    return true;
}

/* ---- Side files ---- */

static bool supplies(const bm_overlay *overlay, const char *name) {
    return overlay && bm_file_kind_of(name) == BM_FILE_LOADED && bm_place_has(&overlay->adapter->place, name);
}

const bm_place *bm_store_place_of(const bm_store *store, const char *name) {
    return supplies(store->overlay, name) ? &store->overlay->adapter->place : &store->place;
}

bool bm_store_hides(const bm_store *store, const char *name) {
    const bm_overlay *overlay = store->overlay;
    if (!overlay || supplies(overlay, name))
        return false;
    if (bm_has_word("special_tokens_map.json added_tokens.json", name))
        return supplies(overlay, "tokenizer_config.json");
    return bm_has_word("chat_template.jinja chat_template.json", name) &&
           (overlay->has_template || supplies(overlay, "chat_template.jinja"));
}

bool bm_store_list_files(const bm_store *store, bm_names *names, bm_error *err) {
    const bm_overlay *overlay = store->overlay;
    bool ok = true;
    for (size_t i = 0; ok && i < store->place.names.count; i++) {
        const char *name = store->place.names.items[i];
        ok = supplies(overlay, name) || bm_store_hides(store, name) || bm_names_add(names, name, err);
    }
    for (size_t i = 0; ok && overlay && i < overlay->adapter->place.names.count; i++) {
        const char *name = overlay->adapter->place.names.items[i];
        ok = !supplies(overlay, name) || bm_names_add(names, name, err);
    }
    return ok;
}
