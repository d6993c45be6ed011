/* An adapter laid over a store: bm_store_read gives each tensor as it is once the adapter is merged, so nothing above
 * the store needs to know of it. Factors are read as they are needed, into a fixed number of slots. */
#pragma once

#include "kernels/kernels.h"
#include "store/store.h"

/* A matrix of [lines][rank] within one of the adapter's tensors: element (i, k) is at start + i line_step +
 * k rank_step. With no tensor, it is all ones. */
typedef struct bm_factor {
    const bm_tensor *tensor;
    int64_t start, line_step, rank_step;
} bm_factor;

/* `count` rows or columns of a stored tensor: first, first + step, … The factor has a line for each. */
typedef struct bm_axis {
    int64_t first, step, count;
    bm_factor factor;
} bm_axis;

/* Adds scale Σk rows.factor(i, k) cols.factor(j, k) to a tensor that is seen as rows of `width`. The sum is made in
 * F32, and rounded once to the tensor's type. No two updates of a tensor touch the same element. */
typedef struct bm_update {
    bm_axis rows, cols;
    int64_t width, rank;
    float scale;
    bool overwrites; /* the product takes the place of the stored value */
    const struct bm_update *next;
} bm_update;

typedef struct bm_change {
    const bm_tensor *replacement; /* of the adapter, with as many elements; it is read in place of the stored one */
    const bm_update *updates;
} bm_change;

typedef struct bm_overlay {
    bm_store *adapter;
    bm_json *config;    /* adapter_config.json */
    bm_change *changes; /* by position in the store's tensors */
    bool has_template;  /* the adapter's tokenizer_config.json holds a chat template */

    /* Quantized modules that are shown as floats: see source/adapter/decoding.c, which owns their type. */
    void *modules;
    int64_t module_count;
    bm_store files; /* the tensors as they are stored, which it owns, over the store's own files */
    bool (*decode)(const struct bm_overlay *overlay, const bm_tensor *tensor, int64_t first, int64_t count, void *data,
                   bm_error *err);

    bm_kernels kernels;
    struct bm_slots *slots;
    bm_arena arena;
} bm_overlay;

/* Whether the tensor lies in no file, and is the overlay's module number ~offset, as [outputs, inputs]. */
static inline bool bm_tensor_is_decoded(const bm_tensor *tensor) {
    return tensor->offset < 0;
}

/* Once the changes are known: makes the slots resident, as many as suit the readers and the job's cap. */
bool bm_overlay_prepare(bm_store *store, int readers, int64_t memory, bm_error *err);
void bm_overlay_free(bm_overlay *overlay);

/* NULL if the tensor, which is one from before any pruning, is read as it is stored. */
const bm_change *bm_overlay_change(const bm_store *store, const bm_tensor *tensor);

/* Both take whole elements. The first reads a tensor's replacement; the second updates what has been read. */
bool bm_overlay_replace(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                        bm_error *err);
bool bm_overlay_update(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                       bm_error *err);

/* ---- Side files. Training may add tokens or a chat template, so an adapter's tokenizer is the merged model's. ---- */

/* The place of the adapter, if it has that file of a tokenizer or a processor; otherwise the store's. */
const bm_place *bm_store_place_of(const bm_store *store, const char *name);

/* Whether a file of the store's would overrule the adapter's tokenizer, and so counts as absent. */
bool bm_store_hides(const bm_store *store, const char *name);

/* Appends the names of the top-level files, with the adapter's and without those hidden. */
bool bm_store_list_files(const bm_store *store, bm_names *names, bm_error *err);
