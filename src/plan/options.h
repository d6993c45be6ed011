/* What was asked for, by options, a recipe or a saved plan, before any model is looked at. */
#pragma once

#include "engine/cache_parts.h"
#include "plan/methods.h"
#include "plan/selector.h"
#include "runtime/runtime.h"
#include "source/source.h"

typedef struct bm_rule {
    bm_selector selector;
    const char *text;  /* the selector as written */
    const char *label; /* how to name the rule to its author: "--set expert=int3-g64" */
    bm_scheme scheme;
    bool drop;
    bool saved; /* from a plan's file, which may have been written for another model */
} bm_rule;

/* Zero-initialise. It owns all that it points to but formats and runtimes. */
typedef struct bm_plan_options {
    const bm_format *format;
    bm_scheme base;
    const bm_preset *preset; /* that gives each matrix its scheme, where `base` is its own; or NULL */
    const char
        *lone_file;   /* borrowed: if the output is a self-describing file and no folder, its name without an ending */
    bool group_given; /* otherwise the base's group may be lowered to fit the model */
    BM_LIST(bm_rule) rules; /* the last that matches wins */

    /* A manifest to follow. That of a saved plan only lends its labels and order. */
    bm_declaration *recipe;
    bool recipe_decides;
    const bm_format *recipe_format; /* that the recipe or saved plan was written for; NULL if there is none */
    bm_scheme recipe_base;          /* its main scheme, whose modules get `base` */
    bm_source *example;             /* the checkpoint that the recipe came with, or NULL */
    bm_store *typed_recipe;         /* in place of all that, a self-describing file; or NULL */

    bool converts, allows_loss;    /* values are to stay as they are; unless they cannot */
    const bm_metadata *amendments; /* borrowed: keys that replace those of a self-describing source; or NULL */

    bm_allocator allocator;
    double nominal_bpw; /* above 0 if a vendor's allocator is to make the plan, or made the recipe */
    BM_LIST(bm_scheme) candidates;
    unsigned bare_widths; /* a bit for each width that is among them as a number, and so follows the base's group */
    bool group_fixed;     /* the usual candidates keep the base's group */
    bool target_is_data; /* the target is `target_bpw`, of tensor data; otherwise `target_bytes`, of the weight files */
    int64_t target_bytes;
    double target_bpw;
    const double *sensitivity; /* for each of the source's weights, or negative; NULL unless measured */
    bool sensitivity_is_tuned; /* it was measured for tuned rounding */

    int64_t fit_bytes; /* if not 0, the target is what this much memory leaves for the weights: see footprint.h */
    int64_t context;   /* tokens for which the memory is counted; 0 if it is not */
    bm_cache_parts cache_parts; /* of the source; none if its family does not tell */

    int64_t keep_experts;  /* in each layer; 0 for all */
    bm_json *kept_experts; /* a saved plan's choice of them, by layer; or NULL */

    bool casts;
    bm_dtype dtype; /* if it casts */
    bool fp8_kv_cache;
    int64_t shard_size, alignment; /* 0 for the defaults */
    const bm_runtime *runtime;     /* that must load the result, or NULL */
    int ranks;                     /* 0 unless tensor parallelism was asked about */
    bm_method method;
    const char *rounding; /* its name */
    bool calibrated;      /* there will be statistics */
    bm_arena arena;
} bm_plan_options;

/* 0 if the format has no place for it. */
static inline double bm_nominal_bpw(const bm_plan_options *options) {
    return options->format->nominal_rounding ? options->nominal_bpw : 0;
}

/* `text` is "SELECTOR=SCHEME", where the scheme may be "drop". `origin` starts its label. */
bool bm_plan_options_add_rule(bm_plan_options *options, const char *text, const char *origin, bool saved,
                              bm_error *err);
bool bm_plan_options_add_drop(bm_plan_options *options, const char *selector, bm_error *err);

/* Reads any kind of recipe, a file or a quantized model, into fresh options. Sets everything that it tells. */
bool bm_plan_options_read_recipe(bm_plan_options *options, const char *path, const bm_names *family_files,
                                 bm_error *err);

/* Whether `path` is to be read as one JSON file, and not as a model. */
bool bm_is_recipe_file(const char *path);

void bm_plan_options_free(bm_plan_options *options);
