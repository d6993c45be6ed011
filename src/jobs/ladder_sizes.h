/* --sizes: what each rung of a ladder is asked to be. */
#pragma once

#include "jobs/options.h"
#include "measure/compare.h"

enum { BM_MOST_RUNGS = BM_MAX_COMPARED - 1, BM_RUNG_NAME_BYTES = 48 };

/* One of its last four fields is set. */
typedef struct bm_rung_size {
    char word[BM_RUNG_NAME_BYTES];     /* as given */
    char name[BM_RUNG_NAME_BYTES + 8]; /* for a folder: "4bit", "4.5bpw", "24GB", "nvfp4" */
    int64_t bits, bytes;
    double bpw;
    bool is_scheme;
} bm_rung_size;

typedef struct bm_rung_sizes {
    bm_rung_size items[BM_MOST_RUNGS];
    int count;
} bm_rung_sizes;

bool bm_rung_sizes_read(bm_rung_sizes *sizes, const char *list, bm_error *err);

/* Fails if the ladder's other options say what a size says, or are for targets and there is none. */
bool bm_rung_sizes_check(const bm_rung_sizes *sizes, const bm_options *options, bm_error *err);

/* Those of the `quantize` that writes this rung. They borrow from both arguments. */
bm_options bm_rung_options(const bm_options *ladder, const bm_rung_size *size);
