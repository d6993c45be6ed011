/* The runtimes that have names and layouts of their own: see naming.h. */
#pragma once

#include <stdbool.h>

enum { BM_CONVENTION_MLX, BM_CONVENTION_GGUF, BM_CONVENTION_COUNT };

typedef struct bm_convention {
    const char *target;         /* its key under "targets"; version 1 files also have that key at their top */
    const char *tower_target;   /* the key of a second runtime, which has these names and also runs towers; or NULL */
    const char *runtime;        /* for messages: "mlx-lm" */
    const char *library;        /* for messages: "MLX" */
    const char *framework;      /* how a safetensors header and a model card call it */
    const char *halves[2];      /* the modules that it makes of a BM_NAMING_LATENT matrix: for keys, then for values */
    const char *aside_file;     /* for what the runtime never opens; NULL to leave that out */
    const char *plain_head_key; /* a config key under which it normalises the head, which then cannot be packed */
    const char *layers;         /* what precedes a layer's number in the names that a section's "names" give */
    bool has_lineage;           /* see lineage.h */
    bool has_paths;             /* manifests and selectors know modules by its names */
    bool renames_all;           /* it has no tensor under a published name */
    bool f32_vectors;           /* it takes only F32 for all but matrices, and prefers that for routers */
    bool has_loaders;           /* each model needs code of its own there, which the family's "loader" names */
    bool packs_routers;         /* it loads a quantized router */
    bool computes_in_scales;    /* its arithmetic takes the type of the scales */
    bool shifts_on_loading;     /* it applies BM_NAMING_ADD_ONE itself if a convolution is still as published */
} bm_convention;

extern const bm_convention BM_CONVENTIONS[BM_CONVENTION_COUNT];

/* NULL if no convention has this key, as either of its targets. */
const bm_convention *bm_convention_find(const char *target);
