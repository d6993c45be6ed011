/* Some routed experts taken out of a store: its tensors and config become those of a model that never had them, so
 * nothing above the store needs to know. src/prune/ decides what the picks are. */
#pragma once

#include "store/store.h"

enum { BM_MOST_TABLE_WIDTH = 256 };

/* Where one tensor of the pruned store comes from. */
typedef struct bm_pick {
    const bm_tensor *whole;
    const int32_t *kept; /* [count], ascending; NULL if the bytes are the whole tensor's */
    int64_t slab_bytes;  /* if not 0, the whole is [any][experts + tail][slab_bytes] */
    int64_t tail;        /* slabs that stay, after those of the kept experts */
    int64_t table_width; /* or else it holds rows of so many experts' numbers, which are renumbered */
} bm_pick;

typedef struct bm_pruning {
    int32_t experts, count; /* in a layer, before and after */
    int32_t layers;
    int32_t *kept;  /* [layers][count], ascending. A layer with no experts starts with -1 */
    bool chosen;    /* otherwise the first ones stand in for a choice yet to be made, and only sizes are right */
    int32_t drafts; /* MTP layers that were cut to the same count */
    bm_pick *picks; /* by position in the store's tensors */
    bm_tensors whole;
    bm_json *whole_config;
    bm_arena arena;
} bm_pruning;

/* NULL for a layer with no experts. */
static inline const int32_t *bm_pruning_kept(const bm_pruning *pruning, int32_t layer) {
    const int32_t *kept = pruning->kept + (int64_t)layer * pruning->count;
    return *kept < 0 ? NULL : kept;
}

/* The store takes all three, whatever happens. `tensors` are in its order, and `picks` goes with them. */
bool bm_store_prune(bm_store *store, bm_pruning *pruning, bm_tensors tensors, bm_json *config, bm_error *err);

/* Gives the store its own tensors and config again, if it was pruned. */
bool bm_store_unprune(bm_store *store, bm_error *err);

void bm_pruning_free(bm_pruning *pruning);

/* ---- For the store itself ---- */

/* The tensor of the files that holds byte `*offset` of this one. Moves `offset` there, and lowers `bytes` to as many as
 * lie together. */
const bm_tensor *bm_pruning_locate(const bm_store *store, const bm_tensor *tensor, int64_t *offset, int64_t *bytes);

typedef bool bm_whole_reading(const bm_store *store, const bm_tensor *whole, int64_t offset, void *data, int64_t bytes,
                              bm_error *err);

bool bm_pruning_read(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                     bm_whole_reading *read, bm_error *err);
