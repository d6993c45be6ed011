/* A plan fixes every output tensor's file, offset and size from headers alone, before anything is written. */
#pragma once

#include "plan/options.h"

/* What becomes of one of the source's weights. */
typedef struct bm_choice {
    bm_scheme wish;     /* may be `keep` */
    bm_scheme scheme;   /* what will be stored: never `keep` */
    const char *reason; /* what decided: "--set expert=int3-g64", "the recipe" */
    const char *entry;  /* the recipe's key or pattern, or NULL */
    int32_t rank;       /* where a unit's members differ, the highest decides */
    bool dropped;
    bool demanded; /* if the format cannot store the wish, that is an error and no reason to keep the weight */
    bool literal;  /* the wish is meant to the letter: activation scales of the source are not added to it */
} bm_choice;

typedef enum bm_action {
    BM_COPY,      /* plain bytes as they are */
    BM_CAST,      /* values into a plain type: another type, decoded, or rearranged */
    BM_ROUND,     /* values to codes and scales */
    BM_REPACK,    /* codes and scales as they are, into the output's layout */
    BM_KEY_SCALE, /* one number for an FP8 cache, made by calibration; the weight only names the layer */
    BM_VALUE_SCALE
} bm_action;

/* One module of the output: a matrix, a stack of them, or any other tensor. */
typedef struct bm_item {
    const char *name;        /* without its parts' suffixes */
    const bm_weight *weight; /* what it is made of; the first, if of several */
    const bm_matrix *slabs;  /* [slab_count], of one shape: stored one after another as a tall matrix */
    int64_t slab_count;
    int32_t expert;   /* whose the first slab is, if the weight is routed; the others follow */
    bool interleaved; /* it is quantized, and each slab has the rows of an expert's gate and up in turn */
    int32_t rank;     /* the shape of a plain tensor, or [stack,] rows, cols */
    int64_t shape[BM_MAX_RANK];
    bm_encoding encoding;
    bm_action action;
    int32_t tensors[BM_MAX_PARTS]; /* each part's place in the plan's tensors */
    int32_t leader;                /* the first of the items that share its tensor scale; itself if none do */
    bool halved;                   /* it is one half of a matrix that the naming splits by head */
    const int64_t *slab_rows; /* [slab_count] if it is a cut of its weight: where each slab starts there; else NULL */
    bool aside;               /* goes in a file that the format's loaders do not open */
} bm_item;

typedef struct bm_side_file {
    const bm_place *place;
    const char *name;
} bm_side_file;

/* It borrows from its source and its options. */
typedef struct bm_plan {
    const bm_source *source;
    bm_plan_options *options;
    const bm_format *format;
    const bm_runtime *stand_in; /* one that loads the output, or more of it, in place of the usual one; or NULL */
    bm_scheme base;
    bm_dtype dtype; /* the model's float type in the output */
    bool fp8_kv_cache;
    int64_t alignment;   /* of an aligned container */
    double *sensitivity; /* one for each weight, as damage.h explains */
    bm_choice *choices;  /* one for each of the source's weights */

    BM_LIST(bm_item) items; /* in the order of the model's definition */
    bm_tensors tensors;     /* in the order of the files */
    bm_planned_files files;
    bm_documents documents;
    bm_metadata metadata;                  /* in their place, for a self-describing container */
    bm_text index_tail;                    /* what its index file goes on with */
    BM_LIST(bm_side_file) side_files;      /* if any, they are copied in place of the source's */
    int64_t parameters, bytes, file_bytes; /* `bytes` counts tensor data */
    struct {
        int64_t parameters, bytes, file_bytes;
    } aside; /* the part of those that the runtime never opens, and that counts against no size */
    bm_arena arena;
} bm_plan;

bm_plan *bm_plan_make(const bm_source *source, bm_plan_options *options, bm_observer *observer, bm_error *err);
void bm_plan_free(bm_plan *plan);
void bm_plan_clear(bm_plan *plan); /* frees what it holds */

static inline bm_choice *bm_plan_choice(const bm_plan *plan, const bm_weight *weight) {
    return &plan->choices[weight - plan->source->weights.items];
}

/* The output's naming; NULL for the source's names, which are the published ones unless it is taken as stored. */
static inline const bm_naming *bm_plan_naming(const bm_plan *plan) {
    return plan->source->as_stored ? NULL : bm_family_naming(plan->source->family, plan->format->convention);
}

static inline int64_t bm_item_rows(const bm_item *item) {
    return item->slab_count * item->slabs->rows;
}

static inline bool bm_item_is_cache_scale(const bm_item *item) {
    return item->action == BM_KEY_SCALE || item->action == BM_VALUE_SCALE;
}

/* Whether the source's activation scale passes through with its codes. */
static inline bool bm_item_inherits_input_scale(const bm_item *item) {
    return item->action == BM_REPACK && bm_weight_scheme(item->weight).activations == BM_ACTIVATIONS_STATIC;
}

/* Where a naming splits a matrix by head, the halves read other inputs than it does. */
static inline bool bm_item_has_other_inputs(const bm_item *item) {
    return item->halved;
}

/* Of all its parts. */
int64_t bm_item_bytes(const bm_plan *plan, const bm_item *item);

/* The other formats that are sure to hold the weight's values, as words for a message. */
bm_name bm_plan_exact_formats(const bm_plan *plan, const bm_weight *weight);

/* The index in `files` of the one that holds all the item's tensors. */
static inline int32_t bm_item_file(const bm_plan *plan, const bm_item *item) {
    return plan->tensors.items[item->tensors[0]].file;
}
