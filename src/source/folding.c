#include "source/folding.h"

#include "base/sizes.h"

#include <math.h>

enum { MOST_RUNS = 8 };

/* A factor for each run of a matrix's rows. */
typedef struct {
    size_t count;
    int64_t rows[MOST_RUNS];
    double factors[MOST_RUNS];
} runs;

static const bm_json *multiplier(const bm_source *source, const bm_json *fold) {
    return bm_json_get(source->text_config, bm_json_get_string(fold, "by"));
}

static double factor_at(const bm_json *value) {
    return value ? bm_json_real(value, NAN) : 1;
}

static bool concerns(const bm_json *fold, const char *tensor, bool *found, bm_error *err) {
    bm_regex *pattern = bm_regex_compile(bm_json_get_string(fold, "match"), err);
    *found = pattern && bm_regex_search(pattern, tensor);
    bm_regex_free(pattern);
    return pattern != NULL;
}

/* Each run's rows are the product of some keys. */
static void cut(const bm_source *source, const bm_json *sizes, runs *r) {
    const double common = r->factors[0];
    r->count = (size_t)bm_min((int64_t)bm_json_count(sizes), MOST_RUNS);
    for (size_t i = 0; i < r->count; i++) {
        const bm_json *keys = bm_json_at(sizes, i);
        r->factors[i] = common;
        r->rows[i] = 1;
        for (size_t k = 0; k < bm_json_count(keys); k++) {
            const char *key = bm_json_string(bm_json_at(keys, k));
            if (!key || !bm_checked_multiply(r->rows[i], bm_source_setting(source, key, 0), &r->rows[i]))
                r->rows[i] = 0;
        }
    }
}

static bool is_sound(const runs *r, int64_t rows) {
    for (size_t i = 0; i < r->count; i++) {
        if (r->rows[i] < 1 || r->rows[i] > rows || !isnormal((float)r->factors[i]))
            return false;
        rows -= r->rows[i];
    }
    return rows == 0;
}

static bool find_runs(const bm_source *source, const bm_json *folds, const bm_weight *weight, runs *r, bm_error *err) {
    *r = (runs){1, {weight->matrix.rows}, {1}};
    for (size_t f = 0; f < bm_json_count(folds); f++) {
        const bm_json *fold = bm_json_at(folds, f), *sizes = bm_json_get(fold, "rows"), *by = multiplier(source, fold);
        const int64_t item = bm_json_get_integer(fold, "item", -1);
        bool found = false;
        if (!concerns(fold, bm_module_tensor(&weight->module).text, &found, err))
            return false;
        if (!found || !by)
            continue;
        if (sizes)
            cut(source, sizes, r);
        for (size_t i = 0; i < r->count; i++)
            r->factors[i] *= bm_json_real(sizes       ? bm_json_at(by, i)
                                          : item >= 0 ? bm_json_at(by, (size_t)item)
                                                      : by,
                                          NAN);
        if (!is_sound(r, weight->matrix.rows))
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s: %s in config.json cannot be folded into %s; it must hold numbers other than 0, and the "
                           "config must give the sizes of that matrix's parts",
                           source->store->path, bm_json_get_string(fold, "by"), weight->module.name);
    }
    return true;
}

static bool multiply(bm_source *source, const runs *r, bm_weight *weight, bool *changed, bm_error *err) {
    bool needed = false;
    for (size_t i = 0; i < r->count; i++)
        needed |= r->factors[i] != 1;
    bm_matrix *pieces = needed ? bm_arena_allocate(&source->arena, r->count, sizeof *pieces, err) : NULL;
    if (!pieces)
        return !needed;
    int64_t first = 0;
    for (size_t i = 0; i < r->count; first += r->rows[i++]) {
        pieces[i] = bm_matrix_rows(weight->matrix, first, r->rows[i], 1);
        pieces[i].factor = (float)r->factors[i];
    }
    weight->matrix = r->count == 1 ? *pieces : bm_matrix_join(pieces, (int)r->count, false);
    return *changed = true;
}

static bm_json *ones_like(const bm_json *value) {
    if (bm_json_type_of(value) != BM_JSON_ARRAY)
        return bm_json_new_real(1);
    bm_json *ones = bm_json_new_array();
    for (size_t i = 0; i < bm_json_count(value); i++)
        bm_json_append(ones, bm_json_new_real(1));
    return ones;
}

/* A tied head is the embedding, so it keeps its multiplier, less the embedding's. Runtimes have defaults of their own,
 * so single numbers are written even where they were absent. */
static bool clear_multipliers(bm_source *source, const bm_json *folds, bm_error *err) {
    bm_json *config = (bm_json *)source->text_config; /* the store's own */
    runs embedding = {.factors = {1}};
    if (source->tied && !find_runs(source, folds, source->embedding, &embedding, err))
        return false;
    for (size_t f = 0; f < bm_json_count(folds); f++) {
        const bm_json *fold = bm_json_at(folds, f), *by = multiplier(source, fold);
        bool stays = false;
        if (source->tied && !concerns(fold, "lm_head.weight", &stays, err))
            return false;
        if (by || !(bm_json_has(fold, "rows") || bm_json_has(fold, "item")))
            bm_json_put(config, bm_json_get_string(fold, "by"),
                        stays ? bm_json_new_real(factor_at(by) / embedding.factors[0]) : ones_like(by));
    }
    return bm_json_check(config, err);
}

bool bm_source_fold(bm_source *source, const bm_naming *naming, bool *changed, bm_error *err) {
    *changed = false;
    if (!naming || !naming->folds || !source->config || source->as_stored)
        return true;
    for (bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count; weight++) {
        const bm_weight *like = source->tied && weight == source->head ? source->embedding : weight;
        runs r;
        if (weight->module.is_matrix && !weight->module.block &&
            !(find_runs(source, naming->folds, like, &r, err) && multiply(source, &r, weight, changed, err)))
            return false;
    }
    return clear_multipliers(source, naming->folds, err);
}

bool bm_source_take_as_folded(bm_source *source, bm_error *err) {
    return !source->naming || !source->naming->folds || !source->config ||
           clear_multipliers(source, source->naming->folds, err);
}
