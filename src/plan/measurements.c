#include "plan/measurements.h"

#include "base/schema.h"
#include "measure/fingerprint.h"
#include "source/label.h"
#include "store/pruning.h"

enum { VERSION = 1 };

static const char MARK[] = "bitmill_measurements";

static const bm_field FIELDS[] = {{MARK, BM_JSON_INTEGER, true},
                                  {"model", BM_JSON_STRING, false},
                                  {"parameters", BM_JSON_INTEGER, true},
                                  {"fingerprint", BM_JSON_STRING, false},
                                  {"tokens", BM_JSON_INTEGER, false},
                                  {"rounding", BM_JSON_STRING, false},
                                  {"rank_correlation", BM_JSON_REAL, false},
                                  {"checks", BM_JSON_ARRAY, false},
                                  {"sensitivity", BM_JSON_OBJECT, true},
                                  {0}};

/* A stack has one figure, whether its experts are stored together or one by one. */
static const char *key_of(const bm_module *module) {
    return module->stacked ? module->stacked : module->name;
}

/* As before any pruning, so that one file serves every count of experts. */
static int64_t layer_parameters(const bm_source *source) {
    const bm_pruning *pruning = source->store->pruning;
    int64_t parameters = 0, routed = 0;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        const bm_module *module = &weight->module;
        if (module->layer < 0 || !module->is_matrix)
            continue;
        const bm_pick *pick = pruning ? &pruning->picks[weight->stored->parts[0] - source->store->tensors.items] : NULL;
        *(module->block ? &routed : &parameters) += bm_module_parameters(module);
        if (pick && pick->kept && !module->block) /* a router */
            parameters += (pruning->experts - pruning->count) * module->cols;
    }
    return parameters + (pruning ? routed / pruning->count * pruning->experts : routed);
}

static bool count_members(const bm_source *source, bm_map *members, bm_error *err) {
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        int64_t known = bm_map_get(members, key_of(module));
        if (module->is_matrix && !bm_map_put(members, key_of(module), known < 0 ? 1 : known + 1, err))
            return false;
    }
    return true;
}

static bool check_figures(const bm_json *figures, const bm_map *members, bm_error *err) {
    for (bm_json_member figure = bm_json_first(figures); figure.key; figure = bm_json_next(figure)) {
        double value = bm_json_real(figure.value, -1);
        if (bm_map_get(members, figure.key) < 0)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "it has a figure for %.200s, which this model lacks; name a new file to measure again",
                           figure.key);
        if (!(value >= 0 && value < 1e6))
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "the figure for %.200s is no KL divergence; name a new file to measure again", figure.key);
    }
    return true;
}

static bool take_file(bm_measurements *measurements, const bm_source *source, const bm_json *file, bm_error *err) {
    const bm_json *figures = bm_json_get(file, "sensitivity");
    const char *model = bm_json_get_string(file, "model");
    if (!bm_json_check_version(file, MARK, VERSION, err) || !bm_json_conforms(file, FIELDS, "the measurements", err))
        return false;
    bm_fingerprint own;
    const char *fingerprint = bm_json_get_string(file, "fingerprint");
    if (!bm_fingerprint_of(source, &own, err))
        return false;
    if (bm_json_get_integer(file, "parameters", 0) != layer_parameters(source) ||
        (fingerprint && !bm_equal(fingerprint, own.text)))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "it was measured on another model, %.200s; name a new file to measure again",
                       model ? model : "which it does not name");
    bm_map members = {0};
    bool ok = count_members(source, &members, err) && check_figures(figures, &members, err);
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        measurements->sensitivity[i] = module->is_matrix ? bm_json_get_real(figures, key_of(module), -1) /
                                                               (double)bm_map_get(&members, key_of(module))
                                                         : -1;
    }
    bm_map_free(&members);
    measurements->tokens = bm_json_get_integer(file, "tokens", 0);
    measurements->method = BM_NEAREST;
    for (bm_method method = BM_WEIGHTED; method < BM_METHOD_COUNT; method++)
        if (bm_equal(bm_json_get_string(file, "rounding"), BM_METHODS[method].name))
            measurements->method = method;
    measurements->check.rank_correlation = bm_json_get_real(file, "rank_correlation", 0);
    for (size_t i = 0; i < BM_CHECKED_PLANS; i++) {
        measurements->check.predicted[i] = bm_json_get_real(bm_json_at(bm_json_get(file, "checks"), i), "predicted", 0);
        measurements->check.measured[i] = bm_json_get_real(bm_json_at(bm_json_get(file, "checks"), i), "measured", 0);
    }
    return ok;
}

bool bm_measurements_read(bm_measurements *measurements, const bm_source *source, const char *path, bm_error *err) {
    bm_json *file = bm_json_load_saved(path, err);
    bool ok = file && (take_file(measurements, source, file, err) || bm_fail_within(err, "%s", path));
    bm_json_free(file);
    return ok;
}

void bm_measurements_describe(const bm_measurements *measurements, bm_json *object) {
    bm_json_put_integer(object, "tokens", measurements->tokens);
    bm_json_put_string(object, "rounding", BM_METHODS[measurements->method].name);
    bm_json_put_real(object, "rank_correlation", measurements->check.rank_correlation);
    bm_json *checks = bm_json_put(object, "checks", bm_json_new_array());
    for (size_t i = 0; i < BM_CHECKED_PLANS; i++) {
        bm_json *check = bm_json_append(checks, bm_json_new_object());
        bm_json_put_real(check, "predicted", measurements->check.predicted[i]);
        bm_json_put_real(check, "measured", measurements->check.measured[i]);
    }
}

bool bm_measurements_write(const bm_measurements *measurements, const bm_source *source, const char *path,
                           bm_error *err) {
    bm_fingerprint fingerprint;
    if (!bm_fingerprint_of(source, &fingerprint, err))
        return false;
    bm_json *file = bm_json_new_object();
    bm_json_put_integer(file, MARK, VERSION);
    bm_json_put_string(file, "model", bm_source_label(source).text);
    bm_json_put_integer(file, "parameters", layer_parameters(source));
    bm_json_put_string(file, "fingerprint", fingerprint.text);
    bm_measurements_describe(measurements, file);
    bm_json *figures = bm_json_put(file, "sensitivity", bm_json_new_object());
    for (size_t i = 0; i < source->weights.count; i++) {
        const char *key = key_of(&source->weights.items[i].module);
        if (measurements->sensitivity[i] >= 0)
            bm_json_put_real(figures, key, bm_json_get_real(figures, key, 0) + measurements->sensitivity[i]);
    }
    bool ok = bm_json_save(file, path, err);
    bm_json_free(file);
    return ok;
}
