/* What a model's matrices were fed on calibration text: the file of docs/reference/statistics.md, or one of
 * llama.cpp's imatrix files. Once open, threads may share it. It stays on disk, since a large model's runs to hundreds
 * of megabytes. */
#pragma once

#include "source/source.h"

#define BM_STATISTICS_FORMAT "bitmill-statistics"
enum { BM_STATISTICS_VERSION = 1 };

typedef struct bm_statistics bm_statistics;

/* Whether the file's header says that it is one, of any version, or an imatrix. */
bool bm_is_statistics_file(const char *path);

/* Checks every number in the file, and its shapes against the source's, which outlives it. Those of a whole model
 * also serve it once it is pruned. */
bm_statistics *bm_statistics_open(const char *path, const bm_source *source, bm_observer *observer, bm_error *err);
void bm_statistics_close(bm_statistics *statistics);

/* The open file, unless it is an imatrix. */
const bm_file *bm_statistics_file(const bm_statistics *statistics);

/* Whether it has the module's mean squares. An embedding that is not tied to the head has none, nor have MTP layers,
 * vision towers and the like. */
bool bm_statistics_cover(const bm_statistics *statistics, const bm_module *module);

/* The mean squares, [cols], as they were measured, of a module that it covers. */
bool bm_statistics_mean_squares(const bm_statistics *statistics, const bm_module *module, int32_t expert, float *means,
                                bm_error *err);

/* Writes the mean square of each of the module's `cols` inputs; all 1 where it has none. `expert` counts in the layer,
 * and is ignored unless the module is routed. An expert that saw few tokens leans toward its layer's. */
bool bm_statistics_importance(const bm_statistics *statistics, const bm_module *module, int32_t expert,
                              float *importance, bm_error *err);

/* The largest magnitude among the module's inputs; for a routed expert, among those of that projection in all the
 * layer's experts. Positive and finite, or 0 where it has none. */
float bm_statistics_input_peak(const bm_statistics *statistics, const bm_module *module);

/* The same for what a runtime caches of a layer's keys and values. False where it has none. */
bool bm_statistics_cache_peaks(const bm_statistics *statistics, int32_t layer, float *keys, float *values);

/* The tokens routed to each of the layer's experts; NULL where it has none. */
const int64_t *bm_statistics_expert_tokens(const bm_statistics *statistics, int32_t layer);

/* What each of a layer's experts added to the model's state, by which they are pruned; for a source that is whole. */
bool bm_statistics_have_saliency(const bm_statistics *statistics, int32_t layer);
bool bm_statistics_saliency(const bm_statistics *statistics, int32_t layer, float *saliency, bm_error *err);

/* ---- Names, for the writer ---- */

typedef struct bm_statistic_name {
    char text[640];
} bm_statistic_name;

/* `figure` is "mean_square" or "peak". */
bm_statistic_name bm_statistic_of_module(const bm_module *module, const char *figure);

/* `figure` is "experts.tokens", "experts.saliency", "key_peak" or "value_peak". */
bm_statistic_name bm_statistic_of_layer(int32_t layer, const char *figure);
