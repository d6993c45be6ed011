#include "measure/statistics.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "kernels/kernels.h"
#include "measure/fingerprint.h"
#include "measure/imatrix.h"
#include "source/label.h"
#include "store/pruning.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* An expert's own figures and its layer's are averaged as if the layer's came from this many tokens. */
enum { LAYER_TOKENS = 32 };

#define LEAST_PEAK 1e-30F /* a smaller one counts as zero, which its scale might round to */

/* What is kept in memory of one tensor. */
typedef struct {
    bool checked;
    float peak;            /* its largest value */
    const float *of_layer; /* of experts' mean squares: [cols] */
    const int64_t *tokens; /* of those too, for each of the source's experts */
} summary;

struct bm_statistics {
    const bm_source *source;
    const char *path;
    bm_store *store; /* NULL for an imatrix */
    bm_imatrix imatrix;
    int64_t experts; /* in a layer of the file: the source's, or as many as it had before it was pruned */

    /* An imatrix is seen as the tensors that bitmill's own file would have. The `file` of each is its entry's number.
     */
    bm_tensors seen;
    bm_map seen_by_name;

    summary *summaries; /* by tensor */
    bm_arena arena;
};

/* ---- Names ---- */

static bool is_routed(const bm_module *module) {
    return module->role == BM_ROLE_EXPERT && module->block && module->is_matrix;
}

bm_statistic_name bm_statistic_of_layer(int32_t layer, const char *figure) {
    bm_statistic_name name;
    snprintf(name.text, sizeof name.text, "layers.%d.%s", layer, figure);
    return name;
}

bm_statistic_name bm_statistic_of_module(const bm_module *module, const char *figure) {
    bm_statistic_name name;
    if (is_routed(module))
        snprintf(name.text, sizeof name.text, "layers.%d.experts.%s.%s", module->layer,
                 module->projection == BM_DOWN ? "inner" : "input", figure);
    else
        snprintf(name.text, sizeof name.text, "%s.%s", module->name, figure);
    return name;
}

/* ---- Either kind of file ---- */

/* The file's number for one of the source's experts. */
static int32_t row_of(const bm_statistics *statistics, int32_t layer, int32_t expert) {
    const bm_source *source = statistics->source;
    return statistics->experts == source->expert_count ? expert
                                                       : bm_pruning_kept(source->store->pruning, layer)[expert];
}

static const bm_tensors *tensors_of(const bm_statistics *statistics) {
    return statistics->store ? &statistics->store->tensors : &statistics->seen;
}

static const bm_tensor *look_up(const bm_statistics *statistics, const char *name) {
    int64_t index = bm_map_get(statistics->store ? &statistics->store->by_name : &statistics->seen_by_name, name);
    return index < 0 ? NULL : &tensors_of(statistics)->items[index];
}

/* Counts of tokens are only read whole. */
static bool read_tensor(const bm_statistics *statistics, const bm_tensor *tensor, int64_t offset, void *data,
                        int64_t bytes, bm_error *err) {
    if (statistics->store)
        return bm_store_read(statistics->store, tensor, offset, data, bytes, err);
    const bm_imatrix_entry *entry = &statistics->imatrix.entries.items[tensor->file];
    const int64_t size = bm_dtype_bytes(tensor->dtype);
    if (tensor->dtype == BM_F32)
        return bm_imatrix_read(&statistics->imatrix, entry, offset / size, bytes / size, data, err);
    for (int64_t expert = 0; expert < bytes / size; expert++)
        ((int64_t *)data)[expert] = bm_imatrix_tokens(entry, expert);
    return true;
}

static bool see(bm_statistics *statistics, bm_statistic_name name, const bm_imatrix_entry *entry, bm_dtype dtype,
                int64_t rows, int64_t cols, bm_error *err) {
    if (look_up(statistics, name.text))
        return true;
    const char *kept = bm_arena_copy(&statistics->arena, name.text, err);
    bm_tensor *tensor = kept ? BM_PUSH(&statistics->seen, err) : NULL;
    if (tensor)
        *tensor = (bm_tensor){kept,
                              dtype,
                              .file = (int32_t)(entry - statistics->imatrix.entries.items),
                              .bytes = rows * cols * bm_dtype_bytes(dtype),
                              .rank = 2,
                              .shape = {rows, cols}};
    return tensor && bm_map_put(&statistics->seen_by_name, kept, (int64_t)statistics->seen.count - 1, err);
}

static bool open_imatrix(bm_statistics *statistics, bm_error *err) {
    const bm_source *source = statistics->source;
    statistics->experts = source->store->pruning ? source->store->pruning->experts : source->expert_count;
    bool ok = bm_imatrix_open(&statistics->imatrix, statistics->path, err);
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        const bm_imatrix_entry *entry = NULL;
        const bool routed = is_routed(module);
        if (!module->is_matrix || module->expert > 0 || bm_role_is_tower(module->role))
            continue;
        ok = bm_imatrix_find(&statistics->imatrix, source, module, routed ? statistics->experts : 1, &entry, err) &&
             (!entry || see(statistics, bm_statistic_of_module(module, "mean_square"), entry, BM_F32,
                            routed ? statistics->experts : 1, module->cols, err)) &&
             (!entry || !routed ||
              see(statistics, bm_statistic_of_layer(module->layer, "experts.tokens"), entry, BM_I64, 1,
                  statistics->experts, err));
    }
    return ok;
}

/* ---- Opening ---- */

/* A store keeps none of a header's metadata. */
static bm_json *read_header(const char *path, bm_error *err) {
    bm_file file = {0};
    int64_t length = 0;
    bool ok = bm_file_open(&file, path, err) && bm_file_read(&file, 0, &length, sizeof length, err) &&
              (length <= BM_JSON_MAX_BYTES || bm_fail(err, BITMILL_ERROR_INPUT, "%s: its header is too long", path));
    char *text = ok ? bm_allocate(length, 1, err) : NULL;
    bm_json *header = text && bm_file_read(&file, sizeof length, text, length, err)
                          ? bm_json_parse(text, (size_t)length, path, err)
                          : NULL;
    free(text);
    bm_file_close(&file);
    return header;
}

bool bm_is_statistics_file(const char *path) {
    bm_error ignored;
    bm_json *header = read_header(path, &ignored);
    bool is = bm_equal(bm_json_get_string(bm_json_get(header, "__metadata__"), "format"), BM_STATISTICS_FORMAT);
    bm_json_free(header);
    bm_imatrix imatrix = {0};
    is = is || (bm_may_be_imatrix(path) && bm_imatrix_open(&imatrix, path, &ignored));
    bm_imatrix_close(&imatrix);
    return is;
}

static bool check_fingerprint(const char *theirs, const char *path, const bm_source *source, bm_error *err) {
    bm_fingerprint own = {0};
    if (theirs && !bm_fingerprint_of(source, &own, err))
        return false;
    return !*own.text || bm_equal(own.text, theirs) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s was gathered from a model with other weights than %s; calibrate that model", path,
                   source->store->path);
}

static bool check_metadata(const bm_json *metadata, const char *path, const bm_source *source, bm_observer *observer,
                           bm_error *err) {
    if (!bm_equal(bm_json_get_string(metadata, "format"), BM_STATISTICS_FORMAT))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: not a statistics file; make one with bitmill calibrate", path);
    const char *version = bm_json_get_string(metadata, "version");
    int64_t number = 0;
    if (!version || !bm_parse_integer(version, 1, BM_STATISTICS_VERSION, &number, err))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: statistics of version %.20s, where this bitmill reads up to %d; upgrade it", path,
                       version ? version : "unknown", BM_STATISTICS_VERSION);
    const char *type = bm_json_get_string(metadata, "model_type"), *model = bm_json_get_string(metadata, "model");
    const char *own_type = bm_json_get_string(source->text_config, "model_type");
    if (type && own_type && !bm_equal(type, own_type))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: the statistics of a %.80s model, but %s is a %.80s; calibrate that", path, type,
                       source->store->path, own_type);
    if (!check_fingerprint(bm_json_get_string(metadata, "fingerprint"), path, source, err))
        return false;
    if (model && !bm_equal(bm_after_last(model, '/'), bm_after_last(bm_source_label(source).text, '/')))
        bm_warn(observer, "%s was gathered from a model named %.200s; make sure that this is the same one", path,
                model);
    return true;
}

static summary *summary_of(const bm_statistics *statistics, const bm_tensor *tensor) {
    return &statistics->summaries[tensor - tensors_of(statistics)->items];
}

static bool check_shape(const bm_statistics *statistics, const bm_tensor *tensor, bm_dtype dtype, int64_t rows,
                        int64_t cols, bm_error *err) {
    if (tensor->dtype == dtype && bm_tensor_elements(tensor) == rows * cols &&
        (rows == 1 || cols == 1 || tensor->shape[0] == rows))
        return true;
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is %s %s, but %s needs %s %s; calibrate that model",
                   statistics->path, tensor->name, bm_dtype_name(tensor->dtype),
                   bm_show_shape(tensor->shape, tensor->rank).text, statistics->source->store->path,
                   bm_dtype_name(dtype), bm_show_shape((int64_t[]){rows, cols} + (rows == 1), 2 - (rows == 1)).text);
}

static int64_t *read_tokens(bm_statistics *statistics, int32_t layer, bm_error *err) {
    bm_statistic_name name = bm_statistic_of_layer(layer, "experts.tokens");
    const bm_tensor *tensor = look_up(statistics, name.text);
    int64_t experts = statistics->experts;
    if (!tensor) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s: %s is missing", statistics->path, name.text);
        return NULL;
    }
    int64_t *tokens = bm_arena_allocate(&statistics->arena, (size_t)experts, sizeof *tokens, err);
    bool ok = tokens && check_shape(statistics, tensor, BM_I64, 1, experts, err) &&
              read_tensor(statistics, tensor, 0, tokens, tensor->bytes, err);
    for (int64_t e = 0; ok && e < experts; e++)
        ok = tokens[e] >= 0 ||
             bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s holds a negative count", statistics->path, name.text);
    return ok ? tokens : NULL;
}

/* The mean over the experts' tokens. Inner channels mean something else in each expert, so they are averaged too. */
static bool average_experts(bm_statistics *statistics, const bm_module *module, const float *values, summary *kept,
                            bm_error *err) {
    int64_t experts = statistics->experts, cols = module->cols;
    float *mean = bm_arena_allocate(&statistics->arena, (size_t)cols, sizeof *mean, err);
    int64_t *tokens = mean ? read_tokens(statistics, module->layer, err) : NULL;
    if (!(kept->tokens = tokens))
        return false;
    double all = 0, level = 0;
    for (int64_t e = 0; e < experts; e++)
        all += (double)kept->tokens[e];
    for (int64_t e = 0; all > 0 && e < experts; e++)
        BM_PORTABLE.accumulate(mean, values + e * cols, (float)((double)kept->tokens[e] / all), cols);
    for (int64_t c = 0; c < cols; c++)
        level += mean[c] / (double)cols;
    for (int64_t c = 0; module->projection == BM_DOWN && c < cols; c++)
        mean[c] = (float)level;
    kept->of_layer = mean;
    for (int32_t e = 0; e < statistics->source->expert_count; e++)
        tokens[e] = tokens[row_of(statistics, module->layer, e)];
    return true;
}

/* `experts_of`, unless NULL, is one of the routed modules whose mean squares these are. */
static bool admit(bm_statistics *statistics, const char *name, int64_t rows, int64_t cols, const bm_module *experts_of,
                  bm_error *err) {
    const bm_tensor *tensor = look_up(statistics, name);
    if (!tensor)
        return true;
    summary *kept = summary_of(statistics, tensor);
    if (!check_shape(statistics, tensor, BM_F32, rows, cols, err))
        return false;
    if (kept->checked)
        return true;
    float *values = bm_allocate(rows * cols, sizeof *values, err);
    bool ok = values && read_tensor(statistics, tensor, 0, values, tensor->bytes, err);
    for (int64_t i = 0; ok && i < rows * cols; i++)
        ok = (values[i] >= 0 && isfinite(values[i])) ||
             bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s holds %g, where a finite number from 0 up was expected",
                     statistics->path, name, values[i]);
    if (ok)
        *kept = (summary){.checked = true, .peak = BM_PORTABLE.peak(values, rows * cols)};
    ok = ok && (!experts_of || average_experts(statistics, experts_of, values, kept, err));
    free(values);
    return ok;
}

static bool admit_all(bm_statistics *statistics, bm_error *err) {
    const bm_source *source = statistics->source;
    bool ok = true, any = false;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        if (!module->is_matrix)
            continue;
        int64_t rows = is_routed(module) ? statistics->experts : 1;
        ok = admit(statistics, bm_statistic_of_module(module, "mean_square").text, rows, module->cols,
                   is_routed(module) ? module : NULL, err) &&
             admit(statistics, bm_statistic_of_module(module, "peak").text, 1, rows, NULL, err);
        any |= bm_statistics_cover(statistics, module) || bm_statistics_input_peak(statistics, module) > 0;
    }
    for (int32_t layer = 0; ok && layer < source->layer_count; layer++)
        ok = admit(statistics, bm_statistic_of_layer(layer, "experts.saliency").text, statistics->experts, 1, NULL,
                   err) &&
             admit(statistics, bm_statistic_of_layer(layer, "key_peak").text, 1, 1, NULL, err) &&
             admit(statistics, bm_statistic_of_layer(layer, "value_peak").text, 1, 1, NULL, err);
    return ok && (any || bm_fail(err, BITMILL_ERROR_INPUT, "%s: it names no matrix of %s; calibrate that model",
                                 statistics->path, source->store->path));
}

static bool open_own(bm_statistics *statistics, bm_observer *observer, bm_error *err) {
    const char *path = statistics->path;
    statistics->store =
        bm_store_open_with(path, (bm_store_options){.container = &BM_CONTAINER_SAFETENSORS}, observer, err);
    bm_json *header = statistics->store ? read_header(path, err) : NULL;
    bool ok = header && check_metadata(bm_json_get(header, "__metadata__"), path, statistics->source, observer, err);
    bm_json_free(header);
    const bm_pruning *pruning = statistics->source->store->pruning;
    statistics->experts = statistics->source->expert_count;
    for (int32_t layer = 0; ok && pruning && layer < pruning->layers; layer++) {
        const bm_tensor *peaks = look_up(statistics, bm_statistic_of_layer(layer, "experts.input.peak").text);
        const bm_tensor *each =
            peaks ? peaks : look_up(statistics, bm_statistic_of_layer(layer, "experts.tokens").text);
        if (each && bm_tensor_elements(each) == pruning->experts)
            statistics->experts = pruning->experts;
    }
    return ok;
}

bm_statistics *bm_statistics_open(const char *path, const bm_source *source, bm_observer *observer, bm_error *err) {
    if (bm_path_kind_of(path) != BM_PATH_FILE) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s: no such file; make one with bitmill calibrate", path);
        return NULL;
    }
    bm_statistics *statistics = bm_allocate_zeroed(1, sizeof *statistics, err);
    if (!statistics)
        return NULL;
    statistics->source = source;
    bool ok = (statistics->path = bm_arena_copy(&statistics->arena, path, err)) &&
              (bm_may_be_imatrix(path) ? open_imatrix(statistics, err) : open_own(statistics, observer, err)) &&
              (statistics->summaries =
                   bm_arena_allocate(&statistics->arena, tensors_of(statistics)->count + 1, sizeof(summary), err)) &&
              admit_all(statistics, err);
    if (ok)
        return statistics;
    bm_statistics_close(statistics);
    return NULL;
}

const bm_file *bm_statistics_file(const bm_statistics *statistics) {
    return statistics->store ? &statistics->store->files.items->local : NULL;
}

void bm_statistics_close(bm_statistics *statistics) {
    if (!statistics)
        return;
    bm_store_close(statistics->store);
    bm_imatrix_close(&statistics->imatrix);
    free(statistics->seen.items);
    bm_map_free(&statistics->seen_by_name);
    bm_arena_free(&statistics->arena);
    free(statistics);
}

/* ---- Reading ---- */

/* NULL unless it is there, was checked, and is not all zeros. */
static const bm_tensor *find(const bm_statistics *statistics, bm_statistic_name name) {
    const bm_tensor *tensor = look_up(statistics, name.text);
    return tensor && summary_of(statistics, tensor)->peak > 0 ? tensor : NULL;
}

static float peak_of(const bm_statistics *statistics, bm_statistic_name name) {
    const bm_tensor *tensor = find(statistics, name);
    return tensor && summary_of(statistics, tensor)->peak >= LEAST_PEAK ? summary_of(statistics, tensor)->peak : 0;
}

bool bm_statistics_cover(const bm_statistics *statistics, const bm_module *module) {
    return look_up(statistics, bm_statistic_of_module(module, "mean_square").text) != NULL;
}

bool bm_statistics_mean_squares(const bm_statistics *statistics, const bm_module *module, int32_t expert, float *means,
                                bm_error *err) {
    const bm_tensor *tensor = look_up(statistics, bm_statistic_of_module(module, "mean_square").text);
    int64_t bytes = module->cols * (int64_t)sizeof(float);
    return read_tensor(statistics, tensor, is_routed(module) ? row_of(statistics, module->layer, expert) * bytes : 0,
                       means, bytes, err);
}

bool bm_statistics_importance(const bm_statistics *statistics, const bm_module *module, int32_t expert,
                              float *importance, bm_error *err) {
    const bm_tensor *tensor = find(statistics, bm_statistic_of_module(module, "mean_square"));
    if (!tensor) {
        for (int64_t c = 0; c < module->cols; c++)
            importance[c] = 1;
        return true;
    }
    const summary *kept = summary_of(statistics, tensor);
    if (!bm_statistics_mean_squares(statistics, module, expert, importance, err))
        return false;
    if (kept->tokens) {
        float lean = (float)(LAYER_TOKENS / (LAYER_TOKENS + (double)kept->tokens[expert]));
        BM_PORTABLE.scale(importance, importance, 1 - lean, module->cols);
        BM_PORTABLE.accumulate(importance, kept->of_layer, lean, module->cols);
    }
    return true;
}

float bm_statistics_input_peak(const bm_statistics *statistics, const bm_module *module) {
    return peak_of(statistics, bm_statistic_of_module(module, "peak"));
}

bool bm_statistics_cache_peaks(const bm_statistics *statistics, int32_t layer, float *keys, float *values) {
    *keys = peak_of(statistics, bm_statistic_of_layer(layer, "key_peak"));
    *values = peak_of(statistics, bm_statistic_of_layer(layer, "value_peak"));
    return *keys > 0 && *values > 0;
}

const int64_t *bm_statistics_expert_tokens(const bm_statistics *statistics, int32_t layer) {
    const bm_tensor *tensor = look_up(statistics, bm_statistic_of_layer(layer, "experts.input.mean_square").text);
    return tensor ? summary_of(statistics, tensor)->tokens : NULL;
}

bool bm_statistics_have_saliency(const bm_statistics *statistics, int32_t layer) {
    return find(statistics, bm_statistic_of_layer(layer, "experts.saliency")) &&
           bm_statistics_expert_tokens(statistics, layer);
}

bool bm_statistics_saliency(const bm_statistics *statistics, int32_t layer, float *saliency, bm_error *err) {
    const bm_tensor *tensor = find(statistics, bm_statistic_of_layer(layer, "experts.saliency"));
    const int64_t *tokens = bm_statistics_expert_tokens(statistics, layer);
    if (!read_tensor(statistics, tensor, 0, saliency, tensor->bytes, err))
        return false;
    for (int64_t e = 0; e < statistics->experts; e++)
        saliency[e] *= (float)tokens[e];
    return true;
}
