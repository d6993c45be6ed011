/* How a runtime's rules are written down. Each runtime that has more than a table is one file. What it makes of one
 * family is in that family's file. */
#pragma once

#include "runtime/runtime.h"

/* Where in a model a matrix is. */
enum {
    BM_IN_LINEAR = 1,
    BM_IN_EXPERT = 2,
    BM_IN_HEAD = 4,
    BM_IN_EMBEDDING = 8,
    BM_IN_ROUTER = 16,
    BM_IN_DENSE = BM_IN_LINEAR | BM_IN_HEAD,
    BM_IN_LAYERS = BM_IN_DENSE | BM_IN_EXPERT,
    BM_ANYWHERE = 31
};

/* One line of what a runtime loads. A line of zeros ends a table. */
typedef struct bm_ability {
    const char *formats; /* separated by spaces */
    const char *schemes; /* globs over schemes' names without ":f32", separated by spaces */
    unsigned places;
} bm_ability;

/* The groups that the Marlin kernels take. */
#define BM_MARLIN(stem) stem "-g32 " stem "-g64 " stem "-g128 " stem "-channel "

struct bm_runtime {
    const char *name;
    const char *release; /* that the rules describe */
    const bm_ability *abilities;
    const bm_format *format, *fallbacks[2];
    const char *fused_names; /* the formats whose manifests must name fused modules, separated by spaces; or NULL */
    bool fuses_units;
    bool joins_experts;  /* in compressed-tensors, all of a model's take one scheme, and only if published one by one */
    bool refuses_floats; /* it does not load a model as transformers saves it */
    bool runs_towers; /* it is a convention's `tower_target`: it serves only models that a test has loaded, or if named
                       */
    bool unverified;  /* no test has compared what it computes, so it never stands in for another */

    /* Rules that the table cannot hold; each may be NULL. `takes_matrix` is asked about packed matrices that the table
     * allows, and `takes_output` about an output whose matrices all passed. The error gives the cause. */
    bool (*takes_matrix)(const bm_target *target, const bm_entry *entry, bm_error *err);
    bool (*takes_output)(const bm_target *target, const bm_contents *contents, bm_error *err);

    /* Whether a model with this expert is sure to load only if all its experts have one scheme. It may be NULL. */
    bool (*needs_one_scheme)(const bm_target *target, const bm_module *expert);
};

extern const bm_runtime BM_RUNTIME_VLLM, BM_RUNTIME_SGLANG, BM_RUNTIME_TRANSFORMERS;
