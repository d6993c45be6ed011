/* The files that describe a checkpoint's quantization beside its config.json. They never travel as side files. */
#pragma once

#include <stdbool.h>

typedef enum bm_manifest_rank {
    BM_ONLY_A_RECIPE, /* no loader reads it */
    BM_BEFORE_CONFIG, /* config.json may still describe the FP8 release that the checkpoint was made from */
    BM_AFTER_CONFIG
} bm_manifest_rank;

typedef struct bm_manifest_file {
    const char *name;
    bm_manifest_rank rank;
    bool repeats_config; /* loaders read one or the other, so the two must agree */
} bm_manifest_file;

/* The most telling come first, and a NULL name ends them. */
extern const bm_manifest_file BM_MANIFEST_FILES[];
