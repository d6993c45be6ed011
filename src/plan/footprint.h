/* The memory that a runtime takes to run a plan's output on one sequence. Every figure is for one GPU or machine. */
#pragma once

#include "plan/plan.h"
#include "runtime/appetite.h"

typedef struct bm_footprint {
    const bm_runtime *runtime; /* NULL if no stock one loads the format */
    bm_appetite appetite;
    int64_t cache;                   /* the KV cache, with recurrent states */
    int64_t by_kind[BM_CACHE_KINDS]; /* the same, without what pages waste */
    int64_t windowed;                /* of those keys, in layers whose window is kept short */
    int64_t per_token;               /* the most by which it grows with a token */
    int64_t work;                    /* an estimate of the buffers for reading a prompt */
    int64_t reserve;                 /* by the appetite's share and fixed bytes */
} bm_footprint;

/* It goes by the options' `cache_parts`, and by no choice of the plan's. Some defaults depend on `memory`. */
bm_footprint bm_footprint_of(const bm_plan *plan, int64_t tokens, int ranks, int64_t memory);

/* What is left for the weights, which may be less than nothing. */
static inline int64_t bm_footprint_room(const bm_footprint *footprint, int64_t memory) {
    return memory - footprint->reserve - footprint->work - footprint->cache;
}

/* Of the weights that a plan has laid out, those that each of its GPUs holds. */
int64_t bm_plan_resident_bytes(const bm_plan *plan);

/* The least memory in which `weights` on each GPU run at the options' context. */
int64_t bm_plan_least_memory(const bm_plan *plan, int64_t weights);

/* For a model with no description: the cache at 16 bits or as FP8, by the usual keys of a config. 0 without those. */
int64_t bm_plan_guess_cache(const bm_plan *plan, int64_t tokens);
