/* The allocators and the roundings, each a row of a table. */
#pragma once

#include "base/observer.h"
#include "scheme/tile.h"

struct bm_plan;
struct bm_plan_options;

/* From BM_ALLOCATOR_RULES on, they fill a target and never exceed it. */
typedef enum bm_allocator {
    BM_NO_ALLOCATOR,
    BM_ALLOCATOR_OPTIQ,
    BM_ALLOCATOR_RULES,
    BM_ALLOCATOR_MEASURED,
    BM_ALLOCATOR_COUNT
} bm_allocator;

typedef struct bm_allocator_traits {
    const char *name; /* NULL for none */

    /* The rest is for a vendor's own allocator, which takes the place of the defaults and aims at a nominal size. */
    const char *format, *candidates; /* the only format that it serves, and its usual --candidates */
    double target;                   /* its usual --target-bpw */
    bool (*vet)(const struct bm_plan_options *options, bm_error *err); /* of the candidates */
    bool (*allocate)(struct bm_plan *plan, bm_observer *observer, bm_error *err);
} bm_allocator_traits;

extern const bm_allocator_traits BM_ALLOCATORS[BM_ALLOCATOR_COUNT];

static inline bool bm_allocator_is_vendors(bm_allocator allocator) {
    return BM_ALLOCATORS[allocator].allocate != NULL;
}

/* BM_NO_ALLOCATOR for a name that is none. */
bm_allocator bm_allocator_named(const char *name);

/* From BM_WEIGHTED on, they need statistics. */
typedef enum bm_method { BM_NEAREST, BM_OPTIQ_SEARCH, BM_SEARCH, BM_WEIGHTED, BM_TUNED, BM_METHOD_COUNT } bm_method;

typedef struct bm_method_traits {
    const char *name;
    /* For one that is no form of bitmill's search: how it rounds, and on which grids that is more than `nearest`. */
    bool (*round)(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile);
    bool (*covers)(const bm_grid *grid);
} bm_method_traits;

extern const bm_method_traits BM_METHODS[BM_METHOD_COUNT];
