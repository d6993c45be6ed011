/* The index of a sharded checkpoint. It is walked twice, for its files and then against their tensors, so that its
 * names are never held a second time. */
#pragma once

#include "store/opening.h"

typedef struct bm_index {
    bm_input input;
    bm_text text;
    bm_names files;      /* each once, sorted bytewise */
    bm_map first_tensor; /* from a file's name to a position in `examples` */
    bm_names examples;
    int64_t total_size; /* -1 if it states none */
    bm_arena arena;
} bm_index;

/* Zero-initialise `index`, and free it whatever the outcome. */
bool bm_index_load(bm_index *index, const bm_place *place, const char *name, bm_error *err);
void bm_index_free(bm_index *index);

/* The first tensor that the index puts in one of its files. */
const char *bm_index_example(const bm_index *index, const char *file);

/* Records how the index differs from the store's sorted tensors. */
bool bm_index_compare(bm_index *index, const bm_opening *opening, bm_error *err);
