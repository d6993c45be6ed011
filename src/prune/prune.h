/* Pruning routed experts. The source then shows the model that a publisher would have saved with fewer: experts are
 * renumbered in their order, and routers, biases, tables and the config follow. */
#pragma once

#include "measure/statistics.h"
#include "prune/counts.h"
#include "store/pruning.h"

/* `kept` is [layers][count], ascending, and is read only for layers that have experts. If it is NULL, the first of each
 * group stand in. All that pointed into the source is stale afterwards. After a failure, it can only be closed or
 * restored. */
bool bm_source_prune(bm_source *source, int32_t count, const int32_t *kept, const bm_names *family_files,
                     bm_error *err);
bool bm_source_restore(bm_source *source, const bm_names *family_files, bm_error *err);

/* choose.c. Each gives `kept` as above, for the caller to free, from a source that is not pruned. */

/* Whether the statistics have a saliency for each layer's experts. */
bool bm_statistics_rank_experts(const bm_statistics *statistics, const bm_source *source);

/* The most salient of each group. */
int32_t *bm_choose_salient(const bm_source *source, const bm_statistics *statistics, int32_t count, bm_error *err);

/* If `model` is `original` with fewer experts, prunes the latter alike, and otherwise leaves it. The experts are known
 * by their rows in the routers, whoever pruned them and in whatever format. With no `kernels` no value is read, and
 * only sizes are right. */
bool bm_source_prune_like(bm_source *original, const bm_source *model, const bm_kernels *kernels,
                          const bm_names *family_files, bm_error *err);
